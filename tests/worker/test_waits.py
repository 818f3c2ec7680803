"""Sleeps, signals and pydantic-ai's own waits."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic_ai import Agent, Tool
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks
from pydantic_ai.exceptions import CallDeferred, UserError
from pydantic_ai.external_events import ExternalEventError, wait_for_external_event
from pydantic_ai.tools import DeferredToolRequests

from backstay import Approvals, Durable, RunPaused, Sleep, WaitFor, Waits, Worker, create_deep_agent
from backstay.core import limits
from backstay.guards import Redact
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import results
from tests.worker.support import until


def said(messages):
    return repr(results(messages))


def waiter(store, *script, capabilities=(), tasks=None, **options):
    model = ScriptedModel([*script, said], tasks=tasks)
    added = [Waits(), *capabilities]
    return create_deep_agent(model, name="w", capabilities=added, durable=Durable(store), **options)


def wait(key, seconds=60):
    return Call("wait_for_signal", key=key, timeout_seconds=seconds)


async def paused(agent, run_id="r"):
    with pytest.raises(RunPaused) as pause:
        await agent.run("Go.", run_id=run_id)
    return pause.value


async def test_a_sleep_parks_the_run_until_its_time(store):
    agent, began = waiter(store, Call("sleep", seconds=0.4)), time.time()
    assert "The run sleeps until" in str(await paused(agent))
    parked = await store.run("r")
    assert (parked.status, parked.waits[0].kind, await store.pending()) == ("waiting", "sleep", [])
    assert parked.due_at == pytest.approx(parked.waits[0].expires_at)
    async with Worker(store, [agent]) as worker:
        run = await worker.wait("r")
    assert run.output.startswith("['It is now 20")
    assert (run.attempts, run.updated_at >= began + 0.4) == (2, True)


async def test_a_signal_wakes_each_run_that_waits_for_it_once(store):
    agent = waiter(store, wait("paid"), wait("paid"))
    async with Worker(store, [agent]) as worker:
        for run_id in "ab":
            await worker.wait(await worker.submit("w", "Go.", run_id=run_id))
        assert await store.signal("paid", {"n": 1}, tenant="other") == []
        assert await store.signal("paid", {"n": 1}, id="first") == ["a", "b"]
        waiting = [await worker.wait(run_id) for run_id in "ab"]
        assert await store.signal("paid", {"n": 1}, id="first") == []
        assert [run.waits[0].step for run in waiting] == [2, 2]
        await store.signal("paid")
        assert {(await worker.wait(id_)).output for id_ in "ab"} == {"[{'n': 1}, None]"}


@settings(max_examples=6, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(["signal", "attempt"]), max_size=7), st.uuids())
async def test_signals_arrive_in_order_whether_or_not_they_come_first(local, moves, unique):
    key = f"{unique}{time.time_ns()}"
    agent, sent = waiter(local, *[wait(key)] * 3), 0
    for move in [*moves, *["signal"] * 3]:
        if move == "signal":
            await local.signal(key, sent := sent + 1)
        elif sent < 3:
            await paused(agent, key)
    assert (await agent.run("Go.", run_id=key)).output == "[1, 2, 3]"


async def test_a_signal_that_races_with_the_wait_is_not_lost(store):
    async def race(n):
        await worker.submit("w", f"{n}", run_id=f"{n}")
        await asyncio.sleep(0.03 * n)
        await store.signal(f"k{n}", n)
        return (await until(store, f"{n}", "done")).output

    agent = waiter(store, tasks={f"{n}": [wait(f"k{n}"), said] for n in range(8)})
    async with Worker(store, [agent]) as worker:
        assert await asyncio.gather(*map(race, range(8))) == [f"[{n}]" for n in range(8)]


async def test_a_wait_ends_at_its_time_limit_or_when_a_person_ends_it(local):
    agent = waiter(local, wait("never", 0.1), Call("sleep", seconds=10**6))
    async with Worker(local, [agent]) as worker:
        await worker.submit("w", "Go.", run_id="r")
        while not ((run := await local.run("r")).waits and run.waits[0].kind == "sleep"):
            await asyncio.sleep(0.02)
        await local.deny(run.waits[0].id, "Wake up.", by="ann")
        run = await until(local, "r", "done")
    assert "No signal came in time." in run.output
    assert "ann ended the wait. Reason: Wake up." in run.output


async def test_a_models_mistakes_come_back_to_it(local):
    calls = [Call("sleep"), Call("sleep", seconds=-1), Call("sleep", seconds=1e12), wait("other")]
    model = ScriptedModel([calls, said])
    agent = create_deep_agent(model, capabilities=[Waits("mine-*")], durable=Durable(local))
    output = (await agent.run("Go.")).output
    assert "Give either" in output
    assert output.count("A wait lasts from 0 seconds") == 2
    assert "must be like mine-*" in output
    with pytest.raises(UserError, match="Add Durable"):
        await create_deep_agent(model, capabilities=[Waits()]).run("Go.")


async def test_a_plain_call_deferred_waits_unless_the_application_takes_it(local):
    made = []

    def job() -> str:
        made.append(1)
        raise CallDeferred

    agent = Agent(ScriptedModel([Call("job"), said]), tools=[job], capabilities=[Durable(local)])
    [request] = (await paused(agent)).requests
    assert request.key == "r/call_0_0"
    await local.signal(request.key, {"rows": 3})
    assert ((await agent.run("Go.", run_id="r")).output, made) == ("[{'rows': 3}]", [1])
    own = await agent.run("Go.", output_type=[str, DeferredToolRequests])
    assert own.output.calls[0].tool_name == "job"


async def test_a_step_waits_for_its_approval_its_signal_and_its_time(local):
    def ship() -> str:
        raise WaitFor("shipped", timedelta(days=3))

    def rest() -> str:
        raise Sleep(datetime.now(UTC) - timedelta(hours=1))

    calls = [Call("ship"), Call("rest"), Call("ls")]
    agent = waiter(local, calls, tools=[ship, rest], capabilities=[Approvals("ls")])
    await paused(agent)
    [request] = await local.pending()
    await local.approve(request.id, by="ann")
    assert (await local.run("r")).due_at > time.time() + 86_400
    await local.signal("shipped", "yes")
    async with Worker(local, [agent]) as worker:
        run = await worker.wait("r")
    assert (run.output[:18], run.attempts) == ("['yes', 'It is now", 2)


async def test_each_sub_agent_goes_on_when_its_own_signal_comes(store):
    tasks = {key: [wait(key), said] for key in "ab"}
    agent = waiter(store, [Call("task", prompt=key) for key in "ab"], tasks=tasks)
    async with Worker(store, [agent]) as worker:
        await worker.wait(await worker.submit("w", "Go.", run_id="r"))
        assert await store.signal("a", 1) == ["r"]
        run = await worker.wait("r")
        assert ([it.key for it in run.waits], run.attempts) == (["b"], 2)
        await store.signal("b", 2)
        assert (await worker.wait("r")).output == "['[1]', '[2]']"


@pytest.mark.parametrize("comes_first", [True, False])
async def test_a_secret_in_a_key_or_payload_is_masked(local, comes_first):
    secret, token = "hunter2-hunter2", "ghp_" + "a1B2c3" * 6

    def reply() -> str:
        raise WaitFor(f"reply-{secret}")

    agent = waiter(local, Call("reply"), tools=[reply], capabilities=[Redact([secret])])
    if not comes_first:
        await paused(agent)
    await local.signal(f"reply-{secret}", {"text": f"{token} {secret}"})
    rows = await local.read(lambda tx: tx.rows("SELECT * FROM backstay_signals"))
    output = (await agent.run("Go.", run_id="r")).output
    stored = repr([rows, output, await local.requests("r")])
    assert "text" in output
    assert secret not in stored
    assert token not in stored


@pytest.mark.parametrize("ending", ["signal", "denial", "timeout"])
async def test_a_hook_can_wait_for_an_external_event(local, ending):
    tokens, got = [], []

    async def before(ctx, request):
        timeout = timedelta(seconds=0.2) if ending == "timeout" else None
        try:
            got.append(await wait_for_external_event("go", ask=tokens.append, timeout=timeout))
        except ExternalEventError as error:
            got.append(str(error))
        return request

    agent = waiter(local, capabilities=[Hooks(before_model_request=before)])
    await paused(agent)
    if ending == "signal":
        await paused(agent)
        await local.signal(tokens[0], {"ok": True})
    elif ending == "denial":
        await local.deny(tokens[0], by="ann")
    async with Worker(local, [agent]):
        await until(local, "r", "done")
    expected = {"signal": {"ok": True}, "denial": "ann ended the wait."}
    assert (len(tokens), got) == (1, [expected.get(ending, "No signal came in time.")])


async def test_a_fork_gets_an_external_events_payload_unmasked(store):
    tokens, got, secret = [], [], "hunter2-of-the-night"

    async def before(ctx, request):
        got.append(await wait_for_external_event("go", ask=tokens.append))
        return request

    agent = waiter(store, capabilities=[Hooks(before_model_request=before), Redact([secret])])
    await paused(agent)
    await store.signal(tokens[0], {"password": secret})
    await agent.run("Go.", run_id="r")
    for source, fork in (("r", "fork"), ("fork", "again")):
        await store.fork(source, at=1, id=fork)
        await agent.run("Go.", run_id=fork)
    assert got == [{"password": secret}] * 3
    assert [request.key for request in await store.requests("again")] == tokens


async def test_a_handler_that_takes_a_token_is_answered_by_a_signal(local):
    tokens = []
    handler = HandleDeferredToolCalls(lambda ctx, requests, token: tokens.append(token))
    pay = Tool(lambda: "paid", name="pay", requires_approval=True)
    agent = waiter(local, Call("pay"), tools=[pay], capabilities=[handler])
    await paused(agent)
    await local.signal(tokens[0], {"approvals": {"call_0_0": True}})
    assert ((await agent.run("Go.", run_id="r")).output, len(tokens)) == ("['paid']", 1)


async def test_a_long_durable_sleep_parks_a_workers_run(local, monkeypatch):
    monkeypatch.setattr(limits, "PARK_SECONDS", 0.2)

    async def before(ctx, request):
        await Durable(local).durable_sleep(0.3)
        return request

    agent = waiter(local, Call("ls"), capabilities=[Hooks(before_model_request=before)])
    async with Worker(local, [agent]) as worker:
        run = await worker.wait(await worker.submit("w", "Go."))
    assert (run.status, run.attempts) == ("done", 3)
    assert [request.kind for request in await local.requests(run.id)] == ["sleep", "sleep"]


@pytest.mark.parametrize("build", [create_deep_agent, Agent])
async def test_a_run_that_wakes_often_replays_few_steps_and_is_no_loop(local, build):
    steps = []

    def instructions(ctx):
        steps.append(ctx.run_step)
        return "Watch."

    model = ScriptedModel([*[wait("tick")] * 17, said])
    agent = build(model, instructions=instructions, capabilities=[Waits(), Durable(local)])
    for _ in range(17):
        steps.clear()
        await paused(agent)
        assert len(set(steps)) <= 7
        await local.signal("tick", "same")
    assert (await agent.run("Go.", run_id="r")).output == repr(["same"] * 17)
