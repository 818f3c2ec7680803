"""`SqlStore`, which runs transactions, and the scratch store for runs that have no other."""

import os
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Concatenate, ParamSpec

from backstay.core import limits
from backstay.core.errors import InvalidConfig, StoreError
from backstay.store import fences, fork_gate, locations, schema, scratch
from backstay.store.database import Database, T, Transaction, Wait, WouldWait
from backstay.store.leases import Heartbeat
from backstay.store.outages import Retrier
from backstay.store.sqlite import SQLite

P = ParamSpec("P")
Work = Callable[Concatenate[Transaction, P], T]

_THREADS = 8


class Pool:
    """The connections and threads of one process for one database."""

    def __init__(self, database: Database, lease_timeout: float, outage_timeout: float) -> None:
        self.database, database.lease_timeout = database, lease_timeout
        self.heartbeat = Heartbeat(database)
        threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="backstay-store")
        self.retrier = Retrier(database, threads, outage_timeout)
        weakref.finalize(self, database.close)


_pools: "weakref.WeakValueDictionary[Hashable, Pool]" = weakref.WeakValueDictionary()


class SqlStore:
    """Runs transactions on a SQLite file or a PostgreSQL database. `Store` describes the arguments.

    Nothing is opened until first use. One instance serves any number of runs, threads and event
    loops. Instances with the same location and timeouts share their connections and threads.
    """

    keeps_copies = True
    """Whether runs log their changes to folders here, for `diff` and `undo`."""

    def __init__(
        self,
        location: str | os.PathLike[str] | None = None,
        *,
        lease_timeout: float | None = None,
        outage_timeout: float | None = None,
    ) -> None:
        self._location = locations.parse(location)
        self._timeouts = (
            _seconds("lease_timeout", lease_timeout, limits.LEASE_TIMEOUT_SECONDS, least=1),
            _seconds("outage_timeout", outage_timeout, limits.OUTAGE_TIMEOUT_SECONDS, least=0),
        )
        self._migrated = False
        self._opened = self._open()

    def __repr__(self) -> str:
        return f"Store({self.name!r})"

    @property
    def name(self) -> str:
        """The location, without a password."""
        return self._opened.database.name

    @property
    def address(self) -> str:
        """The location with any password, for another process to open."""
        return str(self._location)

    @property
    def heartbeat(self) -> Heartbeat:
        return self._pool.heartbeat

    async def read(self, work: Work[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._in_thread(lambda: self._read(lambda tx: work(tx, *args, **kwargs)))

    async def read_inline(self, work: Work[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Read a few rows, on SQLite without a thread and on PostgreSQL without a transaction.

        So if `work` makes several queries, each may see a later state than the one before.
        """
        if self._migrated and self._database.reads_at_once:
            return self.read_sync(work, *args, **kwargs)
        return await self._in_thread(
            lambda: self._ready().attempt(lambda tx: work(tx, *args, **kwargs), "lookup")
        )

    async def write(self, work: Work[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `work` in one transaction, which a cancellation waits for."""
        fenced = fences.around(lambda tx: work(tx, *args, **kwargs))
        return await self._in_thread(lambda: self._commit(fenced))

    async def write_inline(self, work: Work[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Write a few rows. While that is quick and nobody else writes, no thread is needed."""
        fenced = fences.around(lambda tx: work(tx, *args, **kwargs))
        if self._migrated and self._database.writes_at_once:
            with suppress(WouldWait):
                return self._commit(fenced, "never")
        return await self._in_thread(lambda: self._commit(fenced))

    def read_sync(self, work: Work[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self._pool.retrier.run_sync(lambda: self._read(lambda tx: work(tx, *args, **kwargs)))

    def write_sync(self, work: Work[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self._pool.retrier.run_sync(
            lambda: self._commit(lambda tx: work(tx, *args, **kwargs))
        )

    async def flush(self) -> None:
        """Wait until what was committed would outlive this process. Call it before acting on that.

        Here a commit is enough. A store that copies its commits elsewhere may gather several.
        """

    def is_foreign(self) -> bool:
        """Whether the database has tables, but not those of a store. This creates none."""
        database = self._database
        tables = self._pool.retrier.run_sync(lambda: database.attempt(database.tables, "read"))
        return bool(tables) and schema.FORMAT_TABLE not in tables

    def free_space(self) -> None:
        """Give back the space of what was deleted."""
        self._pool.retrier.run_sync(self._ready).free_space()

    def backup(self, file: str | os.PathLike[str]) -> None:
        """Copy a SQLite store, which may be in use, to a new file."""
        self._pool.retrier.run_sync(self._ready).backup(Path(file).expanduser())

    def close(self) -> None:
        """Close idle connections. The store opens new ones if it is used again."""
        self._opened.database.close()

    @property
    def _pool(self) -> Pool:
        if self._opened.database.pid != os.getpid():
            fork_gate.keep(self._opened)
            self._opened = self._open()
        return self._opened

    @property
    def _database(self) -> Database:
        return self._pool.database

    def _open(self) -> Pool:
        location = self._location
        # libpq takes what a URL leaves out from these variables.
        defaults = frozenset((name, os.environ[name]) for name in os.environ if name[:2] == "PG")
        key = os.getpid(), location, self._timeouts, defaults
        if pool := _pools.get(key):
            return pool
        database = SQLite(location) if isinstance(location, Path) else _postgres(location)
        return _pools.setdefault(key, Pool(database, *self._timeouts))

    def _ready(self) -> Database:
        database = self._database
        if not self._migrated:
            database.drop_stale()
            if not database.attempt(schema.is_current, "read"):
                database.attempt(schema.migrate, "migrate")
            self._migrated = True
        return database

    def _read(self, work: Callable[[Transaction], T]) -> T:
        return self._ready().transact(work, write=False)

    def _commit(self, work: Callable[[Transaction], T], wait: Wait = "patiently") -> T:
        return self._ready().transact(work, write=True, wait=wait)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await self._pool.retrier.run(work)


class ScratchStore(SqlStore):
    """A temporary store for runs that have no other. When full, it evicts what is not in use."""

    def __init__(self) -> None:
        super().__init__(scratch.new_file())
        self._own_pins = scratch.Pins()

    def pin(self, name: str, owner: object) -> "ScratchStore":
        """Keep the rows of a conversation, or of a top-level run, for as long as `owner` lives.

        After that they can be evicted. Rows under a name that was never pinned always stay.
        """
        self._pins.add(name, owner)
        return self

    @property
    def _pins(self) -> scratch.Pins:
        if self._own_pins.pid != os.getpid():
            self._own_pins = scratch.Pins()
        return self._own_pins

    def _commit(self, work: Callable[[Transaction], T], wait: Wait = "patiently") -> T:
        def with_pins(tx: Transaction) -> T:
            self._pins.save(tx)
            return work(tx)

        return super()._commit(with_pins, wait)


@cache
def scratch_store() -> ScratchStore:
    return ScratchStore()


def _seconds(name: str, given: float | None, default: float, *, least: float) -> float:
    variable = f"BACKSTAY_{name.upper()}"
    value = (os.environ.get(variable) or default) if given is None else given
    with suppress(TypeError, ValueError):
        if least <= float(value) <= limits.MAX_TIMEOUT_SECONDS:
            return float(value)
    raise InvalidConfig(
        f"{variable if given is None else name} is a number of seconds from {least} to "
        f"{limits.MAX_TIMEOUT_SECONDS:,}, not {value!r}."
    )


def _postgres(url: str) -> Database:
    try:
        from backstay.store.postgres import PostgreSQL
    except ImportError as error:
        raise StoreError("PostgreSQL needs the extra: pip install 'backstay[postgres]'") from error
    return PostgreSQL(url)
