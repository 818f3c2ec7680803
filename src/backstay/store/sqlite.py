"""SQLite, in WAL mode with full sync."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Collection
from contextlib import closing, nullcontext, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from backstay.core import limits
from backstay.core.errors import StoreError
from backstay.store import fork_gate, liveness, schema
from backstay.store.database import Database, Mode, T, Transaction, Unavailable, Wait, WouldWait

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
_TABLES = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view')"
_VACUUM_PAGES = 1_000
_POLL_SECONDS: dict[Wait, float] = {"patiently": 0.01, "urgently": 0.001}
# After a slower commit on an event loop, threads take over for that many times as long.
_QUICK_SECONDS, _SLOW_COUNTS_TIMES = 0.003, 20
_databases: "weakref.WeakValueDictionary[int, SQLite]" = weakref.WeakValueDictionary()
_connections: "weakref.WeakValueDictionary[int, SQLiteConnection]" = weakref.WeakValueDictionary()
_open_at_fork: "list[SQLiteConnection]" = []


def is_store_file(path: str) -> bool:
    """Whether this process has a store at `path`.

    Closing any other handle on such a file would drop the locks on it.
    """
    return path in store_files()


def store_files() -> set[str]:
    """The paths of the stores that this process has, and of the files beside each."""
    suffixes = ("", "-wal", "-shm", liveness.SUFFIX)
    return {database.name + suffix for database in _values(_databases) for suffix in suffixes}


class SQLiteConnection(sqlite3.Connection):
    """A connection whose writes raise `WouldWait` where they would wait for a lock."""

    pid: int
    path: Path

    def begin(self, mode: Mode) -> None:
        if mode == "read":
            self.execute("BEGIN")
        elif mode != "autocommit":
            self.execute_if_free("BEGIN IMMEDIATE")

    def execute_if_free(self, sql: str, parameters: Any = ()) -> sqlite3.Cursor:
        """Execute, or raise `WouldWait`. SQLite's own wait backs off, and starves old waiters."""
        self.execute("PRAGMA busy_timeout = 0")
        try:
            return self.execute(sql, parameters)
        except sqlite3.Error as error:
            if _is_busy(error):
                raise WouldWait from None
            raise
        finally:
            self.execute(f"PRAGMA busy_timeout = {1000 * limits.LOCK_WAIT_SECONDS:.0f}")

    def hang_up(self) -> None:
        """A transaction that has begun waits for nobody, so it is left to finish."""

    def close(self) -> None:
        super().close()
        _connections.pop(id(self), None)


class _AutocommitTransaction(Transaction):
    """Commits each statement by itself, so that no lock is held between them."""

    def _cursor(self, sql: str, parameters: tuple[object, ...]) -> Any:
        assert isinstance(self.connection, SQLiteConnection)
        return self.connection.execute_if_free(self.database.translate(sql), parameters)


