"""`InputGuard`: the prompt, and each message that comes later."""

import pytest
from pydantic_ai import (
    Agent,
    BinaryContent,
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    Tool,
    ToolReturn,
)
from pydantic_ai.capabilities import Hooks
from pydantic_ai.messages import TextContent

from backstay import (
    ArtifactWorkspace,
    Durable,
    GuardBlocked,
    Session,
)
from backstay.guards import InputGuard, ToolGuard, Verdict
from backstay.testing import Call, ScriptedModel
from tests.guards.judging import BAD, clean, counted, ping
from tests.support.helpers import Crash, crash_once, results
from tests.support.leaks import Spy, watch

IMAGE = BinaryContent(b"\x89PNG", media_type="image/png")


@pytest.mark.parametrize(
    ("guard", "reason"),
    [
        (lambda text: False, "no reason"),
        (lambda ctx, text: Verdict.block(f"Step {ctx.run_step}."), "Step 0."),
        (lambda text: int(text), "failed with ValueError"),
        (lambda text: None, "returned NoneType"),
        (lambda text: Verdict.rewrite(3), "other than text"),
    ],
)
async def test_a_blocked_prompt_costs_nothing(guard, reason, caplog):
    model = ScriptedModel(["hi"])
    with pytest.raises(GuardBlocked, match=reason) as blocked:
        await Agent(model, capabilities=[InputGuard(guard=guard)]).run(BAD)
    assert (model.played, blocked.value.stage) == ([], "input")
    assert clean((blocked.value, blocked.value.messages, caplog.text))


def test_a_guard_of_the_wrong_shape_is_refused_at_once():
    with pytest.raises(TypeError, match=r"must take \(tool, args\)"):
        ToolGuard(guard=lambda call: True)


async def test_a_prompt_of_many_parts_is_judged_whole_and_once(build):
    guard, model = counted(lambda text: Verdict.rewrite("polite")), Spy([Call("ping"), "ok"])
    prompt = ["a", IMAGE, TextContent("b"), BinaryContent(BAD.encode(), media_type="text/csv")]
    result = await build(model, InputGuard(guard), tools=[ping]).run(prompt)
    assert guard.asked == [f"a\nb\n{BAD}"]
    assert result.all_messages()[0].parts[-1].content == ["polite", IMAGE]
    assert clean(model.sent)


async def test_guards_take_one_turn_each(build):
    guards = [InputGuard(lambda text, end=end: Verdict.rewrite(text + end)) for end in "12"]
    result = await build(ScriptedModel(["ok"]), *guards).run("go")
    assert result.all_messages()[0].parts[-1].content == "go12"


async def test_the_prompt_is_judged_before_an_approved_tool_runs():
    ran = []
    agent = Agent(
        ScriptedModel([Call("pay"), "ok"]),
        tools=[Tool(lambda: ran.append(1), name="pay", requires_approval=True)],
        output_type=[str, DeferredToolRequests],
        capabilities=[InputGuard(clean)],
    )
    history = (await agent.run("go")).all_messages()
    approval = DeferredToolResults(approvals={"call_0_0": True})
    with pytest.raises(GuardBlocked):
        await agent.run(BAD, message_history=history, deferred_tool_results=approval)
    assert ran == []


@pytest.mark.parametrize("source", ["asap", "when_idle", "hook"])
async def test_queued_messages_are_judged(build, source):
    def tell(ctx: RunContext):
        if source != "hook":
            ctx.enqueue(BAD, priority=source)
        return ToolReturn("told", content="attached by the tool")

    def late(ctx, request):
        if source == "hook" and ctx.run_step == 2:
            ctx.enqueue(BAD)
        return request

    guard, model, seen = counted(clean), Spy([Call("tell"), "ok", "ok"]), []
    agent = build(model, InputGuard(guard), Hooks(before_model_request=late), tools=[tell])
    with pytest.raises(GuardBlocked, match="a message") as blocked:
        await watch(agent, "handler", seen)
    assert guard.asked == ["go", BAD]
    assert clean((model.sent, seen, blocked.value.messages))
    assert results(blocked.value.messages) == ["told"]


async def test_a_blocked_message_stops_the_run_once_and_is_then_left_out(store):
    guard, model = counted(clean), Spy([Call("ping"), crash_once(Call("ping")), "done"])
    agent = Agent(model, tools=[ping], capabilities=[InputGuard(guard), Durable(store)])
    with pytest.raises(Crash):
        await agent.run("go", run_id="r")
    for text in (BAD, "welcome"):
        await store.say("r", text, by="alice")
    with pytest.raises(GuardBlocked):
        await agent.run("go", run_id="r")
    for _ in range(2):
        assert (await agent.run("go", run_id="r")).output == "done"
    assert len(guard.asked) == 3
    assert clean(model.sent)
    assert "welcome" in model.sent


async def test_a_blocked_message_does_not_jam_its_thread(local):
    ws, model = local.workspace("w", actor="alice"), Spy(["one", "two"])
    agent = Agent(model, capabilities=[ArtifactWorkspace(), InputGuard(clean)])
    session = await Session.start(ws, thread="t")
    for text in (BAD, "welcome"):
        await ws.post("t", text)
    with pytest.raises(GuardBlocked):
        await agent.run("go", deps=session)
    assert (await agent.run("again", deps=session)).output == "one"
    assert clean(model.sent)
    assert "welcome" in model.sent


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
async def test_an_attachment_is_judged_however_it_was_saved(encoding):
    guard = counted(clean)
    attached = BinaryContent(f"é {BAD}".encode(encoding), media_type="text/plain")
    with pytest.raises(GuardBlocked):
        await Agent(ScriptedModel(["hi"]), capabilities=[InputGuard(guard)]).run([attached])
    assert guard.asked[0].endswith(f"é {BAD}")
