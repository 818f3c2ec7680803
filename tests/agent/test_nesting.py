"""Calls and results that are nested too deeply for pydantic do not end a run."""

import json
from dataclasses import dataclass
from typing import Any

import pytest
from pydantic import BaseModel, Field
from pydantic_ai.messages import ToolCallPart, ToolReturn

from backstay import Durable, Store, create_deep_agent
from backstay.guards import OutputGuard, Redact
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import drain

STACKS = {
    "plain": (False, []),
    "durable": (True, []),
    "redacted": (True, [Redact(key="k")]),
    "guarded": (True, [OutputGuard(lambda output: True)]),
}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


class Page(BaseModel):
    body: Any
    unsent: Any = Field("private", exclude=True)


@dataclass(slots=True)
class Row:
    body: Any


@pytest.mark.parametrize("handler", [None, drain], ids=["whole", "streamed"])
@pytest.mark.parametrize("stack", STACKS)
async def test_the_run_goes_on_and_replays(stack, handler, tmp_path):
    taken = []

    def take(a: Any) -> str:
        taken.append(a)
        return "taken"

    def give(depth: int) -> Any:
        loop = []
        loop += [loop, loop]
        return nested(depth) if depth else loop

    is_durable, guards = STACKS[stack]
    deep = [ToolCallPart("take", nested(300)), ToolCallPart("take", json.dumps(nested(300)))]
    model = ScriptedModel(
        [
            [*deep, Call("take", **nested(100)), Call("give", depth=300), Call("give", depth=0)],
            Call("final_result", response=nested(300)),
            Call("final_result", response={"a": 1}),
        ]
    )
    agent = create_deep_agent(
        model,
        tools=[take, give],
        output_type=dict[str, Any],
        capabilities=guards,
        durable=is_durable and Durable(Store(tmp_path / "runs.db")),
    )
    for _ in range(1 + is_durable):
        result = await agent.run("go", run_id="r", event_stream_handler=handler)
        said = [str(part.content) for part in result.all_messages()[2].parts]
        assert all("nested over 100 levels" in text for text in said[:2])
        assert said[2:4] == ["taken", json.dumps(nested(300))]
        assert "nested too deeply" in said[4]
        assert result.output == {"a": 1}
        assert result.all_messages_json()
    assert (taken, model.played) == ([nested(99)], [0, 1, 2])


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize(
    ("result", "shown"),
    [
        (ToolReturn(nested(300)), json.dumps(nested(300))),
        (Page(body=nested(150)), json.dumps({"body": nested(150)})),
        ([Page(body=nested(300))], "nested too deeply"),
        (ToolReturn(Row(nested(300))), "nested too deeply"),
    ],
    ids=["ToolReturn", "model", "deeper model", "dataclass"],
)
async def test_so_it_does_with_a_result_inside_an_object(stack, result, shown, tmp_path):
    def give() -> Any:
        return result

    is_durable, guards = STACKS[stack]
    agent = create_deep_agent(
        ScriptedModel([Call("give"), "done"]),
        tools=[give],
        capabilities=guards,
        durable=is_durable and Durable(Store(tmp_path / "runs.db")),
    )
    for _ in range(1 + is_durable):
        ran = await agent.run("go", run_id="r")
        assert shown in ran.all_messages()[2].parts[0].content
        assert ran.all_messages_json()
