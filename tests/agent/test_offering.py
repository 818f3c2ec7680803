"""Which of our tools a run is offered."""

from dataclasses import dataclass, field

import pytest
from pydantic_ai.capabilities import AbstractCapability

from backstay import (
    DeepAgentDeps,
    LocalBackend,
    Planning,
    StateBackend,
    SubAgents,
    create_deep_agent,
)
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import results

pytestmark = pytest.mark.anyio


@dataclass
class Offers(AbstractCapability):
    seen: list = field(default_factory=list)

    async def prepare_tools(self, ctx, tool_defs):
        self.seen.append({tool.name: tool.capability_id for tool in tool_defs})
        return tool_defs


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize(
    ("built_with", "run_with", "todo"),
    [
        ({}, [], "todo"),
        ({}, [Planning(), SubAgents(max_depth=1)], "todo"),
        ({"planning": False}, [Planning()], "todo"),
        ({"capabilities": [Planning()]}, [Planning()], "todo"),
        ({"planning": False, "capabilities": [Planning().prefix_tools("my")]}, [], "my_todo"),
    ],
)
async def test_each_tool_is_offered_once_by_its_own_capability(durable, built_with, run_with, todo):
    script = [Call(todo, steps=[]), Call("write", file_path="note.txt", content="hi"), "ok"]
    agent = create_deep_agent(ScriptedModel(script), durable=durable, **built_with)
    result = await agent.run("go", capabilities=[offers := Offers(), *run_with])
    assert results(result) == ["0 of 0 steps done.", "Wrote 2 bytes to note.txt"]
    names = ["ls", "read", "glob", "grep", "write", "edit", "delete", "move"]
    files = dict.fromkeys(names, "backstay_files")
    assert offers.seen == [{**files, todo: "backstay_planning", "task": "backstay_subagents"}] * 3


async def test_the_tools_follow_the_backend_of_each_run(tmp_path):
    agent = create_deep_agent(ScriptedModel(["ok"]), capabilities=[offers := Offers()])
    for backend in (StateBackend(), LocalBackend(tmp_path, commands=True), StateBackend()):
        await agent.run("go", deps=DeepAgentDeps(backend))
    assert ["execute" in tools for tools in offers.seen] == [False, True, False]
