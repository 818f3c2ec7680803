"""What `Durable` replays rather than repeats."""

import asyncio
import sys
import uuid
from dataclasses import dataclass
from datetime import datetime

import pytest
from pydantic import BaseModel, Field
from pydantic_ai import Agent, BinaryImage, ModelRetry, RunContext, Tool, ToolDefinition, ToolReturn
from pydantic_ai.capabilities import (
    MCP,
    AbstractCapability,
    Capability,
    CombinedCapability,
    ImageGeneration,
    PrefixTools,
    Toolset,
    WebFetch,
    WebSearch,
    durable_operation,
)
from pydantic_ai.messages import NativeToolCallPart, NativeToolReturnPart, ThinkingPart
from pydantic_ai.toolsets import (
    AbstractToolset,
    CombinedToolset,
    FunctionToolset,
    ToolsetTool,
    WrapperToolset,
)
from pydantic_core import SchemaValidator, core_schema

from backstay import (
    DeepAgentDeps,
    Durable,
    LocalBackend,
    NotReplayable,
    RunMismatch,
    StateBackend,
    create_deep_agent,
    idempotency_key,
)
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import ROOT, Crash, crash_once, report, results


async def crash_and_resume(turns, options, *, store=None, **run_options):
    """Fail after these turns, then resume with a new agent. No turn may be asked for twice."""
    model = ScriptedModel([*turns, crash_once("done")])

    def attempt():
        agent = create_deep_agent(model, durable=Durable(store), **options())
        return agent.run("go", run_id="r", **run_options)

    with pytest.raises(Crash):
        await attempt()
    result = await attempt()
    assert (result.output, model.played) == ("done", [*range(len(turns) + 1), len(turns)])
    return result


def counter():
    def ping() -> str:
        ping.calls += 1
        return f"pong {ping.calls}"

    ping.calls = 0
    return ping


def handmade(toolset):
    return {
        "ping": ToolsetTool(
            toolset=toolset,
            tool_def=ToolDefinition(name="ping"),
            max_retries=1,
            args_validator=SchemaValidator(core_schema.any_schema()),
        )
    }


@dataclass
class Custom(AbstractToolset):
    ping: object
    id = None

    async def get_tools(self, ctx):
        return handmade(self)

    async def call_tool(self, name, tool_args, ctx, tool):
        return self.ping()


@dataclass
class Intercepting(WrapperToolset):
    ping: object

    async def get_tools(self, ctx):
        return await super().get_tools(ctx) | handmade(self)

    async def call_tool(self, name, tool_args, ctx, tool):
        return (
            self.ping() if name == "ping" else await super().call_tool(name, tool_args, ctx, tool)
        )


@dataclass
class Wrapping(AbstractCapability):
    wrap: object

    def get_wrapper_toolset(self, toolset):
        return self.wrap(toolset)


def using(capability):
    return {"capabilities": [capability]}


SOURCES = {
    "function": lambda f: {"tools": [f]},
    "toolset without id": lambda f: {"toolsets": [FunctionToolset([f])]},
    "toolset function": lambda f: {"toolsets": [lambda ctx: FunctionToolset([f])]},
    "custom toolset": lambda f: {"toolsets": [Custom(f)]},
    "Toolset": lambda f: using(Toolset(FunctionToolset([f]))),
    "Toolset of a function": lambda f: using(Toolset(lambda ctx: FunctionToolset([f]))),
    "capability function": lambda f: using(lambda ctx: Capability(tools=[f])),
    "combined": lambda f: using(CombinedCapability([Toolset(FunctionToolset([f]))])),
    "WebSearch": lambda f: using(WebSearch(native=False, local=f)),
    "WebFetch": lambda f: using(WebFetch(native=False, local=f)),
    "wrapper adds a tool": lambda f: using(Wrapping(lambda t: Intercepting(t, f))),
    "wrapper adds a toolset": lambda f: using(
        Wrapping(lambda t: CombinedToolset([t, FunctionToolset([f])]))
    ),
}


@pytest.mark.parametrize("source", SOURCES)
async def test_tools_from_any_source(source):
    ping = counter()
    result = await crash_and_resume([Call("ping"), Call("ping")], lambda: SOURCES[source](ping))
    assert (ping.calls, results(result)) == (2, ["pong 1", "pong 2"])


async def test_prefixed_tools():
    ping = counter()
    options = using(PrefixTools(Toolset(FunctionToolset([ping])), prefix="my"))
    result = await crash_and_resume([Call("my_ping")], lambda: options)
    assert (ping.calls, results(result)) == (1, ["pong 1"])


