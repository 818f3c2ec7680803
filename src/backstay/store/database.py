"""What the two databases have in common: transactions over a pool of connections."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

from backstay.core import codec, limits
from backstay.core.errors import StoreError

T = TypeVar("T")

Mode = Literal["read", "lookup", "write", "migrate", "autocommit"]
"""A lookup is a read whose queries need not see the same state. A migration is a write that is safe
to repeat. With autocommit, no lock is held while the database waits for this process."""

Wait = Literal["patiently", "urgently", "never"]
"""How a write to SQLite waits for other writers."""

_ROWS_A_STATEMENT = 250
_thread = threading.local()


class WouldWait(Exception):
    """Someone else is writing, and nothing was done."""


class Unavailable(StoreError):
    """A failure that may pass, such as a lost connection."""

    resume: Callable[[], Any] | None = None
    """Set if a commit got no answer. Call this in place of the write, which may have happened."""


class Connection(Protocol):
    """What `Database` needs of a SQLite or PostgreSQL connection."""

    def execute(self, sql: Any, parameters: Any = ..., /) -> Any: ...
    def begin(self, mode: Mode) -> None: ...
    def commit(self) -> None: ...
    def rollback(self) -> None: ...
    def close(self) -> None: ...
    def hang_up(self) -> None:
        """Make the thread that waits for the server's answer fail. Called from another thread."""


