"""`PatchToolCallsCapability`, against the strict server."""

import asyncio
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, Tool
from pydantic_ai.messages import (
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from backstay import DeepAgentDeps, PatchToolCallsCapability, create_deep_agent
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import drain, public_data, results, returns
from tests.support.recorded import Recording

IDS = st.sampled_from(["a", "b", "c", "", "functions.x:0", "x" * 60])
START = ModelRequest([UserPromptPart("start")])


def calls(*ids):
    return ModelResponse([ToolCallPart("act", {"n": n}, call_id) for n, call_id in enumerate(ids)])


def answers(*pairs):
    return ModelRequest([ToolReturnPart("act", content, call_id) for call_id, content in pairs])


def pairs_in(messages):
    made = [part for m in messages for part in m.parts if isinstance(part, ToolCallPart)]
    answered = {part.tool_call_id: part for part in returns(messages)}
    return [
        (a.content if (a := answered[c.tool_call_id]).outcome == "success" else None) for c in made
    ]


async def go_on(model, history):
    def act(n: int):
        raise AssertionError("an old call was run")

    agent = Agent(model, tools=[act], capabilities=[PatchToolCallsCapability()])
    return (await agent.run("go on", message_history=history)).all_messages()


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(st.booleans(), st.lists(st.none() | IDS, min_size=1, max_size=3)), max_size=7
    )
)
def test_any_history_is_accepted_and_keeps_every_result(provider, protocol, shape):
    history, real = [START], []
    for is_response, items in shape:
        if is_response:
            parts = [TextPart("hm") if i is None else ToolCallPart("act", {}, i) for i in items]
        else:
            parts = [
                UserPromptPart("and")
                if i is None
                else ToolReturnPart("act", f"r{len(real) + n}.", i)
                for n, i in enumerate(items)
            ]
            real += [part.content for part in parts]
        history.append((ModelResponse if is_response else ModelRequest)(parts))
    before = repr(history)
    provider.script, provider.exchanges = ["ok"], []
    asyncio.run(go_on(provider.model(protocol), history))
    sent = json.dumps(provider.exchanges[0].body)
    assert [text for text in real if text not in sent] == []
    assert repr(history) == before


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([calls("a")], [None]),
        ([calls("a", "b"), answers(("b", "B"))], [None, "B"]),
        ([calls("a"), answers(("a", "A"), ("a", "A"))], ["A"]),
        ([calls("a"), calls("b"), answers(("b", "B"), ("a", "A"))], ["A", "B"]),
        ([answers(("a", "A")), calls("a")], ["A"]),
        ([calls("a"), answers(("a", "1")), calls("a"), answers(("a", "2"))], ["1", "2"]),
        ([calls("a"), answers(("a", "1")), calls("a"), answers(("a", "1"))], ["1", "1"]),
        ([calls("a"), START, calls("a"), answers(("a", "2"))], [None, "2"]),
        ([calls("a", "a"), answers(("a", "1"), ("a", "2"))], ["1", "2"]),
    ],
)
async def test_each_result_goes_to_its_own_call(history, expected):
    messages = await go_on(ScriptedModel(["ok"]), [START, *history])
    assert (pairs_in(messages), len(returns(messages))) == (expected, len(expected))


@pytest.mark.parametrize("durable", [False, True])
async def test_a_model_that_reuses_ids(provider, protocol, durable):
    def double(n: int) -> int:
        return 2 * n

    provider.script = [[Call("double", n=1), Call("double", n=2)], [Call("double", n=3)], "ok"]
    for call in (*provider.script[0], *provider.script[1]):
        call.id = "same"
    agent = create_deep_agent(provider.model(protocol), tools=[double], durable=durable)
    assert pairs_in((await agent.run("go")).all_messages()) == [2, 4, 6]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_that_was_cut_off_is_not_run(provider, protocol, stream):
    cut = Call("write", file_path="big", content="x" * 4000, more="y")
    provider.script = [[Call("write", file_path="small", content="x"), cut], "ok"]
    agent, deps = create_deep_agent(provider.model(protocol)), DeepAgentDeps()
    options = {"event_stream_handler": drain} if stream else {}
    result = await agent.run("go", deps=deps, model_settings={"max_tokens": 300}, **options)
    assert "reached the output limit" in results(result)[1]
    assert (list(deps.backend.files), provider.refusals) == (["small"], [])


async def test_an_answer_that_was_cut_off_is_asked_for_again(provider, protocol):
    class Report(BaseModel):
        title: str
        body: str = ""

    provider.script = [Call("final_result", title="t", body=body) for body in ("x" * 4000, "short")]
    agent = create_deep_agent(provider.model(protocol), output_type=Report)
    assert (await agent.run("go", model_settings={"max_tokens": 300})).output.body == "short"


async def test_calls_that_await_approval_are_left_alone(provider):
    def pay() -> str:
        return "paid"

    provider.script = [[Call("pay"), Call("ls")], "ok"]
    agent = create_deep_agent(
        provider.model(),
        tools=[Tool(pay, requires_approval=True)],
        output_type=[str, DeferredToolRequests],
    )
    paused = await agent.run("go")
    approved = DeferredToolResults(approvals={paused.output.approvals[0].tool_call_id: True})
    result = await agent.run(message_history=paused.all_messages(), deferred_tool_results=approved)
    assert pairs_in(result.all_messages()) == ["paid", "The folder is empty."]


@pytest.mark.slow
@pytest.mark.parametrize("every", [4, pytest.param(1, marks=pytest.mark.exhaustive)])
async def test_recorded_conversations_with_reused_ids_pass_and_none_is_stopped(provider, every):
    model = provider.model()
    for run in public_data("runs-airline")[::every]:
        recording = Recording.of(run["turns"], recorded_ids=True)
        provider.play(recording.script)
        history = await recording.converse(create_deep_agent(model, tools=recording.tools()))
        assert (provider.refusals, provider.served) == ([], list(range(len(recording.script))))
        assert pairs_in(history) == list(recording.results.values())
