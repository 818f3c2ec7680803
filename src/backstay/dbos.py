"""`QueueWorker`: a `Worker` that drives a run only while it holds a job of a DBOS queue.

Each time that a run is due it gets one job, which lasts for one attempt. DBOS decides where and
when a job starts. The store decides all else, so a job holds nothing but the run's name, and one
that is lost or repeated does no harm: the run is still due, or it is not.
"""

import asyncio
import json
import time
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from contextvars import Context
from typing import Any, Self

from dbos import DBOS, WorkflowStatus
from dbos import error as dbos_errors
from pydantic_ai import Agent

from backstay.core import limits
from backstay.core.errors import InvalidConfig
from backstay.core.names import check_name
from backstay.runner.worker import Worker
from backstay.store import SqlStore, leases, schedule
from backstay.store.database import Transaction

_JOB = "backstay.run"
_workers: dict[str, "QueueWorker"] = {}
"""The workers of this process that take jobs, by their queue."""


class QueueWorker(Worker):
    """A `Worker` whose runs go through a DBOS queue, which limits them across all machines.

    Start it after `DBOS.launch()`. All workers of a queue need the same store, agents and limits.

    Args:
        queue: The name under which it registers its queue.
        global_concurrency: How many runs all workers together drive at once.
        limiter: How many attempts may start in so many seconds: `{"limit": 5, "period": 1}`.
        **options: Those of `Worker`.
    """

    def __init__(
        self,
        store: SqlStore,
        agents: Iterable[Agent[Any, Any]] = (),
        *,
        queue: str = "backstay",
        global_concurrency: int | None = None,
        limiter: Mapping[str, float] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(store, agents, **options)
        self.queue = check_name(queue, "queue's name")
        if global_concurrency is not None and global_concurrency < 1:
            raise ValueError(f"`global_concurrency` must be at least 1, not {global_concurrency}.")
        if not self.agents:
            raise InvalidConfig("A QueueWorker needs the agents whose jobs it takes.")
        if limiter is not None and not (
            set(limiter) == {"limit", "period"} and all(value > 0 for value in limiter.values())
        ):
            raise ValueError('`limiter` is like {"limit": 5, "period": 1}, with both above 0.')
        self._global_concurrency = global_concurrency
        self._limiter: Any = limiter
        self._jobs: dict[Future[None], tuple[str, str]] = {}
        """The run and wake-up of each job that has started here, by the future that ends it."""
        self._enqueued: set[str | None] = set()
        self._next_sweep = 0.0

    async def __aenter__(self) -> Self:
        if self.queue in _workers:
            raise RuntimeError(f"A worker of the queue {self.queue!r} is running here already.")
        if DBOS.executor_id == "local":
            raise InvalidConfig(
                "DBOS cannot tell this process from the others, so a dead one would keep its jobs. "
                'Add "executor_id": uuid4().hex to its config.'
            )
        here = min(filter(None, [self._concurrency, self._global_concurrency]))
        try:
            await DBOS.register_queue_async(
                self.queue,
                global_concurrency=self._global_concurrency,
                worker_concurrency=here,
                limiter=self._limiter,
                polling_interval_sec=limits.WORKER_POLL_SECONDS,
                on_conflict="always_update",
            )
        except dbos_errors.DBOSException as error:
            raise InvalidConfig(f"{error}. A QueueWorker starts after DBOS.launch().") from error
        await self._sweep()  # first, for jobs that this process was handed and could not start
        with ExitStack() as stack:
            # In a context of its own, or the caller's use of the store would wait out outages.
            holding, context = self.store.heartbeat.lease(), Context()
            lease = context.run(holding.__enter__)
            stack.callback(context.run, holding.__exit__, None, None, None)
            await self.store.write(leases.grant, lease, self._subject())
            await super().__aenter__()
            self._presence = stack.pop_all()
        _workers[self.queue] = self
        return self

    async def __aexit__(self, *_: object) -> None:
        del _workers[self.queue]
        with self._presence:
            try:
                await super().__aexit__()
            finally:
                for job in list(self._jobs):
                    self._end(job)

    async def _due(self, drivers: Collection[str]) -> list[schedule.Due]:
        """Enqueue the agents' due runs, and return those whose job is here."""
        queued = {driver.name for driver in self.agents.values()}
        if time.monotonic() > self._next_sweep:
            await self._sweep()
        for run in await super()._due(queued):
            if _wake_up(run) not in self._enqueued:
                await self._enqueue(run)
        due = await super()._due(set(drivers) - queued)  # such as a console's chat turns
        for job, (run_id, wake_up) in self._jobs.copy().items():
            if run_id not in self._attempts:
                found = await self.store.read_inline(schedule.due, queued, 1, run_id)
                if found and _wake_up(found[0]) == wake_up:
                    due += found
                else:
                    self._end(job)
        return due

    async def _enqueue(self, run: schedule.Due) -> None:
        with suppress(dbos_errors.DBOSQueueDeduplicatedError):  # another worker was first
            await DBOS.enqueue_workflow_with_options_async(
                {
                    "workflow_name": _JOB,
                    "queue_name": self.queue,
                    "deduplication_id": _wake_up(run),
                    "app_version": DBOS.application_version,
                },
                *(self.queue, run.run, _wake_up(run)),
            )
        self._enqueued.add(_wake_up(run))

    def _end(self, job: Future[None]) -> None:
        del self._jobs[job]
        if job.set_running_or_notify_cancel():  # unless DBOS has shut down
            job.set_result(None)

    async def _sweep(self) -> None:
        """Cancel the jobs that no live worker will finish. Their runs then get new ones."""
        jobs = await DBOS.list_queued_workflows_async(
            name=_JOB, queue_name=self.queue, load_input=False, load_output=False
        )
        alive = await self.store.read(self._alive)  # only now, as a worker may just have started
        if lost := {job.workflow_id for job in jobs if _is_lost(job, alive)}:
            await DBOS.cancel_workflows_async(list(lost))
        self._enqueued = {job.deduplication_id for job in jobs if job.workflow_id not in lost}
        self._next_sweep = time.monotonic() + limits.QUEUE_SWEEP_SECONDS

    def _subject(self) -> str:
        return "dbos:" + json.dumps([self.queue, DBOS.application_version, DBOS.executor_id])

    def _alive(self, tx: Transaction) -> set[tuple[str, str]]:
        """The application version and the executor id of each live worker of this queue."""
        workers = map(json.loads, leases.subjects(tx, "dbos:"))
        return {(version, executor) for queue, version, executor in workers if queue == self.queue}


@DBOS.workflow(name=_JOB)
async def _job(queue: str, run_id: str, wake_up: str) -> None:
    """Hold a slot of the queue until this process's worker has made its attempt."""
    if worker := _workers.get(queue):
        ended: Future[None] = Future()  # DBOS may run this in another thread than the worker
        worker._jobs[ended] = run_id, wake_up
        await asyncio.wrap_future(ended)


def _wake_up(run: schedule.Due) -> str:
    """A key for this one time that the run is due. Each application version needs its own job."""
    return f"{run.run}#{run.taken_at:.6f}#{DBOS.application_version}"


def _is_lost(job: WorkflowStatus, alive: set[tuple[str, str]]) -> bool:
    if job.status == "PENDING":
        return (job.app_version, job.executor_id) not in alive
    return all(job.app_version != version for version, _ in alive)
