"""Putting a durable run's file tools and commands on its folder's log, for `diff` and `undo`."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

import anyio
from pydantic_ai import RunContext
from pydantic_ai.workspaces import WorkspaceError

from backstay.capabilities.files.paths import OnThisMachine, backend_of
from backstay.core import limits
from backstay.core.errors import BackstayError
from backstay.runtime.context_vars import bound
from backstay.runtime.run import Run
from backstay.store import folder_log
from backstay.store.scans import Watch
from backstay.workspace import disk
from backstay.workspace.recording import Plan, Recorder, catch_up

logger = logging.getLogger("backstay")

_JOB_POLL_SECONDS = 0.1


@dataclass
class _FolderLog:
    """The log of one folder, which a run shares with its sub-agents."""

    recorder: Recorder
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    has_jobs: Callable[[], bool] = bool
    checks_left: int = 2
    after_jobs: asyncio.Task[None] | None = None

    async def scan(self, run: Run, closing: Watch | None = None) -> None:
        """Log what has changed, and keep watching for as long as a job is alive."""
        with anyio.CancelScope(shield=True):
            async with self.held():
                has_jobs = self.has_jobs()
                scan = self.recorder.scan
                await asyncio.to_thread(scan, run.masker, closing=closing, has_jobs=has_jobs)
        if has_jobs and not self.after_jobs:
            self.after_jobs = asyncio.create_task(self._scan_after_jobs(run))

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Keep this run and others from scanning or logging.

        It waits on the event loop. Waiters in threads could leave the holder with none.
        """
        path, deadline = self.recorder.folder, time.monotonic() + limits.LOCK_WAIT_SECONDS
        async with self.lock:
            while True:
                with disk.folder_lock(path, 0) as is_free:
                    if is_free or time.monotonic() > deadline:
                        with bound(disk.locked_folder, path):
                            yield
                        return
                await asyncio.sleep(disk.LOCK_POLL_SECONDS)

    async def warn_of_others(self, run: Run) -> None:
        """Warn of other live runs in the folder, at the start and again at the first change.

        A run from Python is known to be there only once it has changed something.
        """
        if not self.checks_left:
            return
        self.checks_left -= 1
        live = await run.store.read(folder_log.live_runs_in, self.recorder.folder)
        if others := set(live) - {run.stored_journal.root_id}:
            self.checks_left = 0
            logger.warning(
                "Another run is live in %s: %s. They can get in each other's way, and a command's "
                "changes may be logged as the other's. `backstay run --worktree` keeps runs apart.",
                *(self.recorder.folder, folder_log.listed(others)),
            )

    async def _scan_after_jobs(self, run: Run) -> None:
        while self.has_jobs():
            await asyncio.sleep(_JOB_POLL_SECONDS)
        self.after_jobs = None
        with suppress(BackstayError):  # the watch then stays open, for the next scan
            await self.scan(run)

    async def close(self, run: Run) -> None:
        """Make the last scan of a run whose jobs have been ended."""
        self.has_jobs, waiting, self.after_jobs = bool, self.after_jobs, None
        if waiting:
            waiting.cancel()
        async with self.lock:
            pass  # a scan that is under way must land while the run has its lease
        if waiting:
            with suppress(BackstayError):
                await self.scan(run)


class _FolderLogs(dict[object, _FolderLog]):
    """A top-level run's logs, by root id, path and key."""


@asynccontextmanager
async def logging_command(
    ctx: RunContext[Any], seconds: float, has_jobs: Callable[[], bool]
) -> AsyncIterator[None]:
    """Log what a command changes in the folder, even if it fails or is cancelled.

    Args:
        seconds: The command's time limit.
        has_jobs: Whether a background job of the run is alive, and so may write between commands.
    """
    run = Run.of(ctx)
    if not (folder := await _log_of(ctx)):
        yield
        return
    watch = folder.recorder.new_watch("command", run.masker, seconds)
    try:
        async with folder.held():
            await asyncio.to_thread(folder.recorder.scan, run.masker, opening=watch)
        await folder.warn_of_others(run)
        yield
    finally:
        folder.has_jobs = has_jobs
        await folder.scan(run, closing=watch)


@asynccontextmanager
async def logging_changes(ctx: RunContext[Any], plan: Plan) -> AsyncIterator[bool]:
    """Log a file tool's changes before it makes them, so that no kill can lose what was there.

    Yields whether this run has a log.
    """
    if not (plan and (folder := await _log_of(ctx))):
        yield False
        return
    masker = Run.of(ctx).masker
    async with folder.held():
        parents = (Path(path) for path, (_, new) in plan.items() if new)
        missing = {str(it) for path in parents for it in takewhile(_is_missing, path.parents)}
        plan = {**dict.fromkeys(sorted(missing), (None, disk.FOLDER)), **plan}
        await asyncio.to_thread(folder.recorder.log, plan, masker)
        await folder.warn_of_others(Run.of(ctx))
        try:
            yield True
        except (OSError, WorkspaceError):
            # A removal that failed halfway has still removed some.
            back = {
                path: (new, old)
                for path, (old, new) in plan.items()
                if new or not _is_missing(Path(path))
            }
            await asyncio.to_thread(folder.recorder.log, back, masker)
            raise


@asynccontextmanager
async def logging_run(ctx: RunContext[Any]) -> AsyncIterator[None]:
    """Log what an earlier attempt's cut-off command did, and at the end what jobs did."""
    run = Run.of(ctx)
    if not (folder := await _log_of(ctx)):
        yield
        return
    journal = run.stored_journal
    if journal.run_id == journal.root_id and not journal.is_finished:
        if journal.answered_steps:
            await asyncio.to_thread(catch_up, journal.store, run.id, run.masker)
        await folder.warn_of_others(run)
    try:
        yield
    finally:
        if run.parent is None:
            await folder.close(run)


async def _log_of(ctx: RunContext[Any]) -> _FolderLog | None:
    """The log of the run's folder, if it is on this machine and the run is durable."""
    run, backend = Run.of(ctx), backend_of(ctx.workspace)
    is_local = isinstance(backend, OnThisMachine)
    if not (is_local and run.is_durable and run.store.keeps_copies) or ctx.workspace.read_only:
        return None
    try:
        path = os.path.realpath(await backend.working_dir())
    except (OSError, WorkspaceError):
        return None  # the folder is gone, as the tool will say
    root_id, key = run.stored_journal.root_id, run.masker.private_key()
    known, name = run.root.state(_FolderLogs), (root_id, path, key)
    if name not in known:
        known[name] = _FolderLog(Recorder(run.store, root_id, path, key))
    return known[name]


def _is_missing(path: Path) -> bool:
    return not os.path.lexists(path)
