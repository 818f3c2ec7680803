"""Servers whose window is smaller than we took it to be, and that say so in any words, or none."""

import json

import pytest
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.exceptions import ModelHTTPError

from backstay import (
    ContextManagerCapability,
    ContextOverflow,
    CostTracking,
    DeepAgentDeps,
    Price,
    StateBackend,
    create_deep_agent,
)
from backstay.core import limits
from backstay.testing import Call
from tests.support import wire
from tests.support.helpers import backstay, drain, results
from tests.support.provider import Fault

WINDOW = 8_192
LLAMA_CPP = "request (9000 tokens) exceeds the available context size (8192 tokens)"
LM_STUDIO = (
    "Trying to keep 9000 tokens. The model is loaded with context length of only 8192 tokens"
)
SGLANG = "The input (9000 tokens) is longer than the model's context length (8192 tokens)."
RATE = "Request too large for gpt-4o on tokens per min (TPM): Limit 8192, Requested 9000."
REFUSALS = {
    "llama.cpp": Fault(400, body={"error": {"message": LLAMA_CPP, "n_ctx": 8192}}),
    "LM Studio": Fault(400, body={"error": LM_STUDIO}),
    "SGLang": Fault(400, body={"message": SGLANG}),
    "Ollama": Fault(500, body={"error": "prompt too long; exceeded max context length by 9"}),
    "a proxy": Fault(413, body="<html><h1>413 Request Entity Too Large</h1></html>"),
    "a rate": Fault(429, body={"error": {"message": RATE, "code": "rate_limit_exceeded"}}),
    "no words": Fault(400, body={"error": {"message": "Anfrage abgelehnt"}}),
    "a crash": Fault(500),
}
LINES = "".join(f"line {n}: {n * 7919 % 10007} words and more words\n" for n in range(600))


def size(body):
    return sum(map(wire.tokens, wire.OpenAI.blocks(body)))


def page(n: int) -> str:
    return f"page {n}\n{LINES[:5_000]}"


def paging(provider, steps=14, **options):
    provider.script = [*(Call("page", n=n) for n in range(steps)), "done"]
    return create_deep_agent(provider.model("openai", name="local"), tools=[page], **options)


@pytest.mark.parametrize("server", REFUSALS)
async def test_an_overflow_is_known_in_any_words(provider, server, monkeypatch):
    monkeypatch.setattr(limits, "FIRST_RETRY_SECONDS", 0)
    provider.fault_for = lambda body: size(body) > WINDOW and REFUSALS[server]
    agent = paging(provider, durable=True)
    handler = drain if len(server) % 2 else None
    first = await agent.run("go", run_id="r", event_stream_handler=handler)
    refused = {size(e.body) for e in provider.exchanges if e.usage is None}
    assert (provider.served, 1 <= len(refused) <= 2) == (list(range(15)), True)
    sent = len(provider.exchanges)
    again = await agent.run("go", run_id="r")
    assert (results(again), len(provider.exchanges)) == (results(first), sent)


async def test_one_refusal_for_another_reason_does_not_narrow_the_window_for_good(provider):
    agent = paging(provider)
    provider.faults.extend([None] * 3 + [Fault(400)])
    await agent.run("go")
    assert size(provider.exchanges[-1].body) > 15_000


async def test_a_refusal_that_no_smaller_request_cures_is_reported_as_it_was(provider):
    agent = paging(provider)
    provider.fault_for = lambda body: len(provider.served) > 5 and Fault(400)
    with pytest.raises(ModelHTTPError, match="try later"):
        await agent.run("go")
    assert len(provider.exchanges) <= 8 + 2 * limits.GUESSED_OVERFLOWS


THROTTLES = [
    Fault(503, body={"message": "Too many tokens, please wait before trying again."}),
    Fault(
        200,
        {"content-type": "text/event-stream"},
        'data: {"error": {"message": "Rate limit reached: tokens limit per minute"}}\n\n',
    ),
    Fault(502),
]


@pytest.mark.parametrize("fault", THROTTLES)
async def test_a_passing_error_is_no_overflow(provider, fault, monkeypatch):
    monkeypatch.setattr(limits, "FIRST_RETRY_SECONDS", 0)
    provider.faults.extend([None, None, fault, fault, None, fault])
    await paging(provider, 5).run("go", event_stream_handler=drain)
    sizes = [size(exchange.body) for exchange in provider.exchanges]
    assert sizes == sorted(sizes)


@pytest.mark.parametrize(
    "fault",
    [Fault(429), Fault(503), Fault(424), Fault("drop"), Fault("said", reason="length")],
    ids=lambda fault: str(fault.kind),
)
async def test_a_smaller_request_is_tried_last_and_not_remembered(provider, fault, monkeypatch):
    monkeypatch.setattr(limits, "FIRST_RETRY_SECONDS", 0)
    monkeypatch.setattr(limits, "MODEL_ATTEMPTS", 2)
    provider.fault_for = lambda body: len(provider.served) < 7 and size(body) > 5_000 and fault
    agent = paging(provider, 11, durable=True)
    first = await agent.run("go", run_id="r")
    sent = len(provider.exchanges)
    assert size(provider.exchanges[-1].body) > 7_000
    again = await agent.run("go", run_id="r")
    assert (results(again), len(provider.exchanges)) == (results(first), sent)


