"""Providers' batch APIs: counted exactly, under the cap, and never cancelled or submitted twice."""

import asyncio
import signal
from datetime import timedelta

import pytest
from pydantic_ai import Agent
from pydantic_ai.capabilities import BatchModelRequests
from pydantic_ai.exceptions import ModelConnectionError
from pydantic_ai.messages import ModelResponse

from backstay import ContextManagerCapability, CostTracking, InvalidConfig, Price, create_deep_agent
from backstay.core import limits
from backstay.guards import Redact
from backstay.store import journal, ledger
from backstay.testing import Call, ScriptedModel
from tests.batch.support import SONNET, batch, echo, numbered, output, write_rows
from tests.batch.test_batches import started
from tests.support.batch_provider import Job
from tests.support.helpers import drain
from tests.support.provider import Fault
from tests.worker.support import eventually

ROWS = ["ROW1", "ROW2", "ROW3"]


def run(provider, count=3, protocol="anthropic", **options):
    agent = Agent(provider.model(protocol))
    options = {"budget_usd": 1, "batch_api": True, **options}
    return batch(agent, numbered(count), **options).run()


def batching():
    soon = timedelta(seconds=0.01)
    return BatchModelRequests(max_wait=soon, poll_interval=soon)


def another_job(provider, beside, size):
    """Someone else's, under the same key."""
    provider.jobs["other"] = Job("other", beside.protocol, dict.fromkeys(range(size)), results=[])


def is_exact(info, provider):
    return (info.usd, info.unconfirmed_usd) == (provider.batch_bill, 0)


async def test_rows_are_parked_and_polls_leave_nothing_behind(provider, store, monkeypatch):
    for name in ("FIRST_POLL_SECONDS", "LONGEST_POLL_SECONDS"):
        monkeypatch.setattr(limits, name, 0.1)
    provider.polls_needed, provider.poll_faults = 1, [500] * 4
    info = await run(provider, 1, store=store, capabilities=[Redact()])
    assert (output(), len(provider.submitted), is_exact(info, provider)) == (["ROW1"], 1, True)
    assert not any(job.is_cancelled for job in provider.jobs.values())
    row = await store.run("b:1")
    entries = await store.read(journal.load, "b:1")
    assert row.attempts > 1
    assert [it.key for it in entries if it.kind in ("model", "sleep")] == ["model:0", "model:1"]
    assert len(await store.read(ledger.of_run, "b:1", "b:1", "id")) == 1
    assert await store.read(lambda tx: tx.rows("SELECT id FROM backstay_requests")) == []


@pytest.mark.parametrize("protocol", ["anthropic", "responses"])
async def test_a_job_whose_creation_went_unanswered_is_found(provider, protocol):
    provider.create_faults = [429, "drop"]
    provider.on_create = lambda job: another_job(provider, job, size=7)  # ours is on page two
    name = provider.model(protocol).model_name
    prices = {name: Price(input=3, output=15, cache_read="0.3", cache_write="3.75")}
    info = await run(provider, protocol=protocol, prices=prices)
    assert (output(), len(provider.exchanges), is_exact(info, provider)) == (ROWS, 3, True)


def lose_job(provider, *, has_twin):
    """The first job's answer is lost, and the provider dates it ten minutes back."""

    def misdate(job):
        job.created_at -= 600
        provider.on_create = lambda job: None
        if has_twin:
            another_job(provider, job, size=1)

    provider.create_faults, provider.on_create = ["drop"], misdate


@pytest.mark.parametrize("has_twin", [pytest.param(False, marks=pytest.mark.exhaustive), True])
async def test_a_job_that_is_not_found_stays_in_the_ledger(provider, local, has_twin):
    lose_job(provider, has_twin=has_twin)
    info = await run(provider, 1, budget_usd="0.01")
    assert (len(provider.exchanges), "job was lost" in info.halted_by) == (1, True)
    assert info.usd >= provider.batch_bill
    info = await run(provider, 1)
    assert (output(), len(provider.exchanges)) == (["ROW1"], 2)
    assert info.usd >= provider.batch_bill
    assert await local.release() == info.unconfirmed_usd


async def test_a_job_that_the_provider_no_longer_has_stays_in_the_ledger(provider):
    provider.poll_faults = [404]
    info = await run(provider, 1)
    assert (output("status"), info.usd >= provider.batch_bill > 0) == (["failed"], True)


@pytest.mark.exhaustive
async def test_a_reservation_is_kept_while_jobs_cannot_be_listed(provider, monkeypatch):
    monkeypatch.setattr(limits, "OUTAGE_TRIES", 0)
    monkeypatch.setattr(limits, "MODEL_ATTEMPTS", 2)
    provider.create_faults, provider.list_faults = ["drop"], [403]
    info = await run(provider, 1)
    assert (output("status"), info.usd >= provider.batch_bill > 0) == (["failed"], True)
    assert is_exact(await run(provider, 1, retry_failed=True), provider)


@pytest.mark.exhaustive
async def test_a_servers_error_that_made_no_job_is_counted_once(provider, store):
    provider.create_faults = [500]
    assert is_exact(await run(provider, 1, store=store), provider)


