"""Providers' batch APIs, through pydantic-ai's `BatchModelRequests`.

Its model wrapper sends nothing through the wrappers beneath it, so it is moved below ours. In a
durable run each submission is noted before it is made, so that a restart does not make it again.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from secrets import token_hex
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from pydantic_ai.capabilities import TRANSIENT_MODEL_ERRORS
from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelConnectionError,
    ModelHTTPError,
    SuspendedResponseExpired,
    UserError,
)
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model
from pydantic_ai.models.batch import Batch, EncodedBatchRequest
from pydantic_ai.models.wrapper import WrapperModel

from backstay.core import limits
from backstay.runtime.journal import running_step
from backstay.runtime.models import unwrapped, wrappers_of
from backstay.runtime.run import active_run
from backstay.runtime.upstream import BatchedModel, BatchJobError, awaits_batch
from backstay.store import SqlStore, fences, submissions
from backstay.store.submissions import Submission

_POLL_FAILED = "_backstay_poll_failed"
_JOBS_IN_A_PAGE = 100
_searches: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

CountLost = Callable[[str], Awaitable[None]]
count_lost: ContextVar[CountLost] = ContextVar("backstay_count_lost")
"""Set by the meter. It counts a request that a lost job may bill, given that job's name."""


class RequestPlace(NamedTuple):
    """Where a request is in a durable run. It is the same on each attempt."""

    store: SqlStore
    run: str
    step: str

    @classmethod
    def current(cls) -> "RequestPlace | None":
        run, step = active_run(), running_step.get()
        if not (run and step and step.journal is run.journal and step.kind == "model"):
            return None
        return cls(run.stored_journal.store, run.id, f"{step.step}/{step.key}")

    async def submission(self) -> Submission | None:
        return await self.store.read_inline(submissions.get, self.run, self.step)


def lowered(model: Model) -> Model:
    """Move the model's batching, if it has any, beneath the request's other wrappers."""
    batched = _batching_of(model)
    if batched is None or isinstance(batched.pool, _RecordedPool):
        return model
    lowest = [it for it in wrappers_of(batched) if getattr(it, "is_per_request", False)]
    pool: Any = _RecordedPool(batched.pool)
    if not lowest:
        batched.pool = pool
        return model
    lowest[-1].wrapped = BatchedModel(lowest[-1].wrapped, pool=pool)
    return _without(model, batched)


def unbatched(model: Model) -> Model:
    """The model without batching, for a request that cannot wait."""
    batched = _batching_of(model)
    return _without(model, batched) if batched else model


def is_batched(model: Model) -> bool:
    return _batching_of(model) is not None


def pending_in(messages: Sequence[ModelMessage]) -> ModelResponse | None:
    """The response that these messages end in, if it waits for a provider's batch."""
    last = messages[-1] if messages else None
    return last if isinstance(last, ModelResponse) and awaits_batch(last) else None


def has_failed(error: BaseException) -> bool:
    """Whether a poll's error is the request's own outcome, rather than a failure to learn that."""
    is_outcome = isinstance(error, ModelAPIError) and not hasattr(error, _POLL_FAILED)
    return is_outcome or isinstance(error, SuspendedResponseExpired)


def _batching_of(model: Model) -> BatchedModel | None:
    return next((it for it in wrappers_of(model) if isinstance(it, BatchedModel)), None)


def _without(model: Model, batched: BatchedModel) -> Model:
    for wrapper in wrappers_of(model):
        if wrapper.wrapped is batched:
            wrapper.wrapped = batched.wrapped
    return batched.wrapped if model is batched else model


@dataclass(frozen=True, kw_only=True)
class _PlacedRequest(EncodedBatchRequest):
    """A request that knows its run, since a job is submitted by just one of its requests."""

    place: RequestPlace


