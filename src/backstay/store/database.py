"""What the two databases have in common: transactions over a pool of connections."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

from backstay.core import limits
from backstay.core.errors import StoreError

T = TypeVar("T")

Wait = Literal["patiently", "urgently", "never"]
"""For other writers. Only the patient also wait for a lost connection."""


class WouldWait(Exception):
    """Someone else is writing, and nothing was done."""


class Connection(Protocol):
    def execute(self, sql: Any, parameters: Any = ..., /) -> Any: ...
    def close(self) -> None: ...


class Transaction:
    """Runs SQL that both databases understand, with `?` for each parameter."""

    def __init__(self, database: "Database", connection: Connection) -> None:
        self.database = database
        self._connection = connection

    def execute(self, sql: str, *parameters: object) -> int:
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
        return self._connection.execute(self.database.translate(sql), parameters)


class Database(ABC):
    """SQL may use `{now}` (the database's clock, in Unix seconds), `{blob}` and `{for_update}`."""

    name: str
    error: type[Exception]
    begin_read: str
    begin_write: str
    reads_at_once = False
    """Whether a read waits for neither a network nor a writer."""

    def __init__(self) -> None:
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
    def has_table(self, tx: Transaction, name: str) -> bool: ...

    @abstractmethod
    def lock_schema(self, tx: Transaction) -> None:
        """Keep other processes from migrating until `tx` ends."""

    @abstractmethod
    def free_space(self, connection: Connection) -> None: ...

    def backup(self, connection: Connection, target: Path) -> None:
        raise StoreError("Only a SQLite store is copied this way. Use pg_dump for this one.")

    @contextmanager
    def maintaining(self) -> Iterator[Connection]:
        """A connection of its own, for what cannot be done in a transaction."""
        try:
            with closing(self.connect()) as connection:
                yield connection
        except (self.error, OSError) as error:
            raise StoreError(f"The upkeep of the store {self.name} failed: {error}") from error

    def is_transient(self, error: Exception) -> bool:
        return False

    def writing(self, connection: Connection, wait: Wait) -> AbstractContextManager[object]:
        """Begin a write. The block holds whatever lock this process needs for that."""
        connection.execute(self.begin_write)
        return nullcontext()

    def reading(self, connection: Connection) -> AbstractContextManager[object]:
        connection.execute(self.begin_read)
        return nullcontext()

    def transact(
        self, work: Callable[[Transaction], T], *, write: bool, wait: Wait = "patiently"
    ) -> T:
        """Run `work` in one transaction, and again if the connection drops before the commit."""
        deadline = time.monotonic() + (limits.RECONNECT_SECONDS if wait == "patiently" else 0)
        while True:
            connection, committing = None, False
            try:
                connection = self._take()
                with self.writing(connection, wait) if write else self.reading(connection):
                    result = work(Transaction(self, connection))
                    committing = write
                    connection.execute("COMMIT")
                return result
            except self.error as error:
                if connection is not None:
                    connection.close()
                    connection = None
                # A commit that got no answer may have happened, so it is never sent twice.
                if committing or not self.is_transient(error) or time.monotonic() >= deadline:
                    reason = " ".join(str(error).split())
                    raise StoreError(f"The store {self.name} cannot be used: {reason}") from error
                self.close()
                time.sleep(0.1)
            except BaseException:  # from `work`, or from a signal's handler at any point
                if connection is not None:
                    with suppress(self.error):
                        connection.execute("ROLLBACK")
                raise
            finally:
                if connection is not None:
                    self._idle.append(connection)

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _take(self) -> Connection:
        try:
            return self._idle.pop()
        except IndexError:
            return self.connect()
