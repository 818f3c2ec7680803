"""A thread over many turns: notes, steering, history, failures and kills."""

import asyncio
from collections import Counter
from itertools import count

import pytest
from pydantic_ai import Agent, DeferredToolRequests, RunContext, Tool
from pydantic_ai.capabilities import Hooks
from pydantic_ai.tools import ToolAnnotations

from backstay import ArtifactWorkspace, Durable, RunMismatch, Session, Store, create_deep_agent
from backstay.core.rejections import ThreadBusy
from backstay.testing import Call, ScriptedModel
from backstay.workspace import Write
from tests.support.faults import DyingStore, Killed, lapse_leases
from tests.support.helpers import Crash, crash_once
from tests.support.sessions import PLAN, answers, edit, kinds, parts, then, told, turn


@pytest.fixture
async def alice(tmp_path):
    alice = Store(tmp_path / "runs.db").workspace("launch", actor="alice")
    await alice.write("plan.md", PLAN)
    return alice


async def test_changes_arrive_once_each_at_the_start_and_during_the_run(store):
    alice = store.workspace("launch", actor="alice")
    await alice.write("plan.md", PLAN)
    assert told(await turn(alice, edit("item 1", "own"))) == []
    await alice.edit("plan.md", "item 2", "between")
    await alice.write("other.md", "Not in focus")
    during = then(lambda: alice.as_actor("bob").edit("plan.md", "item 5", "during"), Call("ls"))
    first, second = told(await turn(alice, during, Call("ls")))
    assert "alice changed plan.md, to version 3" in first
    assert "+between" in first
    assert "bob changed plan.md, to version 4" in second
    assert "+between" not in second
    assert "other.md" not in first + second
    assert told(await turn(alice)) == []


async def test_the_same_actor_in_another_thread_is_someone_else(alice):
    await turn(alice)
    await turn(alice, edit("item 1", "elsewhere"), thread="t2")
    assert "+elsewhere" in told(await turn(alice))[0]


async def test_a_backlog_is_condensed(alice):
    paths = [f"{n}.md" for n in range(50)]
    await turn(alice, focus=["plan.md", *paths])
    await alice.commit(Write("plan.md", f"{n}\n" * 5_000, base=n + 1) for n in range(200))
    [note] = told(await turn(alice))
    assert "alice changed plan.md 200 times, to version 201" in note
    assert len(note) < 7_000
    await alice.commit(Write(path, "text\n" * 5_000) for path in paths)
    [note] = told(await turn(alice))
    assert "20 more artifacts were changed" in note
    assert len(note) < 7_000


async def test_messages_steer_before_during_and_at_the_very_end(alice):
    await alice.post("t1", "Before")
    await alice.post("t2", "For another thread")
    during = then(lambda: alice.as_actor("bob").post("t1", "During"), Call("ls"))
    result = await turn(alice, during, then(lambda: alice.post("t1", "Wait!"), "too early"))
    assert result.output == "done"
    assert [text.replace("\n", "") for text in told(result)] == [
        '<thread_message by="alice">Before</thread_message>',
        '<thread_message by="bob">During</thread_message>',
        '<thread_message by="alice">Wait!</thread_message>',
    ]


async def test_a_message_that_a_streamed_answer_outran_reaches_the_next_turn(alice):
    model = ScriptedModel([then(lambda: alice.post("t1", "Late"), "done")])
    agent = Agent(model, capabilities=[ArtifactWorkspace()])
    async with agent.run_stream("go", deps=await Session.start(alice, thread="t1")) as run:
        assert await run.get_output() == "done"
    assert "Late" in told(await turn(alice))[0]


async def test_a_thread_loads_its_own_history(store):
    alice = store.workspace("launch", actor="alice")
    agent = Agent(ScriptedModel(["one", "two"]), capabilities=[ArtifactWorkspace()])
    session = await Session.start(alice, thread="t1")
    await agent.run("first", deps=session)
    result = await agent.run("second", deps=session)
    assert (result.output, len(result.new_messages())) == ("two", 2)
    said = [part.content for message in await session.messages() for part in message.parts]
    assert said == ["first", "one", "second", "two"]
    with pytest.raises(RunMismatch, match="new id"):
        await agent.run("third", deps=session, run_id=result.run_id)


async def test_evicted_output_can_be_read_in_a_later_turn(alice):
    def dump() -> str:
        return "x" * 200_000 + "needle" + "x" * 200_000

    await turn(alice, Call("dump"), tools=[dump])
    result = await turn(alice, Call("grep", pattern="needle", path=".backstay"))
    assert "xneedlex" in answers(result)[0]


async def test_a_thread_has_one_run_at_a_time(alice):
    async def rival():
        with pytest.raises(ThreadBusy):
            await turn(alice)

    assert (await turn(alice, then(rival, Call("ls")))).output == "done"
    assert (await kinds(alice)).count("run.started") == 1


async def test_a_failed_turn_loses_nothing(alice):
    async def fail() -> None:
        await asyncio.sleep(0.01)
        raise Crash

    await alice.post("t1", "Once")
    with pytest.raises(Crash):
        await turn(alice, [edit("item 1", "done"), Call("fail")], tools=[fail])
    messages = (await turn(alice)).all_messages()
    assert [part.content for part in parts(messages)].count("go") == 2
    assert "Edited plan.md" in answers(messages)[0]
    assert len(answers(messages)) == 2
    assert len(told(messages)) == 1