class _RecordedPool:
    """Wraps pydantic-ai's private pool of batches, to reuse a job of an earlier attempt."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    async def enqueue(self, model: Model, request: EncodedBatchRequest, requester: object) -> Any:
        if place := RequestPlace.current():
            if (made := await _earlier(model, place)) and made.job:
                job = Batch(
                    id=made.job,
                    model_name=model.model_name,
                    provider_name=model.system,
                    group=request.group,
                    status="in_progress",
                    created_at=datetime.fromtimestamp(made.at, UTC),
                    request_count=made.size,
                )
                return made.custom_id, job, None
            if made:
                await _count_lost(made.id)
            request = _PlacedRequest(**vars(request), place=place)
        return await self._pool.enqueue(_Submitter(model, place is not None), request, requester)

    async def poll(self, model: Model, ticket: Any, requester: object) -> Any:
        try:
            job, results = await self._pool.poll(model, ticket, requester)
        except BatchJobError:
            await _count_if_guessed(ticket["batch"])
            raise
        except ModelAPIError as error:
            # After a few of these pydantic-ai gives up, and a retry would submit the request anew.
            if isinstance(error, TRANSIENT_MODEL_ERRORS) and RequestPlace.current():
                return ticket["batch"], None
            setattr(error, _POLL_FAILED, True)
            raise
        if results is not None and ticket["custom_id"] not in results:
            await _count_if_guessed(job)
        return job, results


class _Submitter(WrapperModel):
    """Notes a job's requests before it is created, and its id afterwards."""

    def __init__(self, wrapped: Model, is_durable: bool) -> None:
        super().__init__(wrapped)
        self._is_durable = is_durable

    async def batch_create(self, requests: Sequence[EncodedBatchRequest]) -> Batch:
        id_, noted = token_hex(8), defaultdict(list)
        for request in requests:
            if isinstance(request, _PlacedRequest):
                store, run, step = request.place
                noted[store].append((run, step, request.custom_id))
        with fences.fenced(None):  # it is made for all of these runs, not for the one it is in
            for store, places in noted.items():
                await store.write(submissions.begin, id_, places, len(requests))
                await store.flush()
            try:
                job = await self.wrapped.batch_create(requests)
            except Exception as error:
                for store in noted if _made_no_job(error) else ():
                    await store.write(submissions.drop, id_)
                raise
            for store in noted:
                await store.write(submissions.confirm, id_, job.id)
        return job

    async def batch_cancel(self, batch: Batch) -> Batch:
        return batch if self._is_durable else await self.wrapped.batch_cancel(batch)


def _made_no_job(error: Exception) -> bool:
    if isinstance(error, ModelConnectionError):
        return error.phase in ("pool", "connect")
    if isinstance(error, ModelHTTPError):
        return error.status_code < 500
    return isinstance(error, UserError)


async def _count_lost(name: str) -> None:
    if count := count_lost.get(None):
        await count(name)


async def _count_if_guessed(job: Batch) -> None:
    """Count a request as lost if its job lacks it and was only a guess: another may have it."""
    if (place := RequestPlace.current()) is None:
        return
    if await place.store.read(submissions.is_guess, place.run, job.id):
        await _count_lost(job.id)


async def _earlier(model: Model, place: RequestPlace) -> Submission | None:
    """An earlier submission of this request. If its answer was lost, its job is looked for."""
    made = await place.submission()
    if made is None or made.job:
        return made
    async with _searches.setdefault(made.id, asyncio.Lock()):
        pause = 0.0
        while (made := await place.submission()) and not (made.job or made.is_unsure):
            await asyncio.sleep(pause)
            is_last = time.time() > made.at + limits.SUBMIT_SECONDS
            jobs = await _jobs_since(model, made.at - limits.JOB_SEARCH_SECONDS)
            await place.store.write(submissions.resolve, made, jobs, is_last)
            pause = limits.SUBMIT_SECONDS / 5  # the provider may still be creating it
    return made


async def _jobs_since(model: Model, since: float) -> list[submissions.Job] | None:
    """The provider's jobs, newest first. pydantic-ai cannot list them, so this asks its client."""
    if model.system not in ("anthropic", "openai"):
        return None
    provider: Any = unwrapped(model)
    is_openai, found = model.system == "openai", []
    api = provider.client.batches if is_openai else provider.client.beta.messages.batches
    try:
        async for job in api.list(limit=_JOBS_IN_A_PAGE):
            if is_openai:
                at, size = job.created_at, job.request_counts.total if job.request_counts else 0
            else:
                at, size = job.created_at.timestamp(), sum(job.request_counts.to_dict().values())
            if at < since:
                break
            found.append((job.id, at, size))
    except Exception as error:  # each client has errors of its own
        said = f"The provider's batches could not be listed ({type(error).__name__})."
        raise ModelConnectionError(model.model_name, said, phase="connect") from error
    return found
