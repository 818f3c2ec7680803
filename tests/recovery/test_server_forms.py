"""Names, refusals, finish reasons and broken bodies, in the forms that real servers send."""

import asyncio
import json
import re

import pytest
from pydantic_ai import BinaryContent, Tool
from pydantic_ai.exceptions import ContentFilterError, ModelHTTPError
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from backstay import Approvals, CostTracking, Price, RunPaused, create_deep_agent
from backstay.core import limits
from backstay.testing import Call
from tests.recovery.support import ANSWER, after_payments, by_events, by_run, paying, said
from tests.support.helpers import backstay
from tests.support.provider import Fault

BOTH_WAYS = pytest.mark.parametrize("way", [by_run, by_events])
SSE = {"content-type": "text/event-stream"}
BASE = {"id": "r", "created": 1, "model": "gpt-4o"}


def error(status, message, **more):
    return Fault(status, body={"error": {"message": message, **more}})


def event(text, reason=None):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": reason}
    return (
        f"data: {json.dumps({**BASE, 'object': 'chat.completion.chunk', 'choices': [choice]})}\n\n"
    )


def names_in(body):
    calls = [call for message in body["messages"] for call in message.get("tool_calls", ())]
    return [each["function"]["name"] for each in (*calls, *body["tools"])]


def strict(body):
    return not all(re.fullmatch(r"[\w-]{1,64}", name) for name in names_in(body)) and Fault(400)


def call_lookup(body):
    return Call(next(name for name in names_in(body) if "lookup" in name))


@BOTH_WAYS
@pytest.mark.parametrize("name", ["multi_tool_use.parallel", "pay<|channel|>commentary", ""])
async def test_a_made_up_tool_name_is_not_sent_back(provider, name, way):
    agent, _ = paying(provider, "openai")
    provider.script, provider.fault_for = [Call(name), ANSWER], strict
    assert (await way(agent), provider.refusals) == (ANSWER, [])


@BOTH_WAYS
async def test_a_tool_with_a_dot_in_its_name_is_called_and_replayed(provider, way):
    made = []
    tool = Tool(lambda: made.append(1) or "Found.", name="crm.lookup")
    provider.script, provider.fault_for = [call_lookup, ANSWER], strict
    agent = create_deep_agent(provider.model("openai"), tools=[tool], durable=True)
    assert ([await way(agent), await way(agent)], made) == ([ANSWER] * 2, [1])


async def test_approvals_know_a_renamed_tool_by_its_own_name(provider):
    provider.script = [call_lookup]
    agent = create_deep_agent(
        provider.model("openai"),
        tools=[Tool(lambda: "Found.", name="crm.lookup")],
        capabilities=[Approvals(["crm.*"])],
        durable=True,
    )
    with pytest.raises(RunPaused):
        await by_run(agent)


FLAGGED = 'Your input was flagged for "violence".'
LATE_REFUSAL = event("So") + f"data: {json.dumps({'error': {'message': FLAGGED}})}\n\n"


@pytest.mark.parametrize(
    ("way", "fault"),
    [
        (by_run, error(400, "Filtered.", code="content_filter")),
        (by_events, error(400, "Invalid prompt.", code="invalid_prompt")),
        (by_run, error(403, FLAGGED)),
    ],
)
async def test_a_result_that_is_refused_with_an_http_error_is_left_out(provider, way, fault):
    agent, paid = paying(provider, "openai", cost_tracking=(cost := CostTracking(5)))
    provider.fault_for = lambda body: "Paid 1" in str(body) and fault
    spent = set()
    for _ in range(2):
        with pytest.raises(ContentFilterError, match=fault.body["error"]["message"]):
            await way(agent)
        spent.add(cost.total_usd)
    assert (await way(agent), paid, len(spent)) == (ANSWER, [0, 1], 1)


@BOTH_WAYS
async def test_a_result_is_left_out_on_resume_only_if_that_cures_a_rejection(provider, way):
    agent, paid = paying(provider, "openai", steps=3)
    provider.fault_for = lambda body: len(paid) == 1 and error(400, "Unknown setting.")
    for _ in range(2):
        with pytest.raises(ModelHTTPError, match="Unknown setting"):
            await way(agent)
    provider.fault_for = lambda body: "Paid 1" in str(body) and error(400, "Nein.")
    with pytest.raises(ModelHTTPError, match="Nein"):
        await way(agent)
    assert ([await way(agent), await way(agent)], paid) == ([ANSWER] * 2, [0, 1, 2])
    sent = str(provider.exchanges[-1].body)
    assert re.findall(r"Paid \d|is left out", sent) == ["Paid 0", "is left out", "Paid 2"]
    replayed = await agent.run("go", run_id="r")
    assert "Paid 1" not in str(replayed.all_messages())


