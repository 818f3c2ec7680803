"""Parking a run for pydantic-ai's `durable_sleep` and for its external events."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import timedelta

import anyio
from pydantic import JsonValue
from pydantic_ai.durable_exec import ExternalEventError, ExternalEventWaiter

from backstay.capabilities.approvals import asking
from backstay.capabilities.durable.model_requests import ProviderJobs
from backstay.capabilities.recovery.retries import is_transient
from backstay.core import limits
from backstay.core.codec import digest
from backstay.core.requests import Decision, Kind, Request, refusal
from backstay.runtime.journal import Record, StepHandle
from backstay.runtime.masking import masked
from backstay.runtime.run import Run, active_run
from backstay.store import requests


async def sleep(seconds: float) -> None:
    """Wait between polls or retries. Under a worker, a long wait parks the run."""
    run = active_run()
    if run is None or not run.is_durable:
        return await anyio.sleep(seconds)
    journal, is_long = run.stored_journal, seconds >= limits.PARK_SECONDS
    at = journal.current_step
    if run.failed_request is None and run.state(ProviderJobs).records:
        return await _until_next_poll(run, seconds)
    if run.failed_request is not None:  # a failure is not replayed, and so neither is this wait
        if is_long and run.root.ticket and is_transient(run.failed_request):
            raise run.failed_request
        return await anyio.sleep(seconds)
    if journal.is_past(at) or (journal.responses() and journal.unclaimed(at, "model")):
        return None  # an earlier attempt has gone on from here
    if not is_long:
        return await anyio.sleep(seconds)

    async def deadline() -> Record:
        return {"until": time.time() + seconds}

    step = journal.step(at, f"sleep:{journal.responses()}")
    until = (await step.run(deadline) or {})["until"]
    if run.root.ticket:
        await _wait(run, step, "sleep", "sleep", until)
    else:
        await anyio.sleep(max(0, until - time.time()))
    return None


async def _until_next_poll(run: Run, seconds: float) -> None:
    """Wait for a provider's job. A step has one such wait, which is set anew for each poll."""
    journal, jobs = run.stored_journal, run.state(ProviderJobs)
    step = jobs.records[-1][0]
    if not jobs.is_replayed:
        if seconds < limits.PARK_SECONDS or not run.root.ticket:
            await anyio.sleep(seconds)
            return
        await _wait(run, step, "sleep", "sleep", time.time() + seconds)
    if not journal.unclaimed(step.step, "model"):
        await journal.write(lambda tx: requests.remove(tx, _id_of(run, step)), is_small=True)


class SignalWaiter(ExternalEventWaiter):
    """Makes each resume token the key of a signal, and pauses the run until that comes."""

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        run = active_run()
        assert run is not None
        step = run.journal.step(run.journal.current_step, f"event:{digest(name)}", "encrypt")

        async def asked() -> Record:
            until = None if timeout is None else time.time() + timeout.total_seconds()
            return {"answer": await ask(_id_of(run, step)), "until": until}

        record = await step.run(asked) or {}
        answer: JsonValue = record["answer"]
        if answer is not None:
            return answer
        request, decision = await _wait(run, step, "signal", name, record["until"])
        if decision.verdict != "answered":
            raise ExternalEventError(masked(refusal(request, decision), run.masker))
        payload: JsonValue = decision.payload
        return payload


async def _wait(
    run: Run, step: StepHandle, kind: Kind, name: str, until: float | None
) -> tuple[Request, Decision]:
    id_ = _id_of(run, step)
    new = Request(id_, run.id, run.id, step.step, kind, name, {}, time.time(), until)
    if kind == "signal":
        new = replace(new, key=id_, key_id=digest(id_))
    [request] = await asking.file_requests(run.stored_journal, [new])
    if request.decision is None:
        run.waiting.append(request)
        run.pause_if_waiting()
    assert request.decision is not None
    return request, request.decision


def _id_of(run: Run, step: StepHandle) -> str:
    return digest([run.id, step.step, step.key])
