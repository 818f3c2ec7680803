"""The command's runs without a terminal: their driver, and the processes that it starts.

Each attempt has a process of its own, as it would on a terminal. A *keeper* is a small worker for
one run: it outlives the command, starts those attempts, and delivers the run's notifications.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from backstay.cli import exits, launches, providers
from backstay.core import limits
from backstay.core.errors import StoreError
from backstay.core.rejections import NotAllowed
from backstay.runner.scheduler import Driver, Scheduler
from backstay.runtime.drain import Drain
from backstay.store import SqlStore, notifications, runs, schedule, workers
from backstay.store.database import Transaction

STORE_VARIABLE = "BACKSTAY_JOB_STORE"
Job = Literal["attempt", "keep", "notify"]

_READY = "ready"


class CommandDriver(Driver):
    """Drives the runs that this user's commands have started on this machine."""

    def __init__(self, store: SqlStore, *, is_keeper: bool = False) -> None:
        self.name, self._store, self._is_keeper = launches.driver(), store, is_keeper

    async def accepts(self, run_id: str) -> bool:
        """A run's keeper comes first, since it has the keys of the terminal that started it."""
        kept = notifications.run_topic(run_id)
        return self._is_keeper or not await self._store.read_inline(workers.is_alive, kept)

    def amend(self, tx: Transaction, run_id: str, **options: Any) -> None:
        try:
            launch = launches.load_own(tx, run_id)  # saving signs it, with all else that it says
        except exits.UsageError as error:
            raise NotAllowed(str(error)) from error
        launches.save(tx, run_id, replace(launch, **options))

    async def drive(self, run_id: str, ticket: str, drain: Drain) -> str | None:
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            child = _start(self._store, "attempt", run_id, ticket, stderr=errors)
            try:
                await _ended(child, unless=drain)
            finally:
                child.terminate()  # it lets its step finish, and hands the run over
                await _outlived(child)
            errors.seek(0)
            said = "".join(errors.readlines()[-limits.ERROR_LINES :]).strip()
        has_failed = child.returncode in (exits.FAILED, exits.USAGE)
        return providers.masker().mask(said or "The attempt failed.") if has_failed else None


def with_command_driver(worker: Scheduler, *, is_keeper: bool = False) -> Scheduler:
    """Have a worker also drive this user's runs of the command, and send their notifications."""
    driver = CommandDriver(worker.store, is_keeper=is_keeper)
    worker.drivers[driver.name], worker.notifier.owner = driver, driver.name
    return worker


def start_keeper(store: SqlStore, run_id: str, job: Job) -> None:
    """Start a run's keeper. For "keep", wait until it has made the run due."""
    if job == "notify":
        _start(store, job, run_id)
        return
    keeper = _start(store, job, run_id, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert keeper.stdout is not None
    said = []
    with keeper.stdout:
        for line in keeper.stdout:
            if line.strip() == _READY:
                return
            said.append(line)
    raise StoreError(f"The run could not be left running. {''.join(said[-1:]).strip()}")


def await_notifications(store: SqlStore, run_id: str) -> None:
    """Give the keeper a moment to send them, since it may end with this command's container."""
    deadline = time.monotonic() + limits.GRACE_SECONDS
    with suppress(StoreError, KeyboardInterrupt):
        while store.read_sync(notifications.is_owed, run_id, launches.driver()):
            if time.monotonic() > deadline:
                return
            time.sleep(limits.POLL_SECONDS)


async def keep(store: SqlStore, run_id: str, *, drives: bool) -> None:
    """Be the run's keeper, for as long as the run may go on or has messages to send."""
    keeper = Scheduler(store, only=run_id)
    keeper.notifier.owner = owner = launches.driver()

    def has_work(tx: Transaction) -> bool:
        goes_on = drives and schedule.is_active(tx, run_id)
        is_running = not runs.was_pruned(tx, run_id) and runs.get(tx, run_id).status == "running"
        return goes_on or is_running or notifications.is_owed(tx, run_id, owner)

    async def until_idle() -> None:
        if drives:  # only now that it has checked in, so that no other worker takes the run
            await store.write(schedule.resume, run_id)
            print(_READY, flush=True)
            for stream in (sys.stdout, sys.stderr):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        while True:
            with suppress(StoreError):
                if not await store.read(has_work):
                    return
            await asyncio.sleep(limits.LEASE_SECONDS / 2)

    await (with_command_driver(keeper, is_keeper=True) if drives else keeper).run(until_idle)


def _start(store: SqlStore, job: Job, *arguments: str, **streams: Any) -> subprocess.Popen[str]:
    # With -P, no file in the folder can pose as a module. A password stays out of `ps`.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "backstay.cli.background_main", job, *arguments],
        env={**os.environ, STORE_VARIABLE: store.address},
        start_new_session=True,
        text=True,
        **{**dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL), **streams},
    )


async def _outlived(child: subprocess.Popen[str]) -> None:
    """Wait for it even if cancelled, since a container ends with the worker's process."""
    try:
        await _ended(child)
    except asyncio.CancelledError:
        await _ended(child)
        raise


async def _ended(child: subprocess.Popen[str], unless: Drain | None = None) -> None:
    while child.poll() is None and not (unless and unless.is_closed):
        await asyncio.sleep(limits.WORKER_POLL_SECONDS / 2)
