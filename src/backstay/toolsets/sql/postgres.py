"""The session for PostgreSQL: a read-only transaction, names resolved by the server, a cursor."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import cached_property
from typing import Any

from pydantic_core import from_json
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError
from sqlglot import exp

from backstay.toolsets.sql import postgres_catalog, postgres_lexer, statements
from backstay.toolsets.sql.postgres_lexer import Mention
from backstay.toolsets.sql.results import Rows
from backstay.toolsets.sql.session import SQLSession, Table
from backstay.toolsets.sql.statements import Name, Refused, Statement, Unparsed

_NUMERIC_TYPES = (1700, 1231)  # numeric and numeric[]
_FLOAT_TYPES = (700, 701)
_LARGEST_FETCH = 64
_SEQUENCES = ("nextval", "currval", "lastval")
_UNDEFINED_OBJECT = "42704"
_QUERY = re.compile(r"[( ]*(select|with|values)\b", re.IGNORECASE)
_SET = text("SELECT pg_catalog.set_config(:name, :value, true)")
_RESOLVE = text("""
    SELECT nspname::text, relname::text
    FROM pg_catalog.unnest(CAST(:names AS text[])) WITH ORDINALITY AS asked (name, place)
    LEFT JOIN pg_catalog.pg_class c ON c.oid = pg_catalog.to_regclass(name)
    LEFT JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
    ORDER BY place
""")
_ALL_TABLES = """
    SELECT nspname::text, relname::text
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT relispartition
      AND nspname !~ '^(pg_|information_schema$)'
      AND pg_catalog.has_any_column_privilege(c.oid, 'SELECT')
"""
_COLUMNS = text("""
    SELECT attname::text AS name, pg_catalog.format_type(atttypid, atttypmod) AS type,
        ARRAY(
            SELECT enumlabel::text FROM pg_catalog.pg_enum
            WHERE enumtypid = atttypid ORDER BY enumsortorder
        ) AS "values",
        attnotnull AS not_null, pg_catalog.col_description(attrelid, attnum) AS comment
    FROM pg_catalog.pg_attribute
    WHERE attrelid = pg_catalog.to_regclass(:table) AND attnum > 0 AND NOT attisdropped
    ORDER BY attnum
""")
_LOCKED = """
    SELECT relation::regclass::text FROM pg_catalog.pg_lock_status()
    WHERE pid = pg_catalog.pg_backend_pid() AND locktype = 'relation'