async def test_a_fallback_gets_the_whole_history_after_an_outage(provider, monkeypatch):
    monkeypatch.setattr(limits, "MODEL_ATTEMPTS", 1)
    provider.fault_for = lambda body: body["model"] == "local" and Fault(503)
    await paging(provider, 4, capabilities=[ModelFallback(provider.model("openai"))]).run("go")
    assert "folded" not in json.dumps(provider.exchanges[-1].body["messages"][1:])


def counting(provider, count):
    """The server reports `count(size)` as the input, and so do its bills."""
    answer = provider.answer

    def counted(protocol, body):
        reply, fault = answer(protocol, body)
        reply.usage = wire.Usage(count(reply.usage.input), 0, 0, reply.usage.output)
        return reply, fault

    provider.answer = counted


@pytest.mark.parametrize("handler", [None, drain])
@pytest.mark.parametrize("read", [4_096, 3_900])
async def test_a_response_to_a_truncated_request_does_not_count(provider, handler, read):
    def turn(body):
        return (
            Call("big") if len(provider.served) == 1 else "blind" if size(body) > 4_096 else "seen"
        )

    def big() -> str:
        return LINES * 2

    provider.script = [turn] * 9
    counting(provider, lambda size: read if size > 4_096 else size)
    agent = create_deep_agent(provider.model("openai", name="local"), tools=[big], durable=True)
    for _ in range(2):
        assert (await agent.run("go", run_id="r", event_stream_handler=handler)).output == "seen"
    assert len(provider.exchanges) == 3


@pytest.mark.parametrize("window", [6_000, 7_000])
async def test_a_count_that_stands_still_is_truncation(provider, window):
    counting(provider, lambda size: min(size, window))
    await paging(provider, 9).run("go")
    assert size(provider.exchanges[-1].body) <= window


async def test_a_server_that_reads_too_little_is_named_and_can_be_mended(provider):
    provider.script, most = ["blind", "seen"], [2_048]
    counting(provider, lambda size: min(size, most[0]))
    model = provider.model("openai", name="local")
    agent = create_deep_agent(model, instructions=LINES, durable=True)
    with pytest.raises(ContextOverflow, match="read only 2,048 of"):
        await agent.run("go", run_id="r")
    most[0] = 100_000
    assert (await agent.run("go", run_id="r")).output == "seen"


@pytest.mark.parametrize(
    "count", [lambda size: 2_000, lambda size: min(size, 1_400), lambda size: size * 6 // 10]
)
async def test_a_server_that_only_counts_oddly_is_believed(provider, count):
    counting(provider, count)
    await paging(provider, 8).run("go")
    assert provider.served == list(range(9))
    assert "page 0" in json.dumps(provider.exchanges[-1].body)


async def test_pages_results_and_answers_scale_to_the_window(provider):
    provider.window = 4_096
    provider.script = [Call("read", file_path="a"), Call("page", n=0), "done"]
    prices = {"local": Price(1, 1)}
    agent = create_deep_agent(
        provider.model("openai", name="local"),
        tools=[page],
        context_manager=ContextManagerCapability(4_096),
        cost_tracking=CostTracking(5, prices=prices),
    )
    await agent.run("go", deps=DeepAgentDeps(StateBackend({"a": LINES})))
    read, evicted = (e.body["messages"][-1]["content"] for e in provider.exchanges[1:])
    assert ("Continue with offset" in read, "left out" in read, "left out" in evicted) == (
        True,
        False,
        True,
    )
    assert all(size(e.body) + e.body["max_completion_tokens"] <= 4_096 for e in provider.exchanges)


async def test_a_server_that_counts_max_tokens_against_its_window(provider):
    said = "This model's maximum context length is 8192 tokens. However, you requested more."
    fault = Fault(400, body={"message": said})
    provider.fault_for = lambda body: size(body) + body["max_completion_tokens"] > WINDOW and fault
    await paging(provider, 2, cost_tracking=CostTracking(5, prices={"local": Price(1, 1)})).run(
        "go"
    )
    assert provider.served == [0, 1, 2]
    assert len(provider.exchanges) == 4


@pytest.mark.slow
def test_the_command_takes_a_window_and_keeps_it(provider, tmp_path):
    (tmp_path / "a").write_text(LINES)
    provider.window, provider.script = 4_096, [Call("read", file_path="a"), "done"]
    provider.faults.append(Fault(401))
    options = {"env": provider.env("openai"), "cwd": tmp_path}
    backstay("run", "go", "-m", "openai-chat:local", "--context-window", "4096", **options)
    assert (backstay("resume", **options).stdout, provider.refusals) == ("done\n", [])