async def test_a_small_budget_sends_the_rows_in_turns(provider):
    info = await run(provider, budget_usd="0.009")
    assert (output(), len(provider.jobs) > 1, is_exact(info, provider)) == (ROWS, True, True)
    assert all(body["max_tokens"] * 7.5e-6 < 0.009 for body in provider.submitted)


async def test_an_answer_that_the_budget_cut_short_is_asked_for_again(provider):
    provider.script = ["word " * 1_200]
    assert "a whole answer" in (await run(provider, 1, budget_usd="0.009")).halted_by
    info = await run(provider, 1, budget_usd=1)
    assert (output(), len(provider.submitted)) == (provider.script, 2)
    assert is_exact(info, provider)


async def test_a_failed_poll_keeps_the_job_and_a_failed_request_gets_a_new_one(provider):
    provider.poll_faults = [401]
    provider.faults.append(Fault(400))
    info = await run(provider, 1)
    assert (bool(info.halted_by), info.unconfirmed_usd > 0) == (True, True)
    info = await run(provider, 1)
    assert (output("status"), len(provider.submitted), info.usd) == (["failed"], 1, 0)
    info = await run(provider, 1, retry_failed=True)
    assert (output(), len(provider.submitted), is_exact(info, provider)) == (["ROW1"], 2, True)


async def test_a_row_that_is_refused_again_and_again_fails(provider):
    provider.fault_for = lambda body: Fault("said", text=" ")
    await run(provider, 1)
    assert (output("status"), len(provider.submitted)) == (["failed"], 2)


async def test_a_shutdown_leaves_the_job_running_and_its_money_held(provider, local):
    provider.polls_needed = 10**6
    running = asyncio.ensure_future(run(provider))
    await eventually(lambda: any(job.polls for job in provider.jobs.values()))
    running.cancel()
    await asyncio.wait([running])
    assert await local.release() == 0
    provider.polls_needed = 0
    info = await run(provider)
    assert (output(), len(provider.submitted), is_exact(info, provider)) == (ROWS, 3, True)
    assert not any(job.is_cancelled for job in provider.jobs.values())


@pytest.mark.exhaustive
def test_a_kill_between_submitting_and_recording_submits_nothing_twice(provider):
    arguments = [*write_rows(3), "-m", SONNET, "--batch-api", "--budget", "1"]
    with started(provider, *arguments) as process:
        provider.on_create = lambda job: process.kill()
        assert process.wait() == -signal.SIGKILL
    provider.on_create = lambda job: None
    with started(provider, *arguments) as process:
        assert (process.communicate()[1], process.returncode) == ("", 0)
    assert (output(), len(provider.submitted)) == (ROWS, 3)
    assert sum(output("usd")) == pytest.approx(float(provider.batch_bill))


@pytest.mark.parametrize("kind", ["first", "last", "deep", "streamed"])
async def test_any_agents_batched_requests_are_masked_and_counted(provider, kind):
    def look() -> str:
        return "hunter2-is-secret"

    provider.script = [Call("look"), echo]
    given = [batching(), cost := CostTracking(1), Redact(["hunter2-is-secret"])]
    options = {"tools": [look], "capabilities": given[:: -1 if kind == "last" else 1]}
    if kind in ("first", "last"):
        agent = Agent(provider.model(), **options)
    else:
        agent = create_deep_agent(provider.model(), durable=kind == "streamed", **options)
    result = await agent.run("row1", event_stream_handler=drain if kind == "streamed" else None)
    assert (result.output, len(provider.submitted)) == ("ROW1", 2)
    assert (cost.total_usd, cost.spend().unconfirmed_usd) == (provider.batch_bill, 0)
    assert "hunter2" not in str(provider.submitted)


async def test_a_model_without_a_batch_api_is_refused(provider):
    with pytest.raises(InvalidConfig, match="no batch API"):
        await run(provider, protocol="openai")


class Background(ScriptedModel):
    """Answers as OpenAI does in the background: on the fourth poll, after one that fails."""

    calls = ()

    def continuation_delay(self, response):
        return 0.05 if response.state == "suspended" else None

    async def cancel_suspended_response(self, response):
        self.calls += ("cancel",)

    async def request(self, messages, *rest):
        self.calls += ("poll" if isinstance(messages[-1], ModelResponse) else "submit",)
        if len(self.calls) == 2:
            raise ModelConnectionError("m", "lost", phase="connect")
        if len(self.calls) < 5:
            return ModelResponse([], state="suspended", provider_response_id="job")
        return await super().request(messages[:1], *rest)


async def test_a_response_in_the_background_outlives_parking_and_a_failed_poll(local):
    model = Background(["done"], model=SONNET)
    await batch(Agent(model), numbered(1)).run()
    assert (output(), model.calls) == (["done"], ("submit", *["poll"] * 4))
    assert len(await local.read(ledger.of_run, "b:1", "b:1", "id")) == 2


@pytest.mark.exhaustive
async def test_a_summary_is_not_batched(provider):
    def noise(n: int) -> str:
        return f"{n} words here " * 60

    provider.summary = "The gist."
    provider.script = [*(["I will look. " * 20, Call("noise", n=n)] for n in range(25)), "done"]
    options = {"capabilities": [batching()], "context_manager": ContextManagerCapability(4_000)}
    result = await create_deep_agent(provider.model(), tools=[noise], **options).run("go")
    assert ("The gist." in repr(result.all_messages()), len(provider.submitted)) == (True, 26)
