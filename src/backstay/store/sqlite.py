"""SQLite, in WAL mode with full sync."""

import sqlite3
import threading
import time
import weakref
from contextlib import AbstractContextManager, closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from backstay.core import limits
from backstay.core.errors import StoreError
from backstay.store.database import Connection, Database, Transaction

_LAYOUT = "PRAGMA page_size = 8192; PRAGMA auto_vacuum = INCREMENTAL"
_SETTINGS = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA wal_autocheckpoint = 48;
    PRAGMA journal_size_limit = 500000;
"""
_VACUUM_PAGES = 1_000
_open: "weakref.WeakValueDictionary[int, SQLite]" = weakref.WeakValueDictionary()


def is_store_file(path: str) -> bool:
    """Whether this process has a store at `path`.

    Closing any other handle on such a file would drop SQLite's locks on it.
    """
    stem = path.removesuffix("-wal").removesuffix("-shm")
    return any((store := ref()) and store.name == stem for ref in _open.valuerefs())


class SQLite(Database):
    error = sqlite3.Error
    begin_read = "BEGIN"
    begin_write = "BEGIN IMMEDIATE"
    reads_at_once = True

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.name = str(path)
        self._path = path
        self._writer = threading.Lock()
        _open[id(self)] = self

    def connect(self) -> Connection:
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):
                self._path.touch(0o600, exist_ok=False)
        except OSError as error:
            raise StoreError(f"The store {self.name} cannot be created: {error}") from error
        connection = sqlite3.connect(
            self._path, limits.LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False
        )
        deadline = time.monotonic() + limits.LOCK_WAIT_SECONDS
        while True:
            try:
                if connection.execute("PRAGMA page_count").fetchall() == [(0,)]:
                    connection.executescript(_LAYOUT)
                connection.executescript(_SETTINGS)
                return connection
            except sqlite3.Error as error:
                # Switching to WAL does not wait for a rival, whatever the timeout.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    connection.close()
                    raise
                time.sleep(0.01)

    def translate(self, sql: str) -> str:
        return _translate(sql)

    def has_table(self, tx: Transaction, name: str) -> bool:
        return tx.row("SELECT 1 FROM sqlite_master WHERE name = ?", name) is not None

    def lock_schema(self, tx: Transaction) -> None:
        """A write transaction already has the database to itself."""

    def free_space(self, connection: Any) -> None:
        # A little at a time, since other writers wait meanwhile.
        [(pages,)] = connection.execute("PRAGMA freelist_count")
        for _ in range(0, pages, _VACUUM_PAGES):
            connection.executescript(f"PRAGMA incremental_vacuum({_VACUUM_PAGES})")
        connection.executescript("PRAGMA busy_timeout = 500; PRAGMA wal_checkpoint(TRUNCATE)")

    def backup(self, connection: Any, target: Path) -> None:
        target.touch(0o600, exist_ok=False)
        try:
            with closing(sqlite3.connect(target)) as copy:
                connection.backup(copy)
        except BaseException:
            target.unlink()
            raise

    def writing(self) -> AbstractContextManager[object]:
        # Threads that queue here are woken at once; in SQLite's own wait they would poll.
        return self._writer


@lru_cache(maxsize=512)
def _translate(sql: str) -> str:
    return sql.format(now="((julianday('now') - 2440587.5) * 86400)", blob="BLOB", for_update="")
