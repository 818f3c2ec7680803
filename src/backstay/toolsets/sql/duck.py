"""DuckDB, for which SQLAlchemy has no dialect: an engine on its driver, and its session."""

import json
import re
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from typing import Any

from sqlalchemy import Engine, NullPool, make_url
from sqlalchemy.engine.default import DefaultDialect
from sqlglot import exp

from backstay.toolsets.sql.session import SQLSession, Table
from backstay.toolsets.sql.statements import Name, Refused, Statement

_HERE = "table_catalog = current_database()"
# Built-in functions that have no effects, but show settings, variables or the catalog, or sleep.
_PRYING = re.compile(r"current_setting|get(env|variable)|json_\w*serialize\w*|index_key|pg_\w+")
_PURE = """
    SELECT lower(function_name) FROM duckdb_functions() GROUP BY ALL
    HAVING bool_and(internal AND has_side_effects IS NOT TRUE AND function_type NOT LIKE 'table%'
        AND coalesce(macro_definition, '') NOT ILIKE '%select%')
"""


def duckdb_engine(connect: Callable[[], Any], *, writes: bool) -> Engine:
    """An engine on the DuckDB connections that `connect` opens."""
    driver: Any = import_module("duckdb")
    dialect = _Dialect(dbapi=driver)
    dialect.begin = "BEGIN" if writes else "BEGIN TRANSACTION READ ONLY"

    def open_connection() -> Any:
        return _DuckConnection(connect())

    return Engine(NullPool(open_connection, reset_on_return=None), dialect, make_url("duckdb://"))


class _Dialect(DefaultDialect):
    name = "duckdb"
    supports_statement_cache = False
    begin: str

    def do_begin(self, dbapi_connection: Any) -> None:
        dbapi_connection.execute(self.begin)


class _DuckConnection:
    """A DuckDB connection, or its cursor. DuckDB's own cursor would be outside the transaction."""

    def __init__(self, driver: Any, *, is_cursor: bool = False) -> None:
        self._driver, self._is_cursor = driver, is_cursor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver, name)

    def cursor(self) -> "_DuckConnection":
        return _DuckConnection(self._driver, is_cursor=True)

    def close(self) -> None:
        if not self._is_cursor:
            self._driver.close()

    @property
    def description(self) -> list[tuple[Any, ...]] | None:
        return [(name, None) for name, *_ in self._driver.description or ()] or None


class DuckDBSession(SQLSession):
    """A session that lets a statement name only tables. DuckDB takes any other name for a file."""

    @cached_property
    def default_schema(self) -> str:
        return str(self.execute("SELECT current_schema()").scalar_one())

    def check_access(self, statement: Statement, tables: list[Table]) -> None:
        super().check_access(statement, tables)
        if statement.kind == "define":  # its new names cannot be told from those of files
            raise Refused("On DuckDB, only the rows of tables may be changed.")
        for call in (lateral.this for lateral in statement.tree.find_all(exp.Lateral)):
            if isinstance(call, exp.Func) and not isinstance(call, exp.Unnest):  # a table function
                is_unknown = isinstance(call, exp.Anonymous)
                self.permit_function(call.name if is_unknown else call.sql_name())
        names = statement.tables(ctes_see_all=False)
        for name in names:
            self.permit(self._look_up(name), ".".join(name))
        if statement.kind == "read":
            queries = [cte.alias for cte in statement.tree.find_all(exp.CTE)]
            self._check_sources(statement.text, {*(name[-1] for name in names), *queries})
        elif statement.tree.find(exp.Summarize, exp.Describe, exp.Pivot):
            raise Refused("SUMMARIZE, DESCRIBE and PIVOT are not allowed in a change.")
        # Inside a recursive query, its own name can still mean the table or file of that name.
        clauses = [clause for clause in statement.tree.find_all(exp.With) if clause.recursive]
        for alias in (cte.alias for clause in clauses for cte in clause.expressions):
            if not re.fullmatch(r"\w+", alias) or alias.lower() in self._all_names:
                raise Refused(f"Give the recursive query {alias} another name.")

    def _check_sources(self, query: str, known: set[str]) -> None:
        """Have DuckDB's own parser confirm that the query reads nothing but the `known` names."""

        def check(node: dict[str, Any]) -> dict[str, Any]:
            kind = node.get("type")
            if kind == "SHOW_REF" or node.get("error"):
                raise Refused("That is not a plain query. Use SELECT, WITH or VALUES.")
            if kind == "BASE_TABLE" and node["table_name"].lower() not in known:
                self.permit(None, node["table_name"])
            if kind == "TABLE_FUNCTION" and node["function"]["function_name"] != "unnest":
                self.permit_function(node["function"]["function_name"])
            return node

        text = exp.Literal.string(query).sql("duckdb")
        tree = self.execute(f"SELECT json_serialize_sql({text})").scalar_one()
        json.loads(tree, object_hook=check)

    def is_harmless(self, function: str) -> bool:
        return function.lower() in self._pure_functions and not _PRYING.fullmatch(function.lower())

    def plan(self, statement: Statement) -> bool:
        self.execute(f"EXPLAIN {statement.text}").close()
        return True

    def columns(self, table: Table) -> list[dict[str, Any]]:
        rows = self.execute(f"DESCRIBE {self.spell(table, qualified=True)}")
        described = [
            {"name": name, "type": kind, "not_null": null == "NO", "primary_key": key == "PRI"}
            for name, kind, null, key, *_ in rows
        ]
        return [{what: fact for what, fact in column.items() if fact} for column in described]

    @cached_property
    def _tables(self) -> list[Table]:
        sql = f"SELECT table_schema, table_name FROM information_schema.tables WHERE {_HERE}"
        return [Table(*row) for row in self.execute(sql)]

    @cached_property
    def _pure_functions(self) -> set[str]:
        return set(self.execute(_PURE).scalars())

    @cached_property
    def _all_names(self) -> set[str]:
        sql = "SELECT table_name FROM duckdb_tables() UNION SELECT view_name FROM duckdb_views()"
        return {name.lower() for (name,) in self.execute(sql)}

    def _tables_in(self, schema: str) -> list[Table]:
        return [table for table in self._tables if table.schema.lower() == schema.lower()]

    def _look_up(self, name: Name) -> Table | None:
        *schema, last = name
        tables = self._tables_in(".".join(schema) or self.default_schema)
        return next((table for table in tables if table.name.lower() == last.lower()), None)
