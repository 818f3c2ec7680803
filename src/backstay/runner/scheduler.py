"""The loop of every worker: take the runs that are due, and hand each to its driver.

It polls, since that is one mechanism on both databases and through a pooler.
"""

import asyncio
import logging
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from contextvars import Context
from secrets import token_hex
from typing import Self

from backstay.core import limits
from backstay.core.errors import StoreError
from backstay.core.rejections import NotAllowed
from backstay.runner.notifier import Notifier
from backstay.runtime.drain import Drain
from backstay.store import SqlStore, notifications, schedule, workers
from backstay.store.database import Transaction

logger = logging.getLogger("backstay")

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SPARE_ROWS = 100  # read beyond the limit, as some due runs cannot start here


class Driver(ABC):
    """Drives one kind of run: those of an agent, the command's, or a console's chat turns."""

    name: str
    """The driver's name in the schedule."""

    async def poll(self) -> None:  # noqa: B027
        """Schedule new runs, for a driver that has a source of its own."""

    async def accepts(self, run_id: str) -> bool:
        return True

    def amend(self, tx: Transaction, run_id: str, **options: object) -> None:
        """Change options that were stored with a run, for a driver whose runs have any."""
        raise NotAllowed(f"The options of run {run_id!r} are in its agent's code.")

    @abstractmethod
    async def drive(self, run_id: str, ticket: str, drain: Drain) -> str | None:
        """Make one attempt. If it fails, return why, masked, in case the run has no record."""


class Scheduler:
    """Keeps its drivers' runs going, and sends their notifications. `Worker` is the public one."""

    def __init__(
        self,
        store: SqlStore,
        drivers: Iterable[Driver] = (),
        notifier: Notifier | None = None,
        *,
        concurrency: int = limits.WORKER_RUNS,
        handover_seconds: float = limits.HANDOVER_SECONDS,
        only: str | None = None,
    ) -> None:
        if concurrency < 1:
            raise ValueError(f"`concurrency` must be at least 1, not {concurrency!r}.")
        self.store, self.drivers = store, {driver.name: driver for driver in drivers}
        self.notifier = notifier or Notifier(store)
        self._concurrency, self._handover_seconds, self._only = concurrency, handover_seconds, only
        self._id = token_hex(8)
        self._attempts: dict[str, asyncio.Task[None]] = {}
        self._loop: asyncio.Task[None] | None = None
        self._nudged = asyncio.Event()
        self._next_suspect = 0.0

    async def __aenter__(self) -> Self:
        if self._loop:
            raise RuntimeError("This worker is running already.")
        await self.store.write(self._check_in)
        self._drain, self._nudged = Drain(), asyncio.Event()
        # Its runs are no part of whatever request, span or run has started it.
        self._loop = asyncio.create_task(self._watch(), context=Context())
        return self

    async def __aexit__(self, *_: object) -> None:
        """Let the steps in flight finish, and leave the rest of their runs to the next worker."""
        assert self._loop is not None
        self._loop.cancel()
        try:
            await self._drain.close(self._handover_seconds, with_calls=True)
        finally:
            tasks, self._loop = [self._loop, *self._attempts.values()], None
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        with suppress(StoreError):
            await self.store.write(workers.check_in, self._id, ())
            await self.notifier.finish()

    async def run(self, until: Callable[[], Awaitable[object]] = asyncio.Future) -> None:
        """Work until SIGTERM, Ctrl-C, cancellation or the end of `until`, and then hand over."""
        loop = asyncio.get_running_loop()
        heard = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        async with self:
            working = asyncio.ensure_future(until())
            for number in heard:
                loop.add_signal_handler(number, working.cancel)
            try:
                await asyncio.wait([working])
                if not working.cancelled():
                    working.result()
            finally:
                working.cancel()
                for number in heard:  # so a second one ends the process at once
                    loop.remove_signal_handler(number)

    def nudge(self) -> None:
        """Look for due runs now, rather than at the next poll."""
        self._nudged.set()

    async def _watch(self) -> None:
        loop, checked_in = asyncio.get_running_loop(), time.monotonic()
        while True:
            self._nudged.clear()
            pause = limits.WORKER_POLL_SECONDS
            try:
                if time.monotonic() > checked_in + limits.PRESENCE_SECONDS:
                    await self.store.write(self._check_in)
                    checked_in = time.monotonic()
                await self._start_due()
                await self.notifier.poll()
            except StoreError as error:
                logger.warning("The worker waits for the store. %s", error)
                pause = limits.LEASE_SECONDS
            except Exception:
                logger.exception("The worker could not look for runs. It tries again.")
                pause = limits.RECONNECT_SECONDS
            timer = loop.call_later(pause, self.nudge)
            await self._nudged.wait()
            timer.cancel()

    def _check_in(self, tx: Transaction) -> None:
        topics = [notifications.run_topic(self._only)] if self._only else list(self.drivers)
        workers.check_in(tx, self._id, topics if self.drivers else ())
        for topic in topics:
            for target in self.notifier.targets:
                notifications.subscribe(tx, topic, target)

    async def _due(self, drivers: Collection[str]) -> list[schedule.Due]:
        """The runs of these drivers that may start here now."""
        if not drivers:
            return []
        most = self._concurrency + _SPARE_ROWS
        return await self.store.read_inline(schedule.due, drivers, most, self._only)

    async def _start_due(self) -> None:
        for driver in self.drivers.values():
            await driver.poll()
        if len(self._attempts) >= self._concurrency:
            return
        due = await self._due(self.drivers)
        # A run that kills its process takes the others with it. So after some deaths they start
        # one by one, the last started first, and the blame falls on the right one.
        suspects = sorted(
            (run for run in due if run.deaths >= limits.SUSPECT_DEATHS), key=lambda r: -r.taken_at
        )
        for run in [*suspects, *(run for run in due if run not in suspects)]:
            driver, is_suspect = self.drivers[run.driver], run in suspects
            if len(self._attempts) >= self._concurrency:
                return
            if run.run in self._attempts or (is_suspect and time.monotonic() < self._next_suspect):
                continue
            if await driver.accepts(run.run):
                if is_suspect:
                    self._next_suspect = time.monotonic() + limits.SUSPECT_SECONDS
                attempt = self._attempt(driver, run.run, is_suspect)
                self._attempts[run.run] = asyncio.create_task(attempt)

    async def _attempt(self, driver: Driver, run_id: str, is_suspect: bool) -> None:
        try:
            with self.store.heartbeat.lease() as ticket:
                if await self.store.write_inline(schedule.take, run_id, ticket):
                    logger.info("Run %r is due, and goes on here.", run_id)
                    if reason := await driver.drive(run_id, ticket, self._drain):
                        await self.store.write(schedule.refuse, run_id, ticket, reason)
                        logger.warning("Run %r ended early. %s", run_id, reason)
                    self.nudge()
        except StoreError as error:  # its lease lapses, and then it is due again
            logger.warning("Run %r waits for the store. %s", run_id, error)
        finally:
            del self._attempts[run_id]
            if is_suspect:  # it did not kill the process, so the next one need not wait
                self._next_suspect = 0
            self.notifier.nudge()
