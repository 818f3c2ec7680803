"""A process that wakes to find that its run has been taken over."""

import asyncio
import threading

import pytest
from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability

from backstay import ArtifactWorkspace, CostTracking, Durable, Session, create_deep_agent
from backstay.core.errors import RunDeposed, RunFinished
from backstay.store import events, runs
from backstay.testing import Call, ScriptedModel
from tests.support.faults import lapse_leases
from tests.support.helpers import Crash


def take_over(store):
    def claim(tx):
        tx.execute("UPDATE backstay_leases SET expires_at = 0")
        origin = tx.value("SELECT origin FROM backstay_runs WHERE id = 'r'")
        assert runs.claim(tx, "r", "rival", task="", origin=origin) is None

    store.write_sync(claim)


@pytest.mark.parametrize("sleeper", ["go", "help"], ids=["itself", "its sub-agent"])
async def test_it_sends_no_further_request(store, sleeper):
    class Freeze(AbstractCapability):
        async def prepare_model_request(self, ctx, request_context):
            if (ctx.prompt, ctx.run_step) == (sleeper, 2):
                take_over(store)
            return request_context

    sent = []
    child = [Call("ls"), lambda _: sent.append("help") or "helped"]
    script = [Call("task", prompt="help"), lambda _: sent.append("go") or "done"]
    model = ScriptedModel(script, tasks={"help": child})
    agent = create_deep_agent(model, capabilities=[Freeze()], durable=Durable(store))
    with pytest.raises(RunDeposed):
        await agent.run("go", run_id="r")
    assert sleeper not in sent


async def test_a_request_that_it_had_sent_is_still_settled(store):
    cost, model = CostTracking(), ScriptedModel([lambda _: take_over(store) or "done"])
    agent = create_deep_agent(model, cost_tracking=cost, durable=Durable(store))
    with pytest.raises(RunDeposed):
        await agent.run("go", run_id="r")
    assert cost.spend("r").output_tokens > 0


async def test_it_writes_nothing_more_to_a_workspace(store):
    alice, last = store.workspace("launch", actor="alice"), []

    async def note(ctx: RunContext) -> None:
        take_over(store)
        last.append(await alice.seq())
        await ctx.deps.workspace.write("note.md", "stale")

    agent = create_deep_agent(
        ScriptedModel([Call("note"), "done"]),
        tools=[note],
        capabilities=[ArtifactWorkspace()],
        durable=Durable(store),
    )
    with pytest.raises(RunDeposed):
        await agent.run("go", run_id="r", deps=await Session.start(alice, thread="t1"))
    assert await alice.events(after=last[0]) == []


async def test_no_write_of_its_own_is_committed_after_the_takeover(store):
    rival, overtaken = threading.Thread(target=take_over, args=[store]), []

    def slow(tx):
        events.append(tx, "log", "slow", {})
        rival.start()
        rival.join(0.3)
        overtaken.append(not rival.is_alive())

    async def note() -> None:
        await store.write(slow)
        rival.join()

    model = ScriptedModel([Call("note"), "done"])
    with pytest.raises(RunDeposed):
        await create_deep_agent(model, tools=[note], durable=Durable(store)).run("go", run_id="r")
    assert overtaken == [False]


async def test_a_task_that_outlives_its_run_can_write(store):
    alice, ended, tasks = store.workspace("launch", actor="alice"), asyncio.Event(), []

    async def later():
        await ended.wait()
        return await alice.write("note.md", "late")

    async def start() -> None:
        tasks.append(asyncio.create_task(later()))

    model = ScriptedModel([Call("start"), "done"])
    await create_deep_agent(model, tools=[start], durable=Durable(store)).run("go")
    ended.set()
    assert (await tasks[0]).version == 1


async def test_a_run_that_has_its_answer_takes_no_message_though_its_heartbeat_is_late(store):
    class Late(AbstractCapability):
        async def after_run(self, ctx, *, result):
            lapse_leases(store)
            with pytest.raises(RunFinished):
                await store.say("r", "One more thing.", by="alice")
            return result

    model = ScriptedModel(["done"])
    await create_deep_agent(model, capabilities=[Late()], durable=Durable(store)).run(
        "go", run_id="r"
    )


async def test_a_thread_gets_what_its_run_did_after_a_kill_at_the_very_end(store):
    class Dying(AbstractCapability):
        async def wrap_run(self, ctx, *, handler):
            result = await handler()
            if result.output == "first":
                raise Crash
            return result

    model = ScriptedModel(["first", "second"])
    agent = create_deep_agent(
        model, capabilities=[Dying(), ArtifactWorkspace()], durable=Durable(store)
    )
    session = await Session.start(store.workspace("launch", actor="alice"), thread="t1")
    with pytest.raises(Crash):
        await agent.run("go", deps=session, run_id="r")
    await store.say("r", "One more thing.", by="alice")
    assert (await agent.run("go", deps=session, run_id="r")).output == "second"
    assert (await session.messages())[-1].text == "second"