async def test_a_refusal_inside_a_stream_is_a_refusal(provider):
    agent, _ = paying(provider, "openai")
    after_payments(provider, *[Fault(200, SSE, LATE_REFUSAL)] * 2)
    with pytest.raises(ContentFilterError, match="flagged"):
        await by_events(agent)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [error(403, FLAGGED), error(400, "Nein.")])
def test_a_chat_goes_on_after_a_message_that_is_rejected(provider, tmp_path, fault):
    provider.script = ["Fine."] * 3
    provider.fault_for = lambda body: "taboo" in str(body) and fault
    chat = backstay("chat", stdin="taboo\nhello\n", env=provider.env(), cwd=tmp_path)
    assert (chat.returncode, chat.stdout, "API key" in chat.stderr) == (0, "Fine.\n", False)


@pytest.mark.parametrize(
    ("kind", "shown"), [("text/plain", "café"), ("application/json", "left out")]
)
async def test_a_text_file_that_is_not_utf_8_does_not_end_the_run(provider, kind, shown):
    tool = Tool(lambda: BinaryContent(b"un caf\xe9 noir", media_type=kind), name="menu")
    provider.script = [Call("menu"), ANSWER]
    assert await by_run(create_deep_agent(provider.model("openai"), tools=[tool])) == ANSWER
    assert shown in str(provider.exchanges[-1].body)


@BOTH_WAYS
@pytest.mark.parametrize(
    ("reason", "answer"),
    [
        *((why, ANSWER) for why in ("error", "abort", "insufficient_system_resource", "sensitive")),
        ("model_length", f"So: {ANSWER}"),
        ("eos_token", "So: "),
    ],
)
async def test_a_servers_own_finish_reason_is_understood(provider, way, reason, answer):
    choice = {"index": 0, "message": {"role": "assistant", "content": "So: "}}
    whole = {**BASE, "object": "chat.completion", "choices": [{**choice, "finish_reason": reason}]}
    provider.script = [ANSWER]
    provider.faults.append(
        Fault(200, body=whole) if way is by_run else Fault(200, SSE, event("So: ", reason))
    )
    assert await way(create_deep_agent(provider.model("openai"))) == answer


@BOTH_WAYS
async def test_a_blank_answer_is_not_done(provider, way):
    agent, _ = paying(provider, "openai")
    after_payments(provider, said(" \n"))
    assert [await way(agent), await way(agent)] == [ANSWER] * 2


@pytest.mark.parametrize(
    ("way", "fault"),
    [
        (by_events, Fault(200, SSE, 'data: {"id":"r","choi\n\n')),
        (by_events, Fault(200, SSE, event("So") + 'data: {"id":"r","choi\n\n')),
        (by_run, Fault(200, body='{"id":"r","choi')),
        (by_run, Fault(200, body=" ")),
        (by_run, Fault(200, {"content-type": "text/plain"}, " ")),
    ],
)
async def test_a_body_that_breaks_off_is_asked_for_again(provider, way, fault):
    provider.script = [ANSWER]
    provider.faults.append(fault)
    assert await way(create_deep_agent(provider.model("openai"))) == ANSWER


async def test_empty_deltas_do_not_keep_a_stream_alive(monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.2)
    asked = []

    async def stream(messages, info):
        asked.append(1)
        if len(asked) > 1:
            yield ANSWER
            return
        yield {0: DeltaToolCall("ls", "", tool_call_id="a")}
        while True:
            await asyncio.sleep(0.02)
            yield {0: DeltaToolCall(json_args="")}

    agent = create_deep_agent(FunctionModel(stream_function=stream))
    assert await asyncio.wait_for(by_events(agent), 10) == ANSWER


GROQ = (
    "`max_tokens` must be less than or equal to `4096`, the maximum value for `max_tokens` is less "
    "than the `context_window` for this model"
)


@pytest.mark.parametrize(
    ("fault", "requests"),
    [
        (error(400, "The maximum tokens you requested exceeds the model limit of 4096."), 4),
        (error(400, GROQ), 4),
        (error(402, "More credits, or fewer max_tokens. You can only afford 4096."), 6),
        (error(400, "Bad request"), 6),
    ],
)
async def test_a_max_tokens_that_the_budget_chose_is_lowered(provider, fault, requests):
    cost = CostTracking(50, prices={"gpt-4o": Price(3, 15)})
    agent, _ = paying(provider, "openai", cost_tracking=cost)
    provider.fault_for = lambda body: body["max_completion_tokens"] > 4_096 and fault
    assert (await by_run(agent), len(provider.exchanges)) == (ANSWER, requests)
    assert provider.exchanges[-1].body["max_completion_tokens"] == 4_096
