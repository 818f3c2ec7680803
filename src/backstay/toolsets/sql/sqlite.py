"""The session for SQLite, whose authorizer checks every table and action of a statement."""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

from sqlglot import exp

from backstay.core import limits
from backstay.toolsets.sql.results import Rows
from backstay.toolsets.sql.session import SQLSession, Table
from backstay.toolsets.sql.statements import Name, Statement

_STEPS_PER_CHECK = 10_000
_JSON_TABLES = {"json_each", "json_tree", "jsonb_each", "jsonb_tree"}
_OUTSIDE_FUNCTIONS = {"load_extension", "fts3_tokenizer", "readfile", "writefile"}
_READING_PRAGMAS = {
    *("table_info", "table_xinfo", "table_list", "index_list", "index_info"),
    *("foreign_key_list", "data_version"),
}
_REPLACE = re.compile(r"^\s*replace\s+into\b", re.IGNORECASE)
_WRITES = (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE)


class SQLiteSession(SQLSession):
    """A session in which SQLite's authorizer checks each statement."""

    ctes_see_all = True

    @contextmanager
    def transaction(self, *, writes: bool) -> Iterator[None]:
        driver = self.driver
        with ExitStack() as restore:  # the connection may be from the user's own pool
            was_read_only = driver.execute("PRAGMA query_only").fetchone()[0]
            driver.execute(f"PRAGMA query_only = {was_read_only or not writes}")
            restore.callback(driver.execute, f"PRAGMA query_only = {was_read_only}")
            length = driver.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, limits.SQLITE_VALUE_BYTES)
            restore.callback(driver.setlimit, sqlite3.SQLITE_LIMIT_LENGTH, length)
            restore.callback(setattr, driver, "text_factory", driver.text_factory)
            driver.text_factory = lambda data: data.decode(errors="backslashreplace")
            driver.set_progress_handler(self.stopped.is_set, _STEPS_PER_CHECK)
            restore.callback(driver.set_progress_handler, None, 0)
            if not driver.in_transaction:  # sqlite3 would commit a write that begins with WITH
                self.execute("BEGIN")
            yield

    def interrupt(self) -> None:
        """Do nothing: the progress handler stops the statement."""

    def resolve(self, names: Sequence[Name]) -> list[Table | None]:
        return super().resolve([tuple(map(self._folded, name)) for name in names])

    def split(self, sql: str) -> list[str]:
        return super().split(_REPLACE.sub("INSERT OR REPLACE INTO", sql))  # sqlglot knows only this

    def check_access(self, statement: Statement, tables: list[Table]) -> None:
        if self.allowed is not None:  # a virtual table can be called like a function
            for call in statement.tree.find_all(exp.Anonymous):
                is_source = isinstance(call.parent, exp.Table) or call.arg_key == "field"
                if is_source and call.name.lower() not in _JSON_TABLES:
                    tables = [*tables, self.permit(self.resolve([(call.name,)])[0], call.name)]
        self._authorizer = _Authorizer(self, statement, tables)

    def plan(self, statement: Statement) -> bool:
        with self._authorized():
            self.execute(f"EXPLAIN {statement.text}").close()
        return True

    @contextmanager
    def run(self, statement: Statement) -> Iterator[Rows]:
        with self._authorized(), super().run(statement) as result:
            if statement.kind != "change" or statement.explain:
                yield result
                return
            first = list(islice(result.rows, self.policy.max_rows + 1))
        # With RETURNING or WITH the driver does not know the count. SQLite does, once it is closed.
        yield Rows(result.columns, first, self.execute("SELECT changes()").scalar_one())

    @contextmanager
    def _authorized(self) -> Iterator[None]:
        self.driver.set_authorizer(self._authorizer)
        try:
            yield
        finally:
            self.driver.set_authorizer(None)


class _Authorizer:
    """SQLite's authorizer callback for one statement."""

    def __init__(self, session: SQLSession, statement: Statement, tables: list[Table]) -> None:
        self._policy = session.policy
        self._writes = statement.kind != "read"
        self._named = {table.name.lower() for table in tables} | _JSON_TABLES
        self._ctes = {cte.alias.lower() for cte in statement.tree.find_all(exp.CTE)}
        self._through_views: set[tuple[str, str | None]] = set()
        self._triggers: set[str] = set()
        self._virtual: tuple[str, ...] = ()
        if self._policy.tables is not None:
            self._survey(session, tables)

    def __call__(self, action: int, first: Any, second: Any, schema: Any, source: Any) -> int:
        allowed = self._allows(action, (first or "").lower(), second or "", source)
        return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY

    def _allows(self, action: int, subject: str, detail: str, source: str | None) -> bool:
        if action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_RECURSIVE):
            return True
        if action == sqlite3.SQLITE_FUNCTION:
            return detail.lower() not in _OUTSIDE_FUNCTIONS - self._policy.functions
        if action == sqlite3.SQLITE_PRAGMA:
            return subject in _READING_PRAGMAS
        if action == sqlite3.SQLITE_READ:
            return self._may_read(subject, detail, source)
        if action == sqlite3.SQLITE_UPDATE and subject == "sqlite_master":
            return True  # asked, but not done, when a virtual table is first used
        if not self._writes or action == sqlite3.SQLITE_ATTACH:
            return False
        return action not in _WRITES or self._may_touch(subject, source)

    def _may_touch(self, table: str, source: str | None) -> bool:
        return (
            self._policy.tables is None
            or table in self._named
            or table.startswith(self._virtual)
            or (source in self._triggers and source.lower() not in self._ctes)
        )

    def _may_read(self, table: str, column: str, source: str | None) -> bool:
        if self._may_touch(table, source) or (table, column) == ("sqlite_master", "ROWID"):
            return True
        if not column:  # as in count(*), where SQLite no longer knows which view it came through
            return table in self._ctes or any(table == t for t, _ in self._through_views)
        return (table, source) in self._through_views

    def _survey(self, session: SQLSession, tables: list[Table]) -> None:
        """Learn what the named views, virtual tables and triggers use for themselves."""

        def note(action: int, table: Any, column: Any, schema: Any, source: Any) -> int:
            if action == sqlite3.SQLITE_READ and (source or not column):
                self._through_views.add((table.lower(), source))
            return sqlite3.SQLITE_OK

        session.driver.set_authorizer(note)
        try:
            for table in tables:
                session.execute(f"SELECT * FROM {session.spell(table, qualified=True)} LIMIT 0")
        finally:
            session.driver.set_authorizer(None)
        reached = self._named | {table for table, _ in self._through_views}
        for kind, name, page in session.execute("SELECT type, name, rootpage FROM sqlite_master"):
            if kind == "trigger":
                self._triggers.add(name)
            elif kind == "table" and not page and name.lower() in reached:
                self._virtual += (f"{name.lower()}_",)
