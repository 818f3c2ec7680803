"""Holding a thread for one run."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from backstay.core import limits
from backstay.core.errors import StoreError
from backstay.core.names import check_name, check_number
from backstay.core.rejections import InvalidInput, ThreadBusy
from backstay.store import fences, threads, workspaces
from backstay.store.database import Transaction
from backstay.store.threads import ThreadState
from backstay.workspace.scope import Scope


@dataclass(frozen=True)
class Turn:
    """A run's hold on a thread, through which it saves the history."""

    thread: str
    run: str
    start: ThreadState
    """The thread as this run first found it, however often the run is started again."""
    _scope: Scope = field(repr=False)
    _lease: str = field(repr=False)

    async def save(
        self, history: bytes, *, seen: int, finished: bool = True, reopen: bool = False
    ) -> None:
        """Save the whole history and the last `seq` seen. A finished turn is saved only once,
        unless it is reopened before another has added to the thread."""
        if not isinstance(history, bytes):
            raise InvalidInput(f"A history is bytes, not {type(history).__name__}.")
        await self._scope.store.write(
            threads.save,
            self._scope.space,
            self.thread,
            self.run,
            self._lease,
            history=history,
            seen=check_number(seen, "seq"),
            finished=finished,
            reopen=reopen,
        )


@asynccontextmanager
async def hold(scope: Scope, thread: str, run: str) -> AsyncIterator[Turn]:
    check_name(thread, "thread")
    check_name(run, "run id")
    with scope.store.heartbeat.lease() as lease:
        try:
            yield Turn(thread, run, await _claim(scope, thread, run, lease), scope, lease)
        finally:
            with fences.fenced(None), suppress(StoreError):  # the lease then lapses by itself
                await scope.store.write(threads.release, scope.space, thread, lease)


async def _claim(scope: Scope, thread: str, run: str, lease: str) -> ThreadState:
    def attempt(tx: Transaction) -> ThreadState | float | None:
        workspaces.lock(tx, scope.tenant, scope.name)
        until = threads.claim(tx, scope.space, thread, run, lease)
        return until or threads.start_of(tx, scope.space, thread, run)

    # Wait for a dead holder's lease to lapse. A renewal shows that the holder is alive.
    first = outcome = await scope.store.write(attempt)
    while not isinstance(outcome, ThreadState):
        if outcome != first:
            raise ThreadBusy(f"Thread {thread!r} has an active run. Post a message to steer it.")
        await asyncio.sleep(limits.LEASE_SECONDS / 30)
        outcome = await scope.store.write(attempt)
    return outcome