class ThreadCall:
    """A call to the database on a worker thread, which the caller can abandon."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_abandoned = False
        self._hang_up: Callable[[], None] | None = None

    def run(self, work: Callable[[], T]) -> T:
        _thread.call = self
        try:
            return work()
        finally:
            _thread.call = None

    def start(self, hang_up: Callable[[], None]) -> None:
        """Note that a transaction begins, unless the caller has gone."""
        with self._lock:
            if self._is_abandoned:
                raise StoreError("The call to the store was cancelled.")
            self._hang_up = hang_up

    def finish(self) -> None:
        with self._lock:
            self._hang_up = None

    def abandon(self) -> bool:
        """Let no further transaction begin. Returns whether one is under way."""
        with self._lock:
            self._is_abandoned = True
            if self._hang_up:
                self._hang_up()
            return self._hang_up is not None


class Transaction:
    """Runs SQL that both databases understand, with `?` for each parameter.

    Statements run in order. To save round trips, those of `execute` and `require` may wait for the
    next one that has a result, or for the commit. Their locks and errors come only then.
    """

    def __init__(self, database: "Database", connection: Connection) -> None:
        self.database = database
        self.connection = connection
        self.run: str | None = None
        """The durable run inside which this write is made."""
        self.after_commit: list[Callable[[], object]] = []

    def execute(self, sql: str, *parameters: object) -> None:
        self._cursor(sql, parameters)

    def require(self, error: Exception, condition: str, *parameters: object) -> None:
        """End the transaction with `error` unless the SQL condition holds."""
        if self.row(f"SELECT 1 WHERE NOT ({condition})", *parameters):
            raise error

    def flush(self) -> None:
        """Run the statements that wait, so that their locks are held from here on."""

    def changed(self, sql: str, *parameters: object) -> int:
        """Run a statement, and count the rows that it changed."""
        return int(self._cursor(sql, parameters).rowcount)

    def rows(self, sql: str, *parameters: object) -> list[tuple[Any, ...]]:
        return list(self._cursor(sql, parameters).fetchall())

    def row(self, sql: str, *parameters: object) -> tuple[Any, ...] | None:
        return next(iter(self.rows(sql, *parameters)), None)

    def value(self, sql: str, *parameters: object) -> Any:
        row = self.row(sql, *parameters)
        return None if row is None else row[0]

    def _cursor(self, sql: str, parameters: tuple[object, ...]) -> Any:
        return self.connection.execute(self.database.translate(sql), parameters)


class Database(ABC):
    """A pool of connections. Its SQL may use `{now}` (Unix seconds), `{for_update}` and others."""

    name: str
    error: type[Exception]
    transaction = Transaction
    reads_at_once = False
    """Whether a read waits for neither a network nor a writer."""
    lease_timeout: float = limits.LEASE_TIMEOUT_SECONDS

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.has_worked = False
        self.commits = 0
        """The number of writes that have succeeded."""
        self._idle: list[Connection] = []

    @property
    def writes_at_once(self) -> bool:
        """Whether a small write is likely to take less time than handing it to a thread."""
        return False

    @abstractmethod
    def connect(self) -> Connection: ...

    @abstractmethod
    def translate(self, sql: str) -> str: ...

    @abstractmethod
    def tables(self, tx: Transaction) -> set[str]: ...

    @abstractmethod
    def lock_schema(self, tx: Transaction) -> None:
        """Keep other processes from migrating until `tx` ends."""

    @abstractmethod
    def free_space(self) -> None: ...

    @abstractmethod
    def is_transient(self, error: Exception) -> bool: ...

    @abstractmethod
    def holder(self, tx: Transaction) -> str | None:
        """A name for this process on its leases, by which others can tell whether it has died."""

    @abstractmethod
    def dead_among(self, tx: Transaction, holders: Collection[str]) -> set[str]:
        """The holders that are known to have died."""

    def stop_holding(self) -> None:  # noqa: B027
        """Called when the last lease of this process ends."""

    def drop_stale(self) -> None:  # noqa: B027
        """Close the connections to a database that has since been replaced by another."""

    def backup(self, target: Path) -> None:
        raise StoreError("Only a SQLite store is copied this way. Use pg_dump for this one.")

    def transact(
        self, work: Callable[[Transaction], T], *, write: bool, wait: Wait = "patiently"
    ) -> T:
        """Run an ordinary read or write once."""
        return self.attempt(work, "write" if write else "read", wait)

    def attempt(self, work: Callable[[Transaction], T], mode: Mode, wait: Wait = "patiently") -> T:
        """Try `work` once, in one transaction. `outages` does the retrying."""
        connection, call = None, getattr(_thread, "call", None)
        try:
            connection = self._take(mode)
            if call:
                call.start(connection.hang_up)
            try:
                connection.begin(mode)
                result = work(tx := self.transaction(self, connection))
                if self.pid != os.getpid():
                    raise StoreError("A forked process cannot commit its parent's transaction.")
                connection.commit()
            finally:
                if call:
                    call.finish()
        except self.error as error:
            if connection is not None:
                self._discard(connection)
                connection = None
            kind = Unavailable if self.is_transient(error) else StoreError
            reason = " ".join(str(error).split())
            raise kind(f"The store {self.name} cannot be used: {reason}") from error
        except BaseException as error:  # from `work`, or from a signal's handler at any point
            if connection is not None and self.pid == os.getpid():
                with suppress(self.error):
                    connection.rollback()
            if isinstance(error, codec.ZstdError):
                raise codec.Damaged(reason=error) from error
            raise
        finally:
            if connection is not None:
                self._give_back(connection)
        self.has_worked = True
        self.commits += mode not in ("read", "lookup")
        for action in tx.after_commit:
            action()
        return result

    def close(self) -> None:
        with suppress(IndexError):
            while self.pid == os.getpid():  # a forked child must not close its parent's
                self._idle.pop().close()

    def _maintain(self, work: Callable[[Any], object]) -> None:
        """Give `work` a connection of its own, for what cannot be done in a transaction."""
        try:
            with closing(self.connect()) as connection:
                work(connection)
        except (self.error, OSError) as error:
            raise StoreError(f"The upkeep of the store {self.name} failed: {error}") from error

    def _take(self, mode: Mode) -> Connection:
        try:
            return self._idle.pop()
        except IndexError:
            pass
        return self.connect()

    def _give_back(self, connection: Connection) -> None:
        self._idle.append(connection)

    def _discard(self, connection: Connection) -> None:
        connection.close()


def marks(values: Collection[object]) -> str:
    """A `?` for each value, with commas between."""
    return ", ".join("?" * len(values))


def chunks(items: Sequence[T], size: int = _ROWS_A_STATEMENT) -> Iterator[Sequence[T]]:
    return (items[at : at + size] for at in range(0, len(items), size))


def insert(tx: Transaction, table: str, rows: Sequence[Sequence[object]], then: str = "") -> None:
    """Insert many rows with few statements. `then` is any `ON CONFLICT` clause."""
    for some in chunks(rows):
        values = ", ".join([f"({marks(some[0])})"] * len(some))
        tx.execute(f"INSERT INTO {table} VALUES {values} {then}", *(v for r in some for v in r))
