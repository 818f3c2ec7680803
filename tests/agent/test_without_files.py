"""`files=False`: what a provider receives from an agent that has no file tools."""

import json
import re

import pytest
from pydantic_ai import Agent, RunContext

from backstay import ContextManagerCapability, DeepAgentDeps, LocalBackend, create_deep_agent
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import results
from tests.support.wire import Thought

pytestmark = pytest.mark.anyio

BARE = {"files": False, "planning": False, "subagents": False}


def report(lines: int) -> str:
    return "".join(f"row {number} of {lines} is in order\n" for number in range(lines))


def tools_of(exchange):
    return [tool.get("function", tool)["name"] for tool in exchange.body.get("tools", ())]


def read_back(body):
    path = re.search(r"\.backstay/[\w-]+\.txt", json.dumps(body["messages"]))[0]
    return Call("grep", pattern="row 700 ", path=path)


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("tools", [[], [report]])
async def test_nothing_of_ours_is_sent(provider, tmp_path, durable, tools):
    model, sent = provider.model("openai"), []
    ours = create_deep_agent(model, tools=tools, durable=durable, **BARE)
    for agent in (ours, Agent(model, tools=tools)):
        provider.play([Call("report", lines=2)] * len(tools) + ["Hello."])
        await agent.run("Hi.", deps=DeepAgentDeps(LocalBackend(tmp_path, commands=True)))
        sent.append([(e.body["messages"], e.body.get("tools")) for e in provider.exchanges])
    assert sent[0] == sent[1]


@pytest.mark.parametrize("durable", [False, True])
async def test_the_readers_come_with_the_first_preview(provider, durable):
    provider.play([[Thought("Hm."), Call("report", lines=5_000)], read_back, "In order."])
    model = provider.model(name="claude-opus-5-5")  # which binds its thinking to the tools
    result = await create_deep_agent(model, tools=[report], durable=durable, **BARE).run("Check.")
    first, *later = map(tools_of, provider.exchanges)
    assert (first, [sorted(names) for names in later]) == (
        ["report"],
        [["grep", "read", "report"]] * 2,
    )
    assert "row 700 of 5000" in results(result)[-1]
    assert not provider.refusals


async def test_the_readers_come_with_the_first_fold(provider):
    provider.play([*(Call("report", lines=150 + step) for step in range(12)), "In order."])
    manager = ContextManagerCapability(context_window=10_000, keep_steps=1)
    await create_deep_agent(provider.model(), tools=[report], context_manager=manager, **BARE).run(
        "Go."
    )
    steps = [e for e in provider.exchanges if e.turn is not None]
    seen = {
        ("folded_steps" in json.dumps(e.body["messages"]), "read" in tools_of(e)) for e in steps
    }
    assert seen == {(False, False), (True, True)}


async def test_your_own_tools_keep_the_workspace_also_in_a_sub_agent(tmp_path):
    async def peek(ctx: RunContext) -> str:
        return await ctx.workspace.read_text("note.txt")

    (tmp_path / "note.txt").write_text("hi")
    child = [Call("peek"), lambda messages: messages[-1].parts[0].content]
    model = ScriptedModel(
        [Call("peek"), Call("task", prompt="Look."), "ok"], tasks={"Look.": child}
    )
    agent = create_deep_agent(model, tools=[peek], files=False, durable=True)
    assert results(await agent.run("Go.", workspace=LocalBackend(tmp_path))) == ["hi", "hi"]


def test_files_is_a_flag():
    with pytest.raises(TypeError, match="True or False"):
        create_deep_agent("test", files="false")
