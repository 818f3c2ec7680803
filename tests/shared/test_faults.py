"""A thread whose turns pause, fail or are cut off, and tools other than Backstay's own."""

import pytest
from pydantic_ai import Agent, DeferredToolRequests, RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import UnexpectedModelBehavior

from backstay import (
    Approvals,
    ArtifactWorkspace,
    ContextManagerCapability,
    Durable,
    GuardBlocked,
    RunMismatch,
    Session,
    Store,
    SubAgents,
    create_deep_agent,
)
from backstay.guards import InputGuard
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import Crash
from tests.support.sessions import PLAN, answers, edit, then, told, turn

STALE = PLAN.replace("item 1", "done")
BOTH = STALE.replace("item 5", "mine")
READ = Call("read", file_path="plan.md")
REWRITE = Call("write", file_path="plan.md", content=STALE)


@pytest.fixture
async def alice(tmp_path):
    alice = Store(tmp_path / "runs.db").workspace("launch", actor="alice")
    await alice.write("plan.md", PLAN)
    return alice


@pytest.fixture
async def session(alice):
    return await Session.start(alice, thread="t1", focus=["plan.md"])


def agent_of(*script, capabilities=(), **options):
    model = ScriptedModel([*script, "done"])
    return Agent(model, capabilities=[ArtifactWorkspace(), *capabilities], **options)


def hers(alice, reply):
    return then(lambda: alice.edit("plan.md", "item 5", "mine"), reply)


async def text(ws):
    return (await ws.read("plan.md")).text


async def test_a_message_is_not_repeated_after_a_failure_on_its_way(alice, session):
    class Failing(AbstractCapability):
        async def before_model_request(self, ctx, request_context):
            if ctx.run_step == 2:
                raise Crash
            return request_context

    agent = agent_of(then(lambda: alice.post("t1", "Once"), Call("ls")), capabilities=[Failing()])
    with pytest.raises(Crash):
        await agent.run("go", deps=session)
    assert len(told((await agent.run("again", deps=session)).all_messages())) == 1


async def test_a_blocked_message_is_dropped_once_and_the_others_are_kept(alice, session):
    async def post():
        await alice.post("t1", "evil")
        await alice.post("t1", "kind")

    agent = agent_of(then(post, Call("ls")), capabilities=[InputGuard(lambda t: "evil" not in t)])
    for prompt in ("go", "an evil prompt"):
        with pytest.raises(GuardBlocked):
            await agent.run(prompt, deps=session)
    result = await agent.run("again", deps=session)
    assert told(result.all_messages()) == ['<thread_message by="alice">kind</thread_message>']
    assert b"evil" not in (await alice.thread("t1")).history


async def test_a_blocked_message_that_began_the_thread_blocks_no_later_turn(alice, session):
    agent = agent_of(capabilities=[InputGuard(lambda text: "evil" not in text)])
    await alice.post("t1", "evil")
    with pytest.raises(GuardBlocked):
        await agent.run(deps=session)
    await alice.post("t1", "kind")
    assert (await agent.run(deps=session)).output == "done"


async def test_another_agents_blocked_history_is_not_the_threads(session):
    other = Agent(ScriptedModel(["private"]), capabilities=[InputGuard(lambda t: t != "evil")])

    async def consult() -> None:
        await other.run("evil", message_history=(await other.run("hello")).all_messages())

    with pytest.raises(GuardBlocked):
        await agent_of(Call("consult"), tools=[consult]).run("go", deps=session)
    assert (await session.messages())[0].parts[0].content == "go"


async def test_a_message_from_the_same_actor_in_another_thread_arrives(alice):
    elsewhere = await Session.start(alice, thread="t2")
    await elsewhere.workspace.post("t1", "From next door")
    assert "From next door" in told(await turn(alice))[0]


async def test_a_run_that_returned_its_requests_saves_the_rest_when_it_goes_on(alice, session):
    decisions = [None, True]
    agent = create_deep_agent(
        ScriptedModel([edit("item 1", "done"), "finished"]),
        output_type=[str, DeferredToolRequests],
        capabilities=[ArtifactWorkspace(), Approvals(["edit"], handler=lambda _: decisions.pop(0))],
        durable=Durable(alice.store),
    )
    assert (await agent.run("go", deps=session, run_id="r")).output.approvals
    await agent.run("go", deps=session, run_id="r")
    assert (await session.messages())[-1].text == "finished"


async def test_a_run_is_not_replayed_into_another_thread(alice, session):
    agent = agent_of(capabilities=[Durable(alice.store)], name="planner")
    await agent.run("go", deps=session, run_id="r")
    with pytest.raises(RunMismatch, match="another thread"):
        await agent.run("go", deps=await Session.start(alice, thread="t2"), run_id="r")
    assert (await agent.run("go", deps=session, run_id="r")).output == "done"


