"""Fencing: nothing that a run writes is accepted once another process has taken the run over."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from backstay.core.errors import RunDeposed
from backstay.store.database import T, Transaction

DRIVES = "EXISTS (SELECT 1 FROM backstay_runs WHERE id = ? AND lease = ?)"


@dataclass
class Fence:
    """A run's lease, which each write inside that run checks."""

    store: str
    run: str
    lease: str
    stands: bool = True
    """False once the run has ended, since a task that it started may outlive it."""
    pid: int = field(default_factory=os.getpid)
    """The process that is fenced. One that is forked in a run is no part of that run."""

    def check(self, tx: Transaction) -> None:
        """Fail if the run was taken over. Otherwise a takeover has to wait for this commit."""
        if self.stands and self.pid == os.getpid() and self.store == tx.database.name:
            tx.run = self.run
            # This lock keeps the lease from being revoked, but not from being renewed.
            tx.execute("SELECT 1 FROM backstay_leases WHERE id = ? {for_key_share}", self.lease)
            tx.require(
                deposed(self.run),
                f"EXISTS (SELECT 1 FROM backstay_leases WHERE id = ?) OR {DRIVES}",
                *(self.lease, self.run, self.lease),
            )


current: ContextVar[Fence | None] = ContextVar("backstay_fence", default=None)


@contextmanager
def fenced(fence: Fence | None) -> Iterator[None]:
    """Have `Store.write` check `fence`. Pass None for cleanup that a deposed run must do too."""
    token = current.set(fence)
    try:
        yield
    finally:
        current.reset(token)
        if fence:
            fence.stands = False


def around(work: Callable[[Transaction], T]) -> Callable[[Transaction], T]:
    """Wrap `work` to check the fence that is current now, whichever thread runs it."""
    fence = current.get()

    def checked(tx: Transaction) -> T:
        if fence:
            fence.check(tx)
        return work(tx)

    return checked


def deposed(run_id: str) -> RunDeposed:
    return RunDeposed(f"Another process has taken over run {run_id!r}, so this one stops.")