@pytest.mark.parametrize("way", ["toolsets", "capabilities"])
async def test_tools_given_to_the_run(way):
    ping = counter()
    toolset = FunctionToolset([ping])
    given = {way: [toolset if way == "toolsets" else Toolset(toolset)]}
    result = await crash_and_resume([Call("ping")], dict, **given)
    assert (ping.calls, results(result)) == (1, ["pong 1"])


async def test_a_local_image_generator():
    made = []

    def paint() -> BinaryImage:
        made.append(BinaryImage(b"\x89PNG\xff\x00", media_type="image/png"))
        return made[-1]

    options = using(ImageGeneration(native=False, local=paint))
    result = await crash_and_resume([Call("paint")], lambda: options)
    assert [image.data for image in results(result)] == [image.data for image in made]
    assert len(made) == 1


async def test_an_mcp_server(tmp_path):
    from fastmcp.client.transports import StdioTransport
    from pydantic_ai.mcp import MCPToolset

    def options():
        arguments = [str(ROOT / "tests/support/mcp_server.py"), str(tmp_path / "calls")]
        transport = StdioTransport(sys.executable, arguments, keep_alive=False)
        return using(MCP(local=MCPToolset(transport)))

    result = await crash_and_resume([Call("ping")], options)
    assert ((tmp_path / "calls").read_text(), results(result)) == ("x", ["pong"])


async def test_capabilities_from_a_spec_file(tmp_path):
    ping = counter()

    @dataclass
    class Pinger(AbstractCapability):
        def get_toolset(self):
            return FunctionToolset([ping])

    spec = tmp_path / "agent.yaml"
    spec.write_text("capabilities:\n  - PrefixTools: {prefix: my, capability: Pinger}\n")
    options = {"spec": spec, "custom_capability_types": [Pinger]}
    result = await crash_and_resume([Call("my_ping")], lambda: options)
    assert (ping.calls, results(result)) == (1, ["pong 1"])


async def test_tools_inside_code_mode_replay_and_variables_come_back():
    harness = pytest.importorskip("pydantic_ai_harness", reason="pydantic-ai-harness is optional")
    paid = []

    async def pay(who: str, delay: float = 0) -> str:
        await asyncio.sleep(delay)
        paid.append(who)
        return f"paid {who}"

    code = """
import asyncio
async def twice(who, delay):
    await pay(who=who, delay=delay)
    return await pay(who=who + "2")
both = await asyncio.gather(twice("a", 0.2), twice("b", 0.0))
"""
    model = ScriptedModel(
        [Call("run_code", code=code), crash_once(Call("run_code", code="both")), "done"]
    )

    def attempt():
        agent = create_deep_agent(
            model, tools=[pay], capabilities=[harness.CodeMode()], durable=True
        )
        return agent.run("go", run_id="r")

    with pytest.raises(Crash):
        await attempt()
    assert results(await attempt())[-1] == ["paid a2", "paid b2"]
    assert sorted(paid) == ["a", "a2", "b", "b2"]


async def test_tools_that_are_loaded_on_demand():
    ping = counter()
    options = using(Capability(id="net", description="Net.", tools=[ping], defer_loading=True))
    result = await crash_and_resume(
        [Call("load_capability", id="net"), Call("ping")], lambda: options
    )
    assert (ping.calls, results(result)[-1]) == (1, "pong 1")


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


@dataclass
class Nameless(AbstractCapability):
    @durable_operation("work")
    async def work(self, ctx: RunContext) -> None: ...


class Live(AbstractCapability):
    def durable_unsupported_reason(self, spec):
        return "it holds a live session; use the hosted one."


def opaque() -> asyncio.Lock: ...


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        (using(Nameless()), "id='...'"),
        (using(Live()), "use the hosted one"),
        ({"output_type": opaque}, "return annotation"),
    ],
)
def test_what_cannot_be_replayed_is_refused_up_front(options, fix):
    with pytest.raises(ValueError, match=fix):
        create_deep_agent("test", durable=True, **options)


@pytest.mark.parametrize("capability", [Nameless(id="late"), Live()])
async def test_what_is_added_to_a_run_is_refused_before_any_request(capability):
    model = ScriptedModel(["done"])
    with pytest.raises(NotReplayable):
        await create_deep_agent(model, durable=True).run("go", capabilities=[capability])
    assert model.played == []


async def test_a_result_that_cannot_be_recorded_is_not_fetched_twice():
    calls = []

    def fetch():
        calls.append(1)
        return object()

    agent = create_deep_agent(ScriptedModel([Call("fetch"), "done"]), tools=[fetch], durable=True)
    with pytest.raises(NotReplayable, match="Return text"):
        await agent.run("go", run_id="r")
    assert "outcome is unknown" in results(await agent.run("go", run_id="r"))[0]
    assert calls == [1]
