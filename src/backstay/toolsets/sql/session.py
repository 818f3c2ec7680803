"""One tool call's connection, with the rules that hold on any database."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from sqlalchemy import Connection, CursorResult, inspect
from sqlalchemy.types import NullType
from sqlglot import Dialect, exp

from backstay.core import limits
from backstay.toolsets.sql import statements
from backstay.toolsets.sql.results import Rows
from backstay.toolsets.sql.statements import Name, Refused, Statement

logger = logging.getLogger("backstay")

_SQLGLOT_NAMES = {"postgresql": "postgres", "mssql": "tsql", "mariadb": "mysql"}


@dataclass(frozen=True)
class SQLPolicy:
    """What a toolset's calls may do, and their limits."""

    tables: Sequence[str] | None
    functions: frozenset[str]
    schema: str | None
    writes: bool
    max_rows: int
    max_bytes: int
    timeout: float
    warned: set[str] = field(default_factory=set)
    """The missing tables that have been logged."""


class Table(NamedTuple):
    schema: str
    name: str


class SQLSession:
    """The session for a database of any kind. It relies on parsing, and so is strict."""

    ctes_see_all: ClassVar[bool] = False

    def __init__(self, connection: Connection, policy: SQLPolicy, stopped: threading.Event) -> None:
        self.connection = connection
        self.driver: Any = connection.connection.driver_connection
        self.policy = policy
        self.stopped = stopped
        self.inspector = inspect(connection)
        self.missing: list[str] = []
        """The allowed tables that the database lacks. Reading `allowed` finds them."""
        name = connection.dialect.name
        self.dialect = (Dialect.get(_SQLGLOT_NAMES.get(name, name)) or Dialect)()

    @contextmanager
    def transaction(self, *, writes: bool) -> Iterator[None]:
        """Set the connection up for the call. Whatever is not committed is rolled back."""
        yield

    def interrupt(self) -> None:
        """Stop the running statement. Called from another thread."""
        if stop := getattr(self.driver, "cancel", None) or getattr(self.driver, "interrupt", None):
            stop()

    def execute(self, sql: str, *, stream: bool = False) -> "CursorResult[*tuple[Any, ...]]":
        """Send `sql` as it is: `%` and `:` are not placeholders."""
        self.check_time()
        options = {"no_parameters": True, "stream_results": stream}
        return self.connection.exec_driver_sql(sql, execution_options=options)

    def check_time(self) -> None:
        if self.stopped.is_set():
            raise TimeoutError

    # Tables

    @cached_property
    def default_schema(self) -> str:
        return self.inspector.default_schema_name or ""

    def resolve(self, names: Sequence[Name]) -> list[Table | None]:
        """Return the table that each name would mean in a statement."""
        return [self._look_up(name) for name in names]

    def all_tables(self) -> list[Table]:
        return self._tables_in(self.policy.schema or self.default_schema)

    def find(self, texts: Sequence[str]) -> list[Table | None]:
        """Resolve names that a person typed, which may lack the quotes that SQL would need."""
        schema = (self.policy.schema,) if self.policy.schema else ()
        spellings = [name for text in texts for name in self._spellings(text)]
        found = self.resolve([schema + name if len(name) == 1 else name for name in spellings])
        return [exact or folded for exact, folded in zip(found[::2], found[1::2], strict=True)]

    @cached_property
    def allowed(self) -> set[Table] | None:
        if self.policy.tables is None:
            return None
        found = self.find(self.policy.tables)
        self.missing = [t for t, table in zip(self.policy.tables, found, strict=True) if not table]
        for text in sorted(set(self.missing) - self.policy.warned):
            self.policy.warned.add(text)
            logger.warning("allowed_tables names %r, which is not in the database.", text)
        return set(filter(None, found))

    def permit(self, table: Table | None, asked: str) -> Table:
        if table is None and self.allowed is not None:
            if asked.lower() in map(str.lower, self.missing):
                raise Refused(f"The table {asked} is allowed, but is not in the database.")
        if table is None or (self.allowed is not None and table not in self.allowed):
            raise Refused(f"The table {asked} does not exist or is not allowed. List the tables.")
        return table

    def spell(self, table: Table, *, qualified: bool = False) -> str:
        """Return the table's name as a statement must give it."""
        quote = self.connection.dialect.identifier_preparer.quote
        parts = table if qualified or table.schema != self.default_schema else table[1:]
        text = ".".join(map(quote, filter(None, parts)))
        return text.replace("%%", "%") if "format" in self.connection.dialect.paramstyle else text

    def columns(self, table: Table) -> list[dict[str, Any]]:
        where = table.name, table.schema or None
        key = self.inspector.get_pk_constraint(*where)["constrained_columns"]
        references = {
            column: f"{self.spell(target)}({referred})"
            for link in self.inspector.get_foreign_keys(*where)
            for target in self.resolve([self._referred(link)])
            if target and (self.allowed is None or target in self.allowed)
            for column, referred in zip(
                link["constrained_columns"], link["referred_columns"], strict=False
            )
        }
        described = [
            {**column, "primary_key": name in key, "references": references.get(name)}
            for column in self.reflect(table)
            for name in [column["name"]]
        ]
        return [{what: fact for what, fact in column.items() if fact} for column in described]

    def reflect(self, table: Table) -> list[dict[str, Any]]:
        return [
            {
                "name": column["name"],
                "type": not isinstance(kind, NullType) and kind.compile(self.connection.dialect),
                "not_null": not column["nullable"],
                "comment": column.get("comment"),
            }
            for column in self.inspector.get_columns(table.name, table.schema or None)
            for kind in [column["type"]]
        ]

    # Statements

    def parse(self, sql: str) -> list[Statement]:
        if len(sql) > limits.SQL_CHARS or "\0" in sql:
            raise Refused(f"The SQL may have {limits.SQL_CHARS:,} characters, and no NUL.")
        texts = self.split(sql)
        if not 0 < len(texts) <= limits.SQL_STATEMENTS:
            raise Refused(f"Send one statement, or up to {limits.SQL_STATEMENTS} queries.")
        parsed = [self.parse_one(text) for text in texts]
        if self.policy.writes and len(parsed) > 1 and any(s.kind != "read" for s in parsed):
            raise Refused("Send a statement that changes something by itself.")
        return parsed

    def admit(self, statement: Statement) -> Statement:
        """Return the statement, to be planned or run next. Raise `Refused` if it breaks a rule."""
        if statement.kind != "read" and not self.policy.writes:
            raise Refused("This database is read-only. Use SELECT, WITH or VALUES.")
        if statement.kind == "define" and self.allowed is not None:
            raise Refused("Only the rows of the allowed tables may be changed.")
        tables = []
        if self.allowed is not None:
            certain = statement.tables(ctes_see_all=self.ctes_see_all)
            names = sorted(certain | statement.possible_tables)
            tables = [
                self.permit(table, ".".join(name))
                for table, name in zip(self.resolve(names), names, strict=True)
                if table or name in certain
            ]
        self.check_access(statement, tables)
        return statement

    def split(self, sql: str) -> list[str]:
        return statements.split(sql, self.dialect)

    def parse_one(self, text: str) -> Statement:
        return statements.parse(text, self.dialect)

    def check_access(self, statement: Statement, tables: list[Table]) -> None:
        """Refuse what could write or read by other means than naming a table."""
        if statement.explain or statement.tree.find(exp.Lock, exp.NextValueFor, exp.WithTableHint):
            raise Refused("EXPLAIN, locks, hints and sequences are not allowed on this database.")
        for call in statement.tree.find_all(exp.Func):
            name = call.name if isinstance(call, exp.Anonymous) else call.sql_name()
            is_source = isinstance(call.parent, exp.Table) and call.arg_key == "this"
            is_qualified = isinstance(call.parent, exp.Dot) and call.arg_key == "expression"
            is_unknown = isinstance(call, exp.Anonymous) or is_qualified
            if is_source or (is_unknown and not self.is_harmless(name)):
                self.permit_function(name)

    def is_harmless(self, function: str) -> bool:
        """Whether the database can tell that a function only computes from its arguments."""
        return False

    def permit_function(self, *spellings: str) -> None:
        if self.policy.functions.isdisjoint(name.lower() for name in spellings):
            raise Refused(f"The function {spellings[0]} is not allowed.")

    def plan(self, statement: Statement) -> bool:
        """Have the database check the statement without running it, if it can."""
        return False

    @contextmanager
    def run(self, statement: Statement) -> Iterator[Rows]:
        reads = statement.kind == "read" or bool(statement.explain)
        sql = statement.explain + statement.text
        with self.execute(sql, stream=reads and not statement.explain) as result:
            columns = list(result.keys()) if result.returns_rows else []
            affected = None if reads or result.rowcount < 0 else result.rowcount
            yield Rows(columns, result if columns else [], affected)

    def _spellings(self, text: str) -> tuple[Name, Name]:
        """Return the name twice: with its case kept, and as SQL reads it."""
        try:
            parts = exp.to_table(text, dialect=self.dialect).parts
        except Exception:  # such as a name with a space, which sqlglot fails on in many ways
            parts = []
        if not parts or (" " in text and not any(part.args.get("quoted") for part in parts)):
            return (text,), tuple(text.split("."))
        exact = tuple(part.name for part in parts)
        return exact, tuple(self.dialect.normalize_identifier(part).name for part in parts)

    def _referred(self, link: Any) -> Name:
        return tuple(filter(None, [link["referred_schema"], link["referred_table"]]))

    def _tables_in(self, schema: str) -> list[Table]:
        names = self.inspector.get_table_names(schema or None)
        return [Table(schema, n) for n in (*names, *self.inspector.get_view_names(schema or None))]

    def _look_up(self, name: Name) -> Table | None:
        *qualifiers, last = name
        schemas = [self.default_schema]
        if qualifiers:
            known = self.inspector.get_schema_names()
            schemas = [schema for schema in known if [self._folded(schema)] == qualifiers]
        tables = (table for schema in schemas for table in self._tables_in(schema))
        return next((table for table in tables if self._folded(table.name) == last), None)

    def _folded(self, reflected: str) -> str:
        """Normalize a name from SQLAlchemy in the way that a statement's names are."""
        dialect = self.connection.dialect
        stored = dialect.denormalize_name(reflected) if dialect.requires_name_normalize else None
        identifier = exp.to_identifier(stored or reflected, quoted=True)
        return self.dialect.normalize_identifier(identifier).name
