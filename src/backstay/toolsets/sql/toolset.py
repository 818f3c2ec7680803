"""The four tools that the model gets for a database."""

from collections.abc import Callable, Iterable
from types import EllipsisType
from typing import Any

from pydantic_ai.tools import ToolAnnotations
from pydantic_ai.toolsets import FunctionToolset
from sqlalchemy import URL, Engine

from backstay.core import limits
from backstay.core.tool_names import tool_name
from backstay.toolsets.options import failure, require_bool, require_positive, retries
from backstay.toolsets.sql import results
from backstay.toolsets.sql.executor import QueryExecutor
from backstay.toolsets.sql.session import SQLPolicy, SQLSession
from backstay.toolsets.sql.statements import Refused

_LEAST_BYTES = 100
_MORE = "more_results"


class SQLToolset(FunctionToolset[Any]):
    """Lets an agent list, describe and query the tables of a database.

    A result that was cut has `truncated` and a `note`. Decimals, dates and bytes come as strings.
    `schema` confines nothing: only `allowed_tables` does.

    Args:
        url: A SQLAlchemy URL, or an `Engine`, which stays yours to close.
        allowed_tables: The only tables and views that may be used. Leave it out to allow all.
        allowed_functions: Functions to allow that would be refused, such as your own.
        schema: Where unqualified names are looked up.
        allow_writes: Allow statements that change data. Each is committed by itself.
        max_rows: The most rows in a result.
        max_result_bytes: The most bytes in a result.
        max_columns: The most columns in the description of a table.
        timeout: The most seconds for a call.
        max_retries: End the run after this many errors in a row. By default none ends it.
        tool_prefix: Goes before each tool's name, so that several databases can serve one agent.
    """

    def __init__(
        self,
        url: str | URL | Engine,
        *,
        allowed_tables: Iterable[str] | EllipsisType = ...,
        allowed_functions: Iterable[str] | None = None,
        schema: str | None = None,
        allow_writes: bool = False,
        max_rows: int = limits.SQL_ROWS,
        max_result_bytes: int = limits.SQL_RESULT_BYTES,
        max_columns: int = limits.SQL_COLUMNS,
        timeout: float = limits.SQL_SECONDS,
        max_retries: int | None = None,
        tool_prefix: str | None = None,
        id: str | None = None,
    ) -> None:
        require_bool(allow_writes=allow_writes)
        require_positive(max_rows=max_rows, max_columns=max_columns, timeout=timeout)
        if max_result_bytes < _LEAST_BYTES:
            raise ValueError(f"max_result_bytes must be at least {_LEAST_BYTES}.")
        # None is refused, as it may be a list that failed to load.
        tables = None if allowed_tables is ... else _names(allowed_tables or [], "allowed_tables")
        if tables == []:
            raise ValueError(
                "allowed_tables is None or empty. Name a table, or leave it out to allow all."
            )
        functions = frozenset(map(str.lower, _names(allowed_functions or [], "allowed_functions")))
        policy = SQLPolicy(
            tables, functions, schema or None, allow_writes, max_rows, max_result_bytes, timeout
        )
        self._executor = QueryExecutor(url, policy)
        self._max_rows, self._max_columns, self._max_bytes = max_rows, max_columns, max_result_bytes
        self._writes, self._error_limit, self._prefix = allow_writes, max_retries, tool_prefix

        super().__init__(id=id, max_retries=retries(max_retries))
        run_query = (
            f"Run one {self._executor.engine.name} statement, and get up to {max_rows} rows. "
            + ("A change is committed at once." if allow_writes else "The database is read-only.")
        )
        self._add(self._list_tables, "List the tables and views, named as SQL must name them.")
        self._add(self._get_schema, "Describe the columns of a table or view.")
        self._add(self._query, run_query, writes=allow_writes)
        self._add(self._check_query, "Check that a statement is valid and allowed. It is not run.")

    def __repr__(self) -> str:
        return f"SQLToolset({self._executor.engine.name!r}, tool_prefix={self._prefix!r})"

    @property
    def tool_name_conflict_hint(self) -> str:
        return "Give each SQLToolset a `tool_prefix` of its own."

    def _add(self, method: Callable[..., Any], description: str, *, writes: bool = False) -> None:
        self.add_function(
            method,
            name=tool_name(self._prefix, method.__name__.lstrip("_")),
            description=description,
            annotations=ToolAnnotations(read_only=not writes),
            sequential=writes,  # statements of one response may build on each other
        )

    async def _list_tables(self, name_contains: str = "") -> str:
        def work(session: SQLSession) -> str:
            tables = session.all_tables() if session.allowed is None else session.allowed
            names = sorted(map(session.spell, tables))
            names = [name for name in names if name_contains.lower() in name.lower()]
            missing = session.missing[: self._max_rows]
            head = {"allowed_but_missing": missing} if missing else {}
            return results.listing(head, "tables", names, len(names), self._max_bytes)

        return await self._call(work)

    async def _get_schema(self, table_name: str, name_contains: str = "") -> str:
        def work(session: SQLSession) -> str:
            table = session.permit(session.find([table_name])[0], table_name)
            found = [
                c for c in session.columns(table) if name_contains.lower() in c["name"].lower()
            ]
            head = {"table": session.spell(table)}
            return results.listing(head, "columns", found, self._max_columns, self._max_bytes)

        return await self._call(work)

    async def _query(self, sql: str) -> str:
        def work(session: SQLSession) -> str:
            statements, found = session.parse(sql), []
            count = len(statements)
            share = self._max_bytes // count - (len(_MORE) if count > 1 else 0)
            for statement in statements:
                with session.run(session.admit(statement)) as rows:
                    found.append(results.render(rows, self._max_rows, share))
            return results.to_json(found[0] | ({_MORE: found[1:]} if count > 1 else {}))

        return await self._call(work, writes=self._writes)

    async def _check_query(self, sql: str) -> str:
        def work(session: SQLSession) -> str:
            planned = [session.plan(session.admit(statement)) for statement in session.parse(sql)]
            note = {} if all(planned) else {"note": "The columns and types were not checked."}
            return results.to_json({"valid": True, **note})

        try:
            return await self._executor.call(work)
        except Refused as refusal:
            return results.to_json({"valid": False, "error": str(refusal)})

    async def _call(self, work: Callable[[SQLSession], str], *, writes: bool = False) -> str:
        try:
            return await self._executor.call(work, writes=writes)
        except Refused as refusal:
            raise failure(str(refusal), self._error_limit) from None


def _names(names: Iterable[str], option: str) -> list[str]:
    listed = list(names)
    if isinstance(names, str) or not all(isinstance(n, str) and n.strip() for n in listed):
        raise ValueError(f"{option} must be a list of names, not {names!r}.")
    return [name.strip() for name in listed]