class SQLite(Database):
    """A SQLite file that several processes share."""

    error = sqlite3.Error
    reads_at_once = True

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.name = str(path)
        self._path = path
        self._inode: int | None = None
        self._lock_file = liveness.LockFile.beside(path)
        self._queue, self._writer = threading.Lock(), threading.RLock()
        self._slow_until = 0.0
        _databases[id(self)] = self

    @property
    def writes_at_once(self) -> bool:
        return bool(self._idle) and not self._queue.locked() and time.monotonic() > self._slow_until

    def connect(self) -> SQLiteConnection:
        if any(it.pid != os.getpid() and it.path == self._path for it in _values(_connections)):
            raise StoreError(
                f"The store {self.name} was open when this process was forked, so using it here "
                "would corrupt it. Fork with os.fork, outside any transaction, or close it first."
            )
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):
                self._path.touch(0o600, exist_ok=False)
            self._inode = self._path.stat().st_ino
        except OSError as error:
            raise StoreError(f"The store {self.name} cannot be created: {error}") from error
        connection = SQLiteConnection(
            self._path, limits.LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False
        )
        connection.pid, connection.path = os.getpid(), self._path
        _connections[id(connection)] = connection
        try:
            self._when_free(lambda: self._set_up(connection), "patiently")
        except BaseException:
            connection.close()
            raise
        return connection

    def _set_up(self, connection: SQLiteConnection) -> None:
        tables = connection.execute(_TABLES).fetchall()
        if tables and (schema.FORMAT_TABLE,) not in tables:
            raise StoreError(
                f"{self.name} is another program's database, not a Backstay store. It was left "
                "as it is. Give the store a file of its own."
            )
        try:
            if connection.execute("PRAGMA page_count").fetchall() == [(0,)]:
                connection.executescript(_LAYOUT)
            connection.executescript(_SETTINGS)
        except sqlite3.Error as error:
            if _is_busy(error):  # switching to WAL does not wait for a rival, whatever the timeout
                raise WouldWait from None
            raise

    def drop_stale(self) -> None:
        with suppress(OSError):
            if self._path.stat().st_ino == self._inode:
                return
        self.close()

    def close(self) -> None:
        _gate.run(super().close)

    def attempt(self, work: Callable[[Transaction], T], mode: Mode, wait: Wait = "patiently") -> T:
        if mode in ("read", "lookup"):
            return self._once(work, "read")
        if mode == "autocommit":
            result = self._write(
                lambda tx: work(_AutocommitTransaction(self, tx.connection)), mode, wait
            )
        elif wait == "never":
            return self._write_at_once(work)
        else:
            result = self._write(work, mode, wait)
        self._checkpoint()
        return result

    def _once(self, work: Callable[[Transaction], T], mode: Mode) -> T:
        return _gate.run(partial(super().attempt, work, mode))

    def _write(self, work: Callable[[Transaction], T], mode: Mode, wait: Wait) -> T:
        """Write in turn: threads queue, and the first polls. The heartbeat skips the queue."""

        def locked() -> T:
            with self._writer:
                return self._once(work, mode)

        with self._queue if wait == "patiently" else nullcontext():
            return self._when_free(locked, wait)

    def _write_at_once(self, work: Callable[[Transaction], T]) -> T:
        """Write without waiting. It unlocks inline, as Ctrl-C can be raised at any call."""
        began = time.monotonic()
        try:
            if not self._writer.acquire(blocking=False):
                raise WouldWait
            result = self._once(work, "write")
            self._checkpoint("never")
        finally:
            try:  # noqa: SIM105
                self._writer.release()
            except RuntimeError:  # this thread did not get it
                pass
        if (took := time.monotonic() - began) > _QUICK_SECONDS:
            self._slow_until = began + _SLOW_COUNTS_TIMES * took
        return result

    def _when_free(self, action: Callable[[], T], wait: Wait) -> T:
        deadline = time.monotonic() + limits.LOCK_WAIT_SECONDS
        while True:
            with suppress(WouldWait):
                return action()
            if time.monotonic() > deadline:
                raise Unavailable(f"The store {self.name} cannot be used: database is locked")
            time.sleep(_POLL_SECONDS[wait])

    def _checkpoint(self, wait: Wait = "urgently") -> None:
        """Empty a full log into the database, while another connection keeps all writers out.

        SQLite's automatic checkpoints run beside writers. Before 3.51.3 that can lose commits
        (the "WAL-reset bug"), and most systems ship an older release.
        """

        def copy_pages(_: Transaction) -> None:
            other = self._take("autocommit")
            try:
                other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            finally:
                self._give_back(other)

        with suppress(OSError, StoreError, WouldWait):  # the next commit tries again
            if os.stat(f"{self._path}-wal").st_size > _WAL_BYTES:
                if wait == "never":
                    self._once(copy_pages, "write")
                else:
                    self._write(copy_pages, "write", wait)

    @staticmethod
    @lru_cache(maxsize=512)
    def translate(sql: str) -> str:
        now = "((julianday('now') - 2440587.5) * 86400)"
        return sql.format(now=now, blob="BLOB", bytewise="", for_update="", for_key_share="")

    def tables(self, tx: Transaction) -> set[str]:
        return {name for (name,) in tx.rows(_TABLES)}

    def lock_schema(self, tx: Transaction) -> None:
        """A write transaction already has the database to itself."""

    def is_transient(self, error: Exception) -> bool:
        return _is_busy(error)

    def holder(self, tx: Transaction) -> str | None:
        return self._lock_file.hold()

    def dead_among(self, tx: Transaction, holders: Collection[str]) -> set[str]:
        return set(filter(self._lock_file.is_dead, holders))

    def free_space(self) -> None:
        def run(script: str) -> None:
            _gate.run(lambda: self._maintain(lambda connection: connection.executescript(script)))

        # A little at a time, since other writers wait meanwhile.
        pages = self.attempt(lambda tx: tx.value("PRAGMA freelist_count"), "read")
        for _ in range(0, pages, _VACUUM_PAGES):
            run(f"PRAGMA incremental_vacuum({_VACUUM_PAGES})")
            self._checkpoint()
        run("PRAGMA busy_timeout = 500; PRAGMA wal_checkpoint(TRUNCATE)")

    def backup(self, target: Path) -> None:
        def copy(connection: SQLiteConnection) -> None:
            target.touch(0o600, exist_ok=False)
            try:
                with closing(sqlite3.connect(target)) as other:
                    connection.backup(other)
            except BaseException:
                target.unlink()
                raise

        _gate.run(lambda: self._maintain(copy))


def _is_busy(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


def _values(mapping: "weakref.WeakValueDictionary[int, Any]") -> list[Any]:
    """The values of a weak dictionary, read safely while other threads add to it."""
    return [value for ref in mapping.valuerefs() if (value := ref()) is not None]


def _close_all() -> None:
    for database in _values(_databases):
        database.close()
    _open_at_fork[:] = _values(_connections)


def _never_close() -> None:
    """Leak inherited connections. Closing one rolls back in memory shared with the parent."""
    for connection in _open_at_fork:
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))  # so not even at exit


_gate = fork_gate.ForkGate(_close_all)
os.register_at_fork(after_in_parent=_open_at_fork.clear, after_in_child=_never_close)