"""


class PostgresSession(SQLSession):
    """A session in which the server checks which tables, functions and types are used."""

    @contextmanager
    def transaction(self, *, writes: bool) -> Iterator[None]:
        if self.driver.autocommit:  # the user's engine; the pool puts its own level back
            self.connection.execution_options(isolation_level="READ COMMITTED")
        if not writes:
            self.execute("SET TRANSACTION READ ONLY")
        settings = {
            # Holds even if this process is killed.
            "statement_timeout": str(min(math.ceil(self.policy.timeout * 1000) + 100, 2**31 - 1)),
            "standard_conforming_strings": "on",
            "bytea_output": "hex",
            "cursor_tuple_fraction": "1",  # the plan, and so the order, of a plain query
            "jit": "off",  # it would compile for all the rows, where we fetch a few
        }
        if self.policy.schema:
            settings["search_path"] = _quoted((self.policy.schema,))
        for name, value in settings.items():
            self.connection.execute(_SET, {"name": name, "value": value})
        yield

    @cached_property
    def default_schema(self) -> str:
        return self.execute("SELECT pg_catalog.current_schema()").scalar() or ""

    def resolve(self, names: Sequence[Name]) -> list[Table | None]:
        with self._leaving_no_locks():
            rows = self.connection.execute(_RESOLVE, {"names": list(map(_quoted, names))}).all()
        return [Table(schema, name) if name else None for schema, name in rows]

    def all_tables(self) -> list[Table]:
        tables = [Table(*row) for row in self.execute(_ALL_TABLES)]
        return [table for table in tables if self.policy.schema in (None, table.schema)]

    def reflect(self, table: Table) -> list[dict[str, Any]]:
        # SQLAlchemy does not know every type.
        rows = self.connection.execute(_COLUMNS, {"table": _quoted(table)}).mappings()
        return [dict(row) for row in rows]

    def split(self, sql: str) -> list[str]:
        return postgres_lexer.split(sql)

    def parse_one(self, text: str) -> Statement:
        with suppress(Unparsed):
            return super().parse_one(text)
        try:
            return statements.parse(text, self.dialect, postgres_lexer.with_plain_operators)
        except Unparsed:
            if not _QUERY.match(text):
                raise
        # It is run behind a cursor, and the server lets only a query stand there.
        names = frozenset(
            (name,) if qualifier is None else (qualifier, name)
            for name, qualifier, *_ in postgres_lexer.mentions(text)
        )
        return Statement(text, "", exp.Select(), "read", names)

    def check_access(self, statement: Statement, tables: list[Table]) -> None:
        confined = self.allowed is not None
        with self._leaving_no_locks():
            functions = postgres_catalog.restricted_functions(
                self.connection, statement, confined=confined
            )
        for function in functions:
            if not (self.policy.writes and function.built_in and function.name in _SEQUENCES):
                self.permit_function(function.name, f"{function.schema}.{function.name}")
        self._may_have_effects = self.policy.writes and any(f.volatility == "v" for f in functions)
        if self.allowed is not None:
            self._refuse_row_types(statement.text, self.allowed)
            # The server has the last word: parsing a statement locks each table that it uses.
            for table in tables:
                self._parse(f"SELECT * FROM {_quoted(table)}")
            expected = set(self.execute(_LOCKED).scalars())
            self._parse(statement.text)
            if others := set(self.execute(_LOCKED).scalars()) - expected:
                raise Refused(f"The statement uses {min(others)}, which is not allowed.")

    def plan(self, statement: Statement) -> bool:
        if statement.kind != "define":
            self.execute(f"EXPLAIN {statement.text}")
        return statement.kind != "define"

    @contextmanager
    def run(self, statement: Statement) -> Iterator[Rows]:
        if statement.returns_changed_rows:
            yield self._change(statement)
            return
        if statement.kind != "read" or statement.explain:
            with super().run(statement) as result:
                yield result
            return
        self.execute(f"DECLARE backstay_shape NO SCROLL CURSOR FOR {statement.text}")
        with self.execute("FETCH 0 FROM backstay_shape") as shape:
            described = (shape.cursor.description or []) if shape.returns_rows else []
        if not described:
            raise Refused("Select at least one column.")
        # The server writes each value as JSON and cuts it. So a huge one is never sent, and none
        # is bent to fit a Python type, which has no months in an interval and no infinite date.
        aliases = [f"c{place}" for place in range(len(described))]
        most = self.policy.max_bytes
        values = (f"pg_catalog.left(pg_catalog.to_json({c})::text, {most})" for c in aliases)
        self.execute(
            f"DECLARE backstay_rows NO SCROLL CURSOR FOR SELECT {', '.join(values)} "
            f"FROM ({statement.text}) AS result ({', '.join(aliases)})"
        )
        yield Rows([column[0] for column in described], self._fetch([c[1] for c in described]))
        if self._may_have_effects:  # or they would be committed for the first rows only
            self.execute("MOVE ALL FROM backstay_rows")
        self.execute("CLOSE backstay_shape; CLOSE backstay_rows")

    def _change(self, statement: Statement) -> Rows:
        """Run a write with RETURNING. It cannot have a cursor, but in a WITH it runs to its end."""
        # `shape` joins no row: it is there for the names and types of the columns.
        with self.execute(f"""
            WITH backstay_changed AS ({statement.text})
            SELECT (SELECT pg_catalog.count(*) FROM backstay_changed), ARRAY(
                SELECT pg_catalog.left(field.value::text, {self.policy.max_bytes})
                FROM pg_catalog.json_each(pg_catalog.row_to_json(changed.*)) AS field
            ), shape.*
            FROM backstay_changed AS changed LEFT JOIN backstay_changed AS shape ON false
            LIMIT {self.policy.max_rows + 1}
        """) as result:
            names, types = zip(*(c[:2] for c in (result.cursor.description or [])[2:]), strict=True)
            found = result.all()
        rows = (list(map(self._decode, row[1], types)) for row in found)
        return Rows(names, rows, affected=found[0][0] if found else 0)

    def _fetch(self, types: list[Any]) -> Iterator[list[Any]]:
        count = 1
        while rows := self.execute(f"FETCH {count} FROM backstay_rows").all():
            for row in rows:
                yield [self._decode(value, kind) for value, kind in zip(row, types, strict=True)]
            count = min(count * 2, _LARGEST_FETCH)

    def _decode(self, value: str | None, kind: int) -> Any:
        if value is None:
            return None
        if len(value) == self.policy.max_bytes:  # cut short, and too long to be shown whole
            return from_json(value, allow_partial="trailing-strings") if value[0] == '"' else value
        if kind in _NUMERIC_TYPES:
            return json.loads(value, parse_float=str, parse_int=str)
        if kind in _FLOAT_TYPES:
            return json.loads(value, parse_int=float)
        try:
            return json.loads(value, parse_float=_exact)
        except (ValueError, RecursionError):  # more digits or levels than Python takes
            return value

    def _refuse_row_types(self, sql: str, allowed: set[Table]) -> None:
        with self._leaving_no_locks():
            doubtful = list(postgres_catalog.forbidden_row_types(self.connection, sql, allowed))
        for mention, is_own in doubtful:
            may_cast = not is_own and (mention.is_called or mention.qualifier is not None)
            # A column or a WITH query may well have the name of a table.
            if may_cast or self._is_type(sql, mention):
                raise Refused(f"The type {mention.name} does not exist or is not allowed.")

    def _is_type(self, sql: str, mention: Mention) -> bool:
        """Whether a name is used as a type, by the server's error for an unknown one there."""
        with self._leaving_no_locks():
            try:
                self._parse(f'{sql[: mention.start]} "backstay unknown" {sql[mention.end :]}')
            except DBAPIError as error:
                diagnosis = getattr(error.orig, "diag", None)
                return diagnosis is None or diagnosis.sqlstate == _UNDEFINED_OBJECT
        return False

    def _parse(self, sql: str) -> None:
        self.execute(f"PREPARE backstay_check AS {sql}; DEALLOCATE backstay_check")

    @contextmanager
    def _leaving_no_locks(self) -> Iterator[None]:
        """Release the locks taken in the block. Ours on the catalog would hide a statement's."""
        self.execute("SAVEPOINT backstay")
        yield
        self.execute("ROLLBACK TO backstay")


def _quoted(name: Name) -> str:
    return ".".join('"' + part.replace('"', '""') + '"' for part in name)


def _exact(number: str) -> float | str:
    """Return the number as a float, or as text if that would lose digits."""
    return float(number) if Decimal(repr(float(number))) == Decimal(number) else number