async def test_a_deferred_call_pauses_the_turn_and_the_next_one_answers_it(alice):
    agent = Agent(
        ScriptedModel([Call("send"), "done"]),
        tools=[Tool(lambda: "sent", name="send", requires_approval=True)],
        output_type=[str, DeferredToolRequests],
        capabilities=[ArtifactWorkspace()],
    )
    session = await Session.start(alice, thread="t1")
    asked = (await agent.run("go", deps=session)).output
    assert await kinds(alice, after=1) == ["run.started", "run.paused"]
    result = await agent.run(
        deferred_tool_results=asked.build_results(approve_all=True), deps=session
    )
    assert answers(result) == ["sent"]


async def test_a_resumed_turn_sends_the_same_instructions_and_notes(alice):
    during = then(lambda: alice.edit("plan.md", "item 2", "during"), Call("ls"))
    agent = create_deep_agent(
        ScriptedModel([during, Call("ls"), crash_once("done")]),
        capabilities=[ArtifactWorkspace()],
        durable=Durable(alice.store),
    )

    async def attempt():
        session = await Session.start(alice, thread="t1", focus=["plan.md"])
        return await agent.run("go", deps=session, run_id="r1")

    with pytest.raises(Crash):
        await attempt()
    await alice.edit("plan.md", "item 3", "meanwhile")
    result = await attempt()
    first, second = told(result)
    assert ("+during" in first, "+during" in second, "+meanwhile" in second) == (True, False, True)
    [same] = {m.instructions for m in result.all_messages() if m.kind == "request"} - {None}
    assert PLAN in same
    log = await kinds(alice)
    assert told(await attempt()) == [first, second]
    assert await kinds(alice) == log
    assert Counter(log)["run.started"] == Counter(log)["run.ended"] == 1


async def append(ctx: RunContext[Session[None]]) -> None:
    found = await ctx.deps.workspace.read("log.txt")
    await ctx.deps.workspace.write("log.txt", found.text + "line\n", base=found.version)


@pytest.mark.slow
@pytest.mark.parametrize("after_commit", [False, True])
async def test_each_write_happens_once_wherever_the_kill_falls(tmp_path, after_commit):
    script = [
        [edit("item 1", "item 1 and more"), Call("append")],
        Call("propose", file_path="new.md", rationale="Why.", content="New"),
        "done",
    ]

    async def attempt(store):
        agent = create_deep_agent(
            ScriptedModel(script),
            tools=[Tool(append, annotations=ToolAnnotations(idempotent=True))],
            capabilities=[ArtifactWorkspace()],
            cost_tracking=False,
            durable=Durable(store),
        )
        session = await Session.start(store.workspace("launch", actor="alice"), thread="t1")
        return await agent.run("go", deps=session, run_id="r1")

    for at in count(1):
        store = Store(tmp_path / f"{at}.db")
        alice = store.workspace("launch", actor="alice")
        await alice.commit([Write("plan.md", PLAN), Write("log.txt", "")])
        await alice.post("t1", "Once")
        dying = DyingStore(store.name, at, after_commit=after_commit)
        try:
            await attempt(dying)
        except* Killed:
            lapse_leases(store)
        if not dying.dead:
            break
        result = await attempt(store)
        assert (await alice.read("plan.md")).text.count("and more") == 1
        assert (await alice.read("log.txt")).text == "line\n"
        assert len(told(result)) == 1
        assert Counter(await kinds(alice, after=3)) == {
            "run.started": 1,
            "tool.called": 3,
            "tool.returned": 3,
            "artifact.changed": 2,
            "proposal.opened": 1,
            "run.ended": 1,
        }
    assert at > 20


async def test_posted_messages_alone_start_a_turn(alice, provider, protocol):
    provider.script = [Call("ls"), "one", "two"]
    agent = create_deep_agent(
        provider.model(protocol), capabilities=[ArtifactWorkspace()], durable=Durable(alice.store)
    )
    session = await Session.start(alice, thread="t1", focus=["plan.md"])
    for answer in ("one", "two"):
        await alice.post("t1", f"Say {answer}")
        result = await agent.run(deps=session)
        assert (result.output, len(told(result))) == (answer, 1)


async def test_a_tool_can_change_the_focus(alice):
    async def switch(ctx: RunContext[Session[None]]) -> None:
        await ctx.deps.refocus(["new.md"], remove=["plan.md"])
        assert ctx.deps.focus == {"new.md"}

    create = then(lambda: alice.write("new.md", "Hers"), Call("ls"))
    [note] = told(await turn(alice, Call("switch"), create, tools=[switch]))
    assert "alice created new.md" in note


async def test_the_log_ends_with_how_the_last_attempt_ended(alice):
    async def attempt(*capabilities):
        stack = [*capabilities, ArtifactWorkspace(), Durable(alice.store)]
        session = await Session.start(alice, thread="t1")
        await Agent(ScriptedModel(["done"]), capabilities=stack).run("go", deps=session, run_id="r")

    def crash(ctx):
        raise Crash

    await attempt()
    for _ in range(2):
        with pytest.raises(Crash):
            await attempt(Hooks(before_run=crash))
    for _ in range(2):
        await attempt()
    assert await kinds(alice, after=1) == ["run.started", "run.ended", "run.failed", "run.ended"]
