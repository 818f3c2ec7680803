"""The handle on a store."""

import asyncio
import atexit
import os
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from platformdirs import user_data_path

from backstay.core.errors import StoreError
from backstay.store import fences, schema
from backstay.store.database import Database, Transaction, Wait, WouldWait
from backstay.store.leases import Heartbeat
from backstay.store.sqlite import SQLite

P = ParamSpec("P")
T = TypeVar("T")
Work = Callable[Concatenate[Transaction, P], T]

_POSTGRES_URL = re.compile(r"postgres(ql)?(\+\w+)?://")
_THREADS = 8


class Store:
    """Where runs are recorded: a SQLite file, or a `postgresql://` URL.

    With no location it uses `BACKSTAY_STORE`, or else a file in the user's data folder. Nothing is
    opened until first use. One instance serves any number of runs, threads and event loops.
    """

    def __init__(self, location: str | os.PathLike[str] | None = None) -> None:
        given = os.fspath(location or os.environ.get("BACKSTAY_STORE") or _default_path())
        if _POSTGRES_URL.match(given):
            self._location: str | Path = _POSTGRES_URL.sub("postgresql://", given, count=1)
        elif "://" in given or given == ":memory:":
            kind = given.partition("://")[0]
            raise StoreError(f"A store is a file path or a postgresql:// URL, not {kind!r}.")
        else:
            self._location = Path(given).expanduser().resolve()
        self._inherited: list[Database] = []
        self._start()

    def __repr__(self) -> str:
        return f"Store({self.name!r})"

    @property
    def name(self) -> str:
        """The location, without a password."""
        return self._database.name

    @property
    def heartbeat(self) -> Heartbeat:
        self._notice_fork()
        return self._heartbeat

    async def read(self, work: Work[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._in_thread(lambda: self.read_sync(work, *args, **kwargs))

    async def glance(self, work: Work[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Read a few rows by their key. Where that never waits, it is not worth a thread."""
        if self._migrated and self._database.reads_at_once:
            return self.read_sync(work, *args, **kwargs)
        return await self.read(work, *args, **kwargs)

    async def write(self, work: Work[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `work` in one transaction, which completes even if the caller is cancelled."""
        fenced = fences.around(lambda tx: work(tx, *args, **kwargs))
        return await self._in_thread(lambda: self._commit(fenced))

    async def jot(self, work: Work[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Write a few rows. While that is quick and nobody else writes, no thread is needed."""
        self._notice_fork()
        fenced = fences.around(lambda tx: work(tx, *args, **kwargs))
        if self._migrated and self._database.writes_at_once:
            with suppress(WouldWait):
                return self._commit(fenced, "never")
        return await self._in_thread(lambda: self._commit(fenced))

    def read_sync(self, work: Work[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self._ready().transact(lambda tx: work(tx, *args, **kwargs), write=False)

    def write_sync(self, work: Work[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self._commit(lambda tx: work(tx, *args, **kwargs))

    async def flush(self) -> None:
        """Wait until what was committed would outlive this process. Call it before acting on that.

        Here a commit is enough. A store that copies its commits elsewhere may gather several.
        """

    def free_space(self) -> None:
        """Give back the space of what was deleted."""
        with self._ready().maintaining() as connection:
            self._database.free_space(connection)

    def backup(self, file: str | os.PathLike[str]) -> None:
        """Copy a SQLite store, which may be in use, to a new file."""
        with self._ready().maintaining() as connection:
            self._database.backup(connection, Path(file).expanduser())

    def close(self) -> None:
        """Close idle connections. The store opens new ones if it is used again."""
        self._database.close()

    def _commit(self, work: Callable[[Transaction], T], wait: Wait = "patiently") -> T:
        return self._ready().transact(work, write=True, wait=wait)

    def _open(self) -> Database:
        location = self._location
        return SQLite(location) if isinstance(location, Path) else _postgres(location)

    def _start(self) -> None:
        self._database = self._open()
        self._pid = os.getpid()
        self._migrated = False
        self._migrating = threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="backstay-store")
        self._heartbeat = Heartbeat(self._database)
        weakref.finalize(self, _in_process, self._pid, self._database.close)

    def _notice_fork(self) -> None:
        if self._pid != os.getpid():
            # The parent's connections must be neither used nor closed here.
            self._inherited.append(self._database)
            self._start()

    def _ready(self) -> Database:
        self._notice_fork()
        with self._migrating:
            if not self._migrated:
                if not self._database.transact(schema.is_current, write=False, wait="urgently"):
                    self._database.transact(schema.migrate, write=True)
                self._migrated = True
        return self._database

    async def _in_thread(self, work: Callable[[], T]) -> T:
        self._notice_fork()
        future = asyncio.wrap_future(self._threads.submit(work))
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            while not future.done():  # anyio cancels again at each await
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([future])
            future.exception()
            raise


@cache
def scratch_store() -> Store:
    """A private store that lasts as long as this process, for runs that have no other."""
    folder = tempfile.mkdtemp(prefix="backstay-")
    atexit.register(_in_process, os.getpid(), lambda: shutil.rmtree(folder, ignore_errors=True))
    return Store(Path(folder, "scratch.db"))


def _in_process(pid: int, action: Callable[[], object]) -> None:
    if pid == os.getpid():
        action()


def _default_path() -> Path:
    return user_data_path("backstay") / "store.db"


def _postgres(url: str) -> Database:
    try:
        from backstay.store.postgres import PostgreSQL
    except ImportError as error:
        raise StoreError("PostgreSQL needs the extra: pip install 'backstay[postgres]'") from error
    return PostgreSQL(url)