async def test_a_read_beside_a_write_that_is_approved_later_is_not_its_base(alice, session):
    agent = agent_of(
        hers(alice, [READ, REWRITE]),
        capabilities=[Approvals(["write"])],
        output_type=[str, DeferredToolRequests],
    )
    asked = (await agent.run("go", deps=session)).output
    await agent.run(deferred_tool_results=asked.build_results(approve_all=True), deps=session)
    assert await text(alice) == BOTH


async def test_after_a_kill_no_call_is_made_again_and_a_lost_read_is_no_base(alice, session):
    at_the_kill = []

    async def pay() -> None:
        at_the_kill.append(await alice.thread("t1"))
        raise Crash

    agent = agent_of(hers(alice, [edit("no such", "x"), READ, Call("pay")]), REWRITE)
    agent.tool_plain(pay, sequential=True)
    with pytest.raises(Crash):
        await agent.run("go", deps=session, run_id="r")
    async with alice.turn("t1", run="r") as killed:  # a kill leaves no time to save more
        await killed.save(at_the_kill[0].history, seen=at_the_kill[0].seen, finished=False)
    await alice.post("t1", "Carry on")
    await agent.run(deps=session)
    assert (len(at_the_kill), await text(alice)) == (1, BOTH)


async def test_an_answer_is_kept_if_the_caller_leaves_and_not_if_it_is_refused(session):
    async with agent_of("kept").iter("go", deps=session) as run:
        async for node in run:
            if Agent.is_call_tools_node(node):
                break
    assert (await session.messages())[-1].text == "kept"
    with pytest.raises(UnexpectedModelBehavior):
        await agent_of("", "refused", output_type=int, retries=0).run("again", deps=session)
    assert (await session.messages())[-1].parts[-1].content == "again"


async def test_a_fold_keeps_each_message_once_and_renews_the_instructions(alice, session):
    def noise(n: int) -> str:
        return f"{n} words here " * 300

    script = [then(lambda n=n: alice.post("t1", f"<{n}>"), Call("noise", n=n)) for n in range(9)]
    agent = create_deep_agent(
        ScriptedModel([*script, "one", "two"]),
        tools=[noise],
        capabilities=[ArtifactWorkspace()],
        context_manager=ContextManagerCapability(context_window=8_000, keep_steps=2),
    )
    assert "folded" in (await agent.run("go", deps=session)).all_messages()[0].parts[0].content
    await alice.edit("plan.md", "item 5", "mine")
    result = await agent.run("again", deps=session)
    assert "mine" in result.new_messages()[0].instructions
    history = (await alice.thread("t1")).history.decode()
    assert [history.count(f"<{n}>") for n in range(9)] == [1] * 9


async def test_a_sub_agent_can_propose_and_is_told_of_a_clash(alice, session):
    async def overwrite(ctx: RunContext[Session[None]]) -> None:
        await ctx.deps.workspace.write("plan.md", "mine")

    propose = Call("propose", file_path="new.md", rationale="Why.", content="New")
    child = [propose, Call("overwrite"), lambda messages: answers(messages)[-1]]
    model = ScriptedModel([Call("task", prompt="help"), "done"], tasks={"help": child})
    agent = Agent(model, tools=[overwrite], capabilities=[ArtifactWorkspace(), SubAgents()])
    assert answers(await agent.run("go", deps=session))[0].startswith("alice already wrote")
    assert [proposal.thread for proposal in await alice.proposals()] == ["t1"]


async def test_other_tools_own_looks_at_a_file_are_not_the_models(alice):
    async def show(ctx: RunContext, path: str) -> str:
        return await ctx.workspace.read_text(path)

    async def search(ctx: RunContext, word: str) -> bool:
        return word in await ctx.workspace.read_text("plan.md")

    async def save(ctx: RunContext, path: str, content: str) -> None:
        await ctx.workspace.read_text(path)
        await ctx.workspace.write_text(path, content)

    async def shout(ctx: RunContext, path: str) -> None:
        await ctx.workspace.write_text(path, (await ctx.workspace.read_text(path)).upper())

    options = {"tools": [show, search, save, shout], "focus": (), "build": Agent}
    stale = Call("save", path="plan.md", content=STALE)
    result = await turn(alice, stale, stale, Call("show", path="/plan.md"), **options)
    assert ["already wrote" in said for said in answers(result)] == [True, True, False]
    await turn(alice, hers(alice, Call("search", word="x")), stale, **options)
    assert await text(alice) == BOTH
    await turn(alice, Call("shout", path="plan.md"), **options)
    assert await text(alice) == BOTH.upper()
