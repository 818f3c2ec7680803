"""SQLite, in WAL mode with full sync."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from backstay.core import limits
from backstay.core.errors import StoreError
from backstay.store.database import Connection, Database, T, Transaction, Wait, WouldWait

_LAYOUT = "PRAGMA page_size = 8192; PRAGMA auto_vacuum = INCREMENTAL"
_WAL_BYTES = 400_000
_SETTINGS = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON; -- on macOS, fsync stops at the cache of the drive
    PRAGMA secure_delete = ON;
    PRAGMA wal_autocheckpoint = 0;
    PRAGMA journal_size_limit = {_WAL_BYTES};
"""
_VACUUM_PAGES = 1_000
_POLL_SECONDS: dict[Wait, float] = {"patiently": 0.01, "urgently": 0.001}
# After a slower commit on an event loop, threads take over for that many times as long.
_QUICK_SECONDS, _SLOW_COUNTS_TIMES = 0.003, 20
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
        self._queue, self._writer = threading.Lock(), threading.RLock()
        self._slow_until = 0.0
        _open[id(self)] = self

    @property
    def writes_at_once(self) -> bool:
        return bool(self._idle) and not self._queue.locked() and time.monotonic() > self._slow_until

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
        try:  # switching to WAL does not wait for a rival, whatever the timeout
            _when_free(lambda: _set_up(connection), "patiently")
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def transact(
        self, work: Callable[[Transaction], T], *, write: bool, wait: Wait = "patiently"
    ) -> T:
        if wait == "never":
            return self._write_at_once(work)
        result = super().transact(work, write=write, wait=wait)
        if write:
            self._checkpoint()
        return result

    def _write_at_once(self, work: Callable[[Transaction], T]) -> T:
        """Ctrl-C can be raised at any call on this thread, so no helper is trusted to unlock."""
        began = time.monotonic()
        try:
            if not self._writer.acquire(blocking=False):
                raise WouldWait
            result = super().transact(work, write=True, wait="never")
            self._checkpoint("never")
        finally:
            try:  # noqa: SIM105
                self._writer.release()
            except RuntimeError:  # this thread did not get it
                pass
        if (took := time.monotonic() - began) > _QUICK_SECONDS:
            self._slow_until = began + _SLOW_COUNTS_TIMES * took
        return result

    def _checkpoint(self, wait: Wait = "urgently") -> None:
        """Empty a full log into the database, while another connection keeps all writers out.

        SQLite's automatic checkpoints run beside writers. Before 3.51.3 that can lose commits
        (the "WAL-reset bug"), and most systems ship an older release.
        """

        def copy_pages(_: Transaction) -> None:
            other = self._take()
            try:
                other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            finally:
                self._idle.append(other)

        with suppress(OSError, StoreError, WouldWait):  # the next commit tries again
            if os.stat(f"{self._path}-wal").st_size > _WAL_BYTES:
                super().transact(copy_pages, write=True, wait=wait)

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
            self._checkpoint()
        connection.executescript("PRAGMA busy_timeout = 500; PRAGMA wal_checkpoint(TRUNCATE)")

    def backup(self, connection: Any, target: Path) -> None:
        target.touch(0o600, exist_ok=False)
        try:
            with closing(sqlite3.connect(target)) as copy:
                connection.backup(copy)
        except BaseException:
            target.unlink()
            raise

    @contextmanager
    def writing(self, connection: Connection, wait: Wait) -> Iterator[None]:
        """Threads queue, and the first polls. The heartbeat, which is urgent, passes them."""

        def begin() -> None:
            with ExitStack() as attempt:
                if wait != "never":  # `_write_at_once` holds it already
                    attempt.enter_context(self._writer)
                connection.execute(self.begin_write)
                held.push(attempt.pop_all())

        with self._queue if wait == "patiently" else nullcontext(), ExitStack() as held:
            # SQLite's own wait polls ever more rarely, so a process that has waited long starves.
            connection.execute("PRAGMA busy_timeout = 0")
            try:
                _when_free(begin, wait)
            finally:
                connection.execute(f"PRAGMA busy_timeout = {1000 * limits.LOCK_WAIT_SECONDS:.0f}")
            yield


def _set_up(connection: sqlite3.Connection) -> None:
    if connection.execute("PRAGMA page_count").fetchall() == [(0,)]:
        connection.executescript(_LAYOUT)
    connection.executescript(_SETTINGS)


def _when_free(attempt: Callable[[], object], wait: Wait) -> None:
    deadline = time.monotonic() + limits.LOCK_WAIT_SECONDS
    while True:
        try:
            attempt()
            return
        except sqlite3.Error as error:
            is_busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
            if not is_busy or time.monotonic() > deadline:
                raise
            if wait == "never":
                raise WouldWait from None
            time.sleep(_POLL_SECONDS[wait])


@lru_cache(maxsize=512)
def _translate(sql: str) -> str:
    return sql.format(now="((julianday('now') - 2440587.5) * 86400)", blob="BLOB", for_update="")
