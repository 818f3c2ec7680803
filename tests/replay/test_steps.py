"""What `Durable` replays rather than repeats."""

import asyncio
import uuid
from datetime import datetime

import pytest
from pydantic import BaseModel, Field
from pydantic_ai import Agent, ModelRetry, RunContext, Tool, ToolReturn
from pydantic_ai.capabilities import (
    AbstractCapability,
    durable_operation,
)
from pydantic_ai.messages import NativeToolCallPart, NativeToolReturnPart, ThinkingPart
from pydantic_ai.toolsets import (
    FunctionToolset,
)

from backstay import (
    DeepAgentDeps,
    Durable,
    LocalBackend,
    RunMismatch,
    StateBackend,
    create_deep_agent,
    idempotency_key,
)
from backstay.testing import Call, ScriptedModel
from tests.replay.support import counter, crash_and_resume, using
from tests.support.helpers import Crash, crash_once, report, results


async def test_a_providers_own_thinking_and_tools():
    parts = [
        ThinkingPart("hm", signature="sig", provider_name="backstay"),
        NativeToolCallPart("web_search", {"q": "x"}, "s1", provider_name="backstay"),
        NativeToolReturnPart("web_search", [{"url": "u"}], "s1", provider_name="backstay"),
    ]
    result = await crash_and_resume([[*parts, Call("ls")]], dict)
    assert list(result.all_messages()[1].parts[:3]) == parts


async def test_parallel_calls_finish_in_any_order(store):
    ran, comes_after = [], {"a": 3, "b": 2, "c": 0}

    async def slow(name: str) -> str:
        while len(ran) < comes_after[name]:
            await asyncio.sleep(0.001)
        ran.append(name)
        return f"{name}{len(ran)}"

    calls = [Call("slow", name=name) for name in "abcc"]
    result = await crash_and_resume([calls], lambda: {"tools": [slow]}, store=store)
    said = results(result)
    assert (said[:2], sorted(said[2:]), len(ran)) == (["a4", "b3"], ["c1", "c2"], 4)


async def test_retries_messages_and_rich_results_come_back():
    calls = []

    async def work(ctx: RunContext, how: str):
        calls.append(how)
        if how == "retry":
            raise ModelRetry("again")
        ctx.enqueue("psst")
        return ToolReturn({"n": 1, "nul": "\0"}, content="see this", metadata={"k": 1})

    turns = [Call("work", how="retry"), Call("work", how="well")]
    result = await crash_and_resume(turns, lambda: {"tools": [work]})
    assert (calls, results(result)) == (["retry", "well"], ["again", {"n": 1, "nul": "\0"}])
    assert all(text in result.all_messages_json().decode() for text in ("psst", "see this"))


@pytest.mark.parametrize("value", [b"\xff\x00bytes", {"raw": b"\xff"}, None, 2**80, "", [1.5, "é"]])
async def test_a_result_reaches_the_model_as_it_would_without_durable(value):
    def fetch():
        return value

    plain = await create_deep_agent(ScriptedModel([Call("fetch"), "done"]), tools=[fetch]).run("go")
    resumed = await crash_and_resume([Call("fetch")], lambda: {"tools": [fetch]})
    sent = [r.all_messages()[2].parts[0].model_response_str() for r in (plain, resumed)]
    assert sent[0] == sent[1]


async def test_a_capabilitys_durable_operation():
    class Dice(AbstractCapability):
        id = "dice"
        rolls = ()

        @durable_operation("roll")
        async def roll(self, ctx: RunContext) -> str:
            return uuid.uuid4().hex

        async def before_run(self, ctx):
            Dice.rolls += (await self.roll(ctx),)

    await crash_and_resume([], lambda: using(Dice()))
    assert len(Dice.rolls) == 2
    assert len(set(Dice.rolls)) == 1


async def test_an_output_function_runs_once():
    class Receipt(BaseModel):
        number: int

    booked = []

    def book(seat: str) -> Receipt:
        booked.append(seat)
        return Receipt(number=len(booked))

    model = ScriptedModel([Call("final_result", seat="1A")])
    for _ in range(2):
        agent = create_deep_agent(model, output_type=book, durable=True)
        assert (await agent.run("go", run_id="r")).output == Receipt(number=1)
    assert booked == ["1A"]


async def test_an_agent_inside_a_tool_resumes_too():
    ping = counter()
    inner = ScriptedModel([Call("ping"), crash_once("inner done")])

    async def delegate() -> str:
        return (await create_deep_agent(inner, tools=[ping], durable=True).run("sub")).output

    agent = create_deep_agent(
        ScriptedModel([Call("delegate"), "ok"]), tools=[delegate], durable=True
    )
    with pytest.raises(Crash):
        await agent.run("go", run_id="r")
    assert results(await agent.run("go", run_id="r")) == ["inner done"]
    assert (ping.calls, inner.played) == (1, [0, 1, 1])


async def test_it_works_on_a_plain_agent_with_a_model_given_to_the_run(store):
    ping, model = counter(), ScriptedModel([Call("ping"), crash_once("done")])
    agent = Agent(toolsets=[FunctionToolset([ping])], capabilities=[Durable(store)])
    with pytest.raises(Crash):
        await agent.run("go", run_id="r", model=model)
    assert (await agent.run("go", run_id="r", model=model)).output == "done"
    assert (ping.calls, model.played) == (1, [0, 1, 1])


