"""Keeping work on large content out of write transactions, which make other writers wait.

A transaction names its jobs, each under a key that says what the job starts from. If they are
large, the transaction is rolled back, the jobs are done, and it runs again and finds their results.
If another writer came between, the keys differ, and the jobs are done again.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any, TypeVar, cast

from backstay.core import limits
from backstay.core.rejections import Rejected
from backstay.store import SqlStore
from backstay.store.database import Transaction

T = TypeVar("T")
Job = Callable[[Transaction], T]
"""Read-only work, whose key decides its result."""

_ROUNDS = 3  # then the work is done under the lock, so that a busy file cannot starve a writer


class SlowWork:
    """The jobs of one call. Outside `write`, each is done in the transaction that needs it."""

    def __init__(self) -> None:
        self._rounds_left = 0
        self._results: dict[Hashable, object] = {}

    async def write(self, store: SqlStore, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat `attempt`, which is one write transaction, until it has all that it needs."""
        self._rounds_left = _ROUNDS
        while True:
            try:
                return await attempt()
            except _Postponed as postponed:
                jobs = postponed.jobs
            self._rounds_left -= 1
            await asyncio.to_thread(self._do, _PerQueryTransaction(store), jobs)

    def require(self, jobs: Mapping[Hashable, Job[Any]], size: int) -> None:
        """End the transaction if these jobs, on `size` bytes in all, should be done outside it."""
        if size > limits.LOCKED_WORK_BYTES and self._rounds_left:
            if missing := {key: job for key, job in jobs.items() if key not in self._results}:
                raise _Postponed(missing)

    def result(self, tx: Transaction, key: Hashable, job: Job[T], size: int = 0) -> T:
        self.require({key: job}, size)
        if key not in self._results:
            return job(tx)
        if isinstance(result := self._results[key], Rejected):
            raise result
        return cast(T, result)

    def _do(self, reads: Transaction, jobs: Mapping[Hashable, Job[Any]]) -> None:
        for key, job in jobs.items():
            try:
                self._results[key] = job(reads)
            except Rejected as rejection:  # it stands only if the key is still current
                self._results[key] = rejection


class _Postponed(Exception):
    """Rolls a transaction back, so that its jobs are done outside it."""

    def __init__(self, jobs: Mapping[Hashable, Job[Any]]) -> None:
        self.jobs = jobs


class _PerQueryTransaction(Transaction):
    """Runs each query in a transaction of its own. PostgreSQL would end one that sat idle."""

    def __init__(self, store: SqlStore) -> None:
        self._store = store

    def rows(self, sql: str, *parameters: object) -> list[tuple[Any, ...]]:
        return self._store.read_sync(lambda tx: tx.rows(sql, *parameters))
