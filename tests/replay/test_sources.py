"""`Durable` records tools wherever they come from."""

import asyncio
import sys
from dataclasses import dataclass

import pytest
from pydantic_ai import BinaryImage, ToolDefinition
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
)
from pydantic_ai.toolsets import (
    AbstractToolset,
    CombinedToolset,
    FunctionToolset,
    ToolsetTool,
    WrapperToolset,
)
from pydantic_core import SchemaValidator, core_schema

from backstay import (
    create_deep_agent,
)
from backstay.testing import Call, ScriptedModel
from tests.replay.support import counter, crash_and_resume, using
from tests.support.helpers import ROOT, Crash, crash_once, results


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