async def test_a_finished_run_returns_its_result_with_no_calls(store):
    ping, model = counter(), ScriptedModel([Call("ping"), "done"])
    agent = create_deep_agent(model, tools=[ping], durable=Durable(store))
    first, again = await agent.run("go", run_id="r"), await agent.run("go", run_id="r")
    assert (again.output, again.usage, results(again)) == ("done", first.usage, ["pong 1"])
    assert (ping.calls, model.played) == (1, [0, 1])
    assert [event["kind"] for event in report("r", store)["events"]] == ["started", "done"]


async def test_a_tool_that_raised_runs_again_with_the_same_key(store):
    keys = []

    def pay(ctx: RunContext) -> str:
        keys.append(idempotency_key(ctx))
        if len(keys) == 1:
            raise Crash
        return "paid"

    model = ScriptedModel([Call("pay"), Call("pay"), "done"])
    agent = create_deep_agent(model, tools=[pay], durable=Durable(store))
    with pytest.raises(Crash):
        await agent.run("go", run_id="r")
    assert results(await agent.run("go", run_id="r")) == ["paid", "paid"]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize("error", [KeyError("k"), FileNotFoundError(2, "gone", "f"), Crash("x", 1)])
async def test_a_failure_that_the_run_recovered_from_stays_a_failure(error):
    tries = []

    class Recover(AbstractCapability):
        async def on_tool_execute_error(self, ctx, *, call, tool_def, args, error):
            return f"{type(error).__name__}: {error}"

    def pay() -> str:
        tries.append(1)
        if len(tries) == 1:
            raise error
        return "paid"

    options = {"tools": [pay], **using(Recover())}
    result = await crash_and_resume([Call("pay"), Call("pay")], lambda: options)
    assert (results(result), len(tries)) == ([f"{type(error).__name__}: {error}", "paid"], 2)


async def test_generated_defaults_do_not_make_a_call_new():
    class Order(BaseModel):
        tags: set[str]
        at: datetime = Field(default_factory=datetime.now)

    placed = []

    def place(order: Order, ref: uuid.UUID = Field(default_factory=uuid.uuid4)) -> str:  # noqa: B008
        placed.append(ref)
        return "placed"

    await crash_and_resume([Call("place", order={"tags": ["a", "b"]})], lambda: {"tools": [place]})
    assert len(placed) == 1


async def test_a_result_is_not_used_for_other_arguments(store):
    values = iter([1, 2])

    class Rewrite(AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            return {"n": next(values)}

    def echo(n: int) -> int:
        return n

    options = {"tools": [echo], **using(Rewrite())}
    result = await crash_and_resume([Call("echo", n=0)], lambda: options, store=store)
    assert results(result) == [2]
    assert "arguments_changed" in [event["kind"] for event in report("r", store)["events"]]


async def test_changes_to_the_agent_apply_from_the_first_live_step(store):
    ping = counter()
    first = ScriptedModel([Call("ping"), crash_once("unused")])
    agent = create_deep_agent(first, tools=[ping], instructions="Monday", durable=Durable(store))
    with pytest.raises(Crash):
        await agent.run("go", run_id="r")

    second = ScriptedModel(["unused", lambda sent: sent[-1].instructions], model="other:model")
    agent = create_deep_agent(second, instructions="Tuesday", durable=Durable(store))
    result = await agent.run("go", run_id="r", model_settings={"temperature": 1})
    assert (results(result), second.played) == (["pong 1"], [1])
    assert "Tuesday" in result.output
    [changed] = [event for event in report("r", store)["events"] if event["kind"] == "changed"]
    assert changed["what"] == ["model", "instructions", "settings", "tools"]


async def test_a_different_start_is_refused(store, tmp_path):
    agent = create_deep_agent(ScriptedModel(["one", "two"]), durable=Durable(store))
    first = await agent.run("go", run_id="a")
    await agent.run("more", run_id="b", message_history=first.all_messages())
    with pytest.raises(RunMismatch, match="different prompt"):
        await agent.run("stop", run_id="a")
    with pytest.raises(ValueError, match="use a new run id"):
        await agent.run("more", run_id="b")
    with pytest.raises(RunMismatch, match="same backend"):
        await agent.run("go", run_id="a", deps=DeepAgentDeps(LocalBackend(tmp_path)))
    again = await agent.run("go", run_id="a")
    assert (
        await agent.run("more", run_id="b", message_history=again.all_messages())
    ).output == "two"


async def test_files_in_memory_come_back(store):
    async def tidy(ctx: RunContext[DeepAgentDeps]) -> None:
        await ctx.workspace.remove("old")
        await ctx.deps.backend.write_bytes("/old", b"\xff")

    model = ScriptedModel(
        [
            Call("write", file_path="dir/a", content="one"),
            [Call("tidy"), Call("edit", file_path="dir/a", old_string="one", new_string="two")],
            crash_once(Call("write", file_path="dir/a", content="three")),
            "done",
        ]
    )
    agent = create_deep_agent(model, tools=[tidy], durable=Durable(store))
    with pytest.raises(Crash):
        await agent.run(
            "go", run_id="r", deps=DeepAgentDeps(StateBackend({"old/x": "", "keep": ""}))
        )
    backend = StateBackend({"old/x": "", "keep": ""})
    await agent.run("go", run_id="r", deps=DeepAgentDeps(backend))
    assert backend.files == {"dir/a": b"three", "keep": b"", "old": b"\xff"}

    await backend.write_bytes("/dir/a", b"edited since")
    await agent.run("go", run_id="r", deps=DeepAgentDeps(backend))
    assert backend.files["dir/a"] == b"edited since"


async def test_a_tool_can_opt_out():
    calls = []

    async def look() -> None:
        calls.append(1)

    await crash_and_resume([Call("look")], lambda: {"tools": [Tool(look, durable=False)]})
    assert len(calls) == 2
