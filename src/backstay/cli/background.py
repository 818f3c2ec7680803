"""The command's runs without a terminal: their driver, and the processes that it starts.

Each attempt has a process of its own, as it would on a terminal. A run that is detached, or that
notifies, also gets a *dedicated worker*. That serves only this run: it outlives the command, starts
the attempts, and delivers the notifications. Both kinds of process begin in `background_main`.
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

STORE_VARIABLE = "BACKSTAY_BACKGROUND_STORE"
Role = Literal["attempt", "drive", "notify"]
"""A process makes one attempt, or is a dedicated worker that drives its run or only notifies."""

_READY = "ready"


class CommandDriver(Driver):
    """Drives the runs that this user's commands have started on this machine."""

    def __init__(self, store: SqlStore, *, is_dedicated: bool = False) -> None:
        self.name, self._store, self._is_dedicated = launches.driver(), store, is_dedicated

    async def accepts(self, run_id: str) -> bool:
        """Leave a run to its dedicated worker, which has the provider keys of its terminal."""
        topic = notifications.run_topic(run_id)
        return self._is_dedicated or not await self._store.read_inline(workers.is_alive, topic)

    def amend(self, tx: Transaction, run_id: str, **options: Any) -> None:
        try:
            launch = launches.load_own(tx, run_id)  # saving would sign a forged launch
        except exits.UsageError as error:
            raise NotAllowed(str(error)) from error
        launches.save(tx, run_id, replace(launch, **options))

    async def drive(self, run_id: str, ticket: str, drain: Drain) -> str | None:
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            child = _start(self._store, "attempt", run_id, ticket, stderr=errors)
            try:
                await _wait_for_exit(child, unless=drain)
            finally:
                child.terminate()  # it lets its step finish, and hands the run over
                await _wait_despite_cancellation(child)
            errors.seek(0)
            said = "".join(errors.readlines()[-limits.ERROR_LINES :]).strip()
        has_failed = child.returncode in (exits.FAILED, exits.USAGE)
        return providers.masker().mask(said or "The attempt failed.") if has_failed else None


def with_command_driver(worker: Scheduler, *, is_dedicated: bool = False) -> Scheduler:
    """Have a worker also drive this user's runs of the command, and send their notifications."""
    driver = CommandDriver(worker.store, is_dedicated=is_dedicated)
    worker.drivers[driver.name], worker.notifier.owner = driver, driver.name
    return worker


def start_dedicated_worker(store: SqlStore, run_id: str, *, drives: bool) -> None:
    """Start a run's own worker. If it `drives`, wait until it has made the run due."""
    if not drives:
        _start(store, "notify", run_id)
        return
    worker = _start(store, "drive", run_id, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert worker.stdout is not None
    said = []
    with worker.stdout:
        for line in worker.stdout:
            if line.strip() == _READY:
                return
            said.append(line)
    raise StoreError(f"The run could not be left running. {''.join(said[-1:]).strip()}")


def await_notifications(store: SqlStore, run_id: str) -> None:
    """Give the dedicated worker a moment to notify. It may end with this command's container."""
    deadline = time.monotonic() + limits.GRACE_SECONDS
    with suppress(StoreError, KeyboardInterrupt):
        while store.read_sync(notifications.is_owed, run_id, launches.driver()):
            if time.monotonic() > deadline:
                return
            time.sleep(limits.POLL_SECONDS)


async def run_dedicated_worker(store: SqlStore, run_id: str, *, drives: bool) -> None:
    """Work for one run, for as long as it may go on or has notifications to send."""
    worker = Scheduler(store, only=run_id)
    worker.notifier.owner = owner = launches.driver()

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

    await (with_command_driver(worker, is_dedicated=True) if drives else worker).run(until_idle)


def _start(store: SqlStore, role: Role, *arguments: str, **streams: Any) -> subprocess.Popen[str]:
    # With -P, no file in the folder can pose as a module. A password stays out of `ps`.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "backstay.cli.background_main", role, *arguments],
        env={**os.environ, STORE_VARIABLE: store.address},
        start_new_session=True,
        text=True,
        **{**dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL), **streams},
    )


async def _wait_despite_cancellation(child: subprocess.Popen[str]) -> None:
    """Wait for the child even if cancelled, since a container ends with the worker's process."""
    try:
        await _wait_for_exit(child)
    except asyncio.CancelledError:
        await _wait_for_exit(child)
        raise


async def _wait_for_exit(child: subprocess.Popen[str], unless: Drain | None = None) -> None:
    while child.poll() is None and not (unless and unless.is_closed):
        await asyncio.sleep(limits.WORKER_POLL_SECONDS / 2)
