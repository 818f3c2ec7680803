"""Retrying while the database is unavailable: for minutes inside a run, and briefly elsewhere."""

import asyncio
import logging
import random
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from backstay.core import limits
from backstay.core.errors import StoreError
from backstay.store.database import Database, T, ThreadCall, Unavailable

_PAUSE_SECONDS = 0.1, 0.4
_is_patient = ContextVar("backstay_patient", default=False)


@contextmanager
def patience() -> Iterator[None]:
    """Have the store's async calls in this block wait out an outage. A lease does so by itself."""
    before = _is_patient.get()
    _is_patient.set(True)
    try:
        yield
    finally:
        _is_patient.set(before)  # not by token, as the block may end in another context


class Retrier:
    """Retries the calls to one database. Async calls pause on their loop, where Ctrl-C works."""

    def __init__(self, database: Database, threads: Executor, timeout: float) -> None:
        self._database, self._threads, self._timeout = database, threads, timeout
        # Each is the count of commits at the time, and so holds until a write succeeds again.
        self._warned = self._timed_out = self._cancelled = -1
        self._skip_cleanup_until = 0.0

    def run_sync(self, work: Callable[[], T]) -> T:
        began = time.monotonic()
        while True:
            try:
                return work()
            except Unavailable as error:
                work = self._next_try(work, error, began + limits.RECONNECT_SECONDS)
            time.sleep(_PAUSE_SECONDS[0])

    async def run(self, work: Callable[[], T]) -> T:
        began, is_cleanup = time.monotonic(), _is_being_cancelled()
        if is_cleanup and self._skips_cleanup():
            raise self._no_answer()
        is_patient = _is_patient.get() and not is_cleanup and not self._is_current(self._timed_out)
        briefly = limits.GRACE_SECONDS if is_cleanup else limits.RECONNECT_SECONDS
        seconds = self._timeout if is_patient else min(self._timeout, briefly)
        while True:
            try:
                return await self._in_thread(work, is_cleanup=is_cleanup)
            except Unavailable as error:
                if is_patient:
                    self._report(error, time.monotonic() - began)
                elif is_cleanup and time.monotonic() >= began + seconds:
                    self._skip_cleanup()
                work = self._next_try(work, error, began + seconds)
            try:
                await asyncio.sleep(random.uniform(*_PAUSE_SECONDS))
            except asyncio.CancelledError:
                self._skip_cleanup()
                raise

    def _next_try(
        self, work: Callable[[], T], error: Unavailable, deadline: float
    ) -> Callable[[], T]:
        if not self._database.has_worked or time.monotonic() >= deadline:
            raise StoreError(str(error)) from error.__cause__
        return error.resume or work

    def _report(self, error: Unavailable, waited: float) -> None:
        if waited >= self._timeout:
            self._timed_out = self._database.commits  # or the run's cleanup would wait again
        elif waited > 1 and self._database.has_worked and not self._is_current(self._warned):
            self._warned = self._database.commits
            logging.getLogger("backstay").warning("Waiting up to %g s. %s", self._timeout, error)

    async def _in_thread(self, work: Callable[[], T], *, is_cleanup: bool) -> T:
        """Run `work` in a thread. A cancelled caller waits for it, unless the database stalls."""
        call = ThreadCall()
        future = asyncio.wrap_future(self._threads.submit(call.run, work))
        cancellation = None
        if not is_cleanup:
            try:
                return await asyncio.shield(future)
            except asyncio.CancelledError as error:
                cancellation = error
        future.add_done_callback(asyncio.Future.exception)  # or asyncio would log it
        commits = -1
        while not (future.done() or self._is_current(commits) or self._skips_cleanup()):
            commits = self._database.commits
            cancellation = await _wait(future, limits.RECONNECT_SECONDS) or cancellation
        if not future.done():
            self._skip_cleanup()
            is_under_way = call.abandon()
            while is_under_way and not future.done():
                cancellation = await _wait(future, limits.RECONNECT_SECONDS) or cancellation
        if cancellation:
            raise cancellation
        if not future.done():
            raise self._no_answer()
        return future.result()

    def _skip_cleanup(self) -> None:
        """Skip a cancelled run's further cleanup writes, so that only one waits for an outage."""
        self._cancelled = self._database.commits
        self._skip_cleanup_until = time.monotonic() + limits.RECONNECT_SECONDS

    def _skips_cleanup(self) -> bool:
        return self._is_current(self._cancelled) and time.monotonic() < self._skip_cleanup_until

    def _is_current(self, commits: int) -> bool:
        return commits == self._database.commits

    def _no_answer(self) -> StoreError:
        return StoreError(f"The store {self._database.name} does not answer.")


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling()) or not isinstance(sys.exception(), Exception | None)


async def _wait(future: "asyncio.Future[Any]", seconds: float) -> asyncio.CancelledError | None:
    """Wait through any cancellation, and return it. anyio cancels again at each await."""
    deadline, cancellation = time.monotonic() + seconds, None
    while not future.done() and (left := deadline - time.monotonic()) > 0:
        try:
            await asyncio.wait([future], timeout=left)
        except asyncio.CancelledError as error:
            cancellation = error
    return cancellation
