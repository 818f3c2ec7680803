"""Lists and objects that a model sends as strings of JSON."""

import json
from typing import Any

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, Tool
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from backstay import Approvals, Durable, PatchToolCallsCapability, RunPaused, Store
from backstay.guards import ToolGuard
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import Crash, crash_once, results, returns


class Line(BaseModel):
    sizes: list[int]
    note: str = ""


def order(
    lines: list[Line] | None = None,
    by_shop: dict[str, Line] | None = None,
    pair: tuple[str, list[int]] | None = None,
    either: list[int] | str = "",
    anything: Any = None,
) -> str:
    return repr(lines or by_shop or pair or either or anything)


def agent_for(script, *capabilities, **options):
    capabilities = [PatchToolCallsCapability(), *capabilities]
    return Agent(ScriptedModel(script), capabilities=capabilities, retries=9, **options)


LINE = {"sizes": [1], "note": "[2]"}


@pytest.mark.parametrize(
    ("args", "taken"),
    [
        ({"lines": " \n" + json.dumps([LINE])}, [Line(**LINE)]),
        ({"lines": [json.dumps(LINE)]}, [Line(**LINE)]),
        ({"lines": json.dumps([LINE | {"sizes": "[1]"}])}, [Line(**LINE)]),
        ({"by_shop": {"a": json.dumps(LINE)}}, {"a": Line(**LINE)}),
        ({"pair": ["[1]", "[1]"]}, ("[1]", [1])),
        ({"either": "[1]"}, "[1]"),
        ({"anything": '{"a": "[1]"}'}, '{"a": "[1]"}'),
    ],
)
@pytest.mark.parametrize("form", [dict, json.dumps])
async def test_json_is_parsed_only_where_no_string_is_taken(args, taken, form):
    def answer(messages, info):
        is_first = len(messages) == 1
        return ModelResponse([ToolCallPart("order", form(args)) if is_first else TextPart("done")])

    agent = Agent(FunctionModel(answer), tools=[order], capabilities=[PatchToolCallsCapability()])
    result = await agent.run("go")
    assert results(result) == [repr(taken)]
    assert result.all_messages()[1].parts[0].args == form(args)


async def test_what_is_not_the_json_that_is_wanted_goes_back_to_the_model():
    texts = ["[{", json.dumps(LINE), "[" * 150 + "]" * 150, "[" * 100_000, '["\\ud800"]']
    script = [*(Call("order", lines=text) for text in texts), "done"]
    result = await agent_for(script, tools=[order]).run("go")
    assert all("valid" in str(it) and "'lines'" in str(it) for it in results(result))


async def test_an_output_is_taken_too():
    agent = agent_for([Call("final_result", sizes="[1, 2]")], output_type=Line)
    assert (await agent.run("go")).output == Line(sizes=[1, 2])


def paying(paid):
    """A tool that checks nothing itself, like one of an MCP server."""
    schema = {"type": "object", "properties": {"ids": {"type": ["array", "null"]}}}
    return Tool.from_schema(lambda ids: paid.append(ids) or "paid", "pay", "", schema)


async def test_guards_see_the_list_and_the_call_is_made_once(tmp_path):
    paid, judged, store = [], [], Store(tmp_path / "runs.db")
    script = [Call("pay", ids="[7]"), crash_once("done")]

    def run(tools):
        guard = ToolGuard(lambda tool, args: judged.append(args) or True)
        rules = [Approvals(["pay"]), guard] if tools else []
        return agent_for(script, *rules, Durable(store), tools=tools).run("go", run_id="r")

    with pytest.raises(RunPaused) as paused:
        await run([paying(paid)])
    await store.approve(paused.value.requests[0].id, by="ann")
    with pytest.raises(Crash):
        await run([paying(paid)])
    assert results(await run([])) == ["paid"]  # even once the tool and its schema are gone
    assert (paid, judged[0]) == ([[7]], {"ids": [7]})


async def test_steps_that_were_recorded_without_this_replay_as_they_went(tmp_path):
    paid, durable = [], Durable(tmp_path / "runs.db")
    as_text = [Call("pay", ids="[7]"), Call("order", lines="[]"), Call("final_result", sizes="[1]")]
    script = [*as_text, Call("pay", ids="[8]"), crash_once(Call("final_result", sizes="[2]"))]
    options = {"tools": [paying(paid), order], "output_type": Line}
    before = Agent(ScriptedModel(script), capabilities=[durable], retries=9, **options)
    with pytest.raises(Crash):
        await before.run("go", run_id="r")
    result = await agent_for(script, durable, **options).run("go", run_id="r")
    assert (result.output.sizes, paid) == ([2], ["[7]", "[8]"])
    assert [it.outcome for it in returns(result)][:3] == ["success", "retried", "retried"]
