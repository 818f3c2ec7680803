"""Whatever a provider or a model does, the run can be resumed, and its steps stand."""

import asyncio
from contextlib import suppress
from uuid import uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel
from pydantic_ai import Agent, ModelRetry, PromptedOutput
from pydantic_ai.exceptions import (
    AgentRunError,
    ContentFilterError,
    OutputTokenLimitExceeded,
    UnexpectedModelBehavior,
)
from pydantic_ai.messages import ModelResponseRejectedEvent, PartStartEvent

from backstay import CostTracking, Durable, Store, create_deep_agent
from backstay.core import limits
from backstay.guards import OutputGuard, Redact
from backstay.testing import Call, ScriptedModel
from tests.recovery.support import ANSWER, WAYS, after_payments, by_events, by_run, paying, said
from tests.support.provider import Fault, Provider

ENDINGS = {
    "refusal": ([said("", "refusal")], ContentFilterError),
    "refused midway": ([said("First", "refusal")] * 2, ContentFilterError),
    "only thinking": ([said("", "length")] * 2, OutputTokenLimitExceeded),
    "empty": ([said("")] * 6, UnexpectedModelBehavior),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("ending", ENDINGS)
async def test_a_bad_response_ends_a_run_once(provider, ending, way):
    agent, paid = paying(provider)
    faults, error = ENDINGS[ending]
    after_payments(provider, *faults)
    with pytest.raises(error) as failure:
        await way(agent)
    assert "{" not in str(failure.value)
    provider.fault_for = lambda body: None
    await Store().say("r", "Mind the hint.", by="me")
    assert (await way(agent), paid, provider.refusals) == (ANSWER, [0, 1], [])
    assert "Mind the hint." in str(provider.exchanges[-1].body)
    sent = len(provider.exchanges)
    assert (await way(agent), len(provider.exchanges)) == (ANSWER, sent)


async def test_a_plain_durable_agent_goes_on_too(provider, protocol):
    provider.script = [ANSWER]
    provider.faults.append(said("", "refusal"))
    agent = Agent(provider.model(protocol), capabilities=[Durable()])
    with pytest.raises(ContentFilterError):
        await by_run(agent)
    assert await by_run(agent) == ANSWER


async def test_a_result_that_is_refused_again_and_again_is_left_out(provider):
    agent, paid = paying(provider)
    provider.fault_for = lambda body: "Paid 1" in str(body) and said("", "refusal")
    for _ in range(2):
        with pytest.raises(ContentFilterError):
            await by_run(agent)
    assert (await by_run(agent), paid) == (ANSWER, [0, 1])


@pytest.mark.parametrize("way", WAYS)
async def test_used_up_tool_retries_are_renewed_and_no_sibling_runs_twice(way):
    made = []

    def pay() -> str:
        made.append("pay")
        return "paid"

    def flaky(n: int) -> str:
        made.append(n)
        raise ModelRetry("Not yet.")

    script = [Call("flaky", n=0), [Call("pay"), Call("flaky", n=1)], Call("flaky", n=2), "done"]
    agent = create_deep_agent(ScriptedModel(script), tools=[pay, flaky], retries=1, durable=True)
    with pytest.raises(UnexpectedModelBehavior, match="max retries"):
        await way(agent)
    assert await way(agent) == "done"
    assert sorted(map(str, made)) == ["0", "1", "2", "pay"]


class Plan(BaseModel):
    steps: int


@pytest.mark.parametrize("as_text", [False, True])
async def test_used_up_output_retries_are_renewed(as_text):
    def answer(steps):
        return f'{{"steps": "{steps}"}}' if as_text else Call("final_result", steps=steps)

    model = ScriptedModel([*map(answer, ["a", "b", "c", 3])])
    output = PromptedOutput(Plan) if as_text else Plan
    agent = create_deep_agent(model, output_type=output, retries=1, durable=True)
    with pytest.raises(UnexpectedModelBehavior):
        await by_run(agent)
    assert (await by_run(agent), model.played) == (Plan(steps=3), [0, 1, 2, 3])


@pytest.mark.parametrize("reason", ["length", "window"])
@pytest.mark.parametrize("way", [by_run, by_events])
@pytest.mark.parametrize("rest", [ANSWER[50:], ANSWER[25:], ANSWER], ids=["rest", "overlap", "all"])
async def test_the_rest_of_an_answer_is_asked_for_and_joined(provider, protocol, reason, way, rest):
    agent, _ = paying(provider, protocol)
    provider.script[-1] = rest
    after_payments(provider, said(ANSWER[:20], reason), said(ANSWER[20:50], reason))
    assert [await way(agent), await way(agent)] == [ANSWER] * 2
    assert (len(provider.exchanges), provider.refusals) == (5, [])


async def test_structured_text_is_joined_before_it_is_validated(provider):
    provider.script = ['s": 3}']
    provider.faults.append(said('{"step', "length"))
    agent = create_deep_agent(provider.model(), output_type=PromptedOutput(Plan))
    assert await by_run(agent) == Plan(steps=3)


@pytest.mark.parametrize("way", WAYS)
async def test_an_answer_that_never_ends_is_not_done(provider, way):
    agent, _ = paying(provider)
    parts = [said(f"Part {n}. ", "length") for n in range(limits.ANSWER_PARTS)]
    after_payments(provider, *parts)
    with pytest.raises(OutputTokenLimitExceeded, match="cut off"):
        await way(agent)
    provider.fault_for = lambda body: None
    assert (await way(agent)).startswith("Part 0. ")


async def test_a_guard_judges_the_joined_answer(provider):
    provider.script = ["den word.", "Fine."]
    provider.faults.append(said("The forbid", "length"))
    judged = []
    guard = OutputGuard(lambda text: judged.append(text) or True)
    agent = create_deep_agent(provider.model(), capabilities=[guard])
    assert await by_run(agent) == judged[-1] == "The forbidden word."


@pytest.mark.parametrize("kind", ["cut", "close", "error", "stall", "ping", "overload"])
@pytest.mark.parametrize("way", [by_run, by_events])
async def test_a_broken_stream_is_asked_for_again(provider, protocol, kind, way):
    agent, paid = paying(provider, protocol, durable=way is by_run, capabilities=[Redact()])
    after_payments(provider, Fault(kind))
    result = await way(agent)
    assert (result, paid, len(provider.exchanges)) == (ANSWER, [0, 1], 4)


async def test_a_listener_is_told_that_a_response_starts_again(provider):
    agent, _ = paying(provider, steps=0)
    provider.faults.extend([Fault("error"), Fault(529), Fault("cut")])
    seen = []

    async def listen(ctx, events):
        seen.extend([event async for event in events])

    result = await agent.run("go", event_stream_handler=listen)
    marks = [
        isinstance(e, PartStartEvent)
        for e in seen
        if isinstance(e, PartStartEvent | ModelResponseRejectedEvent)
    ]
    assert marks == [True, False, True, False, True]
    assert [message.kind for message in result.all_messages()] == ["request", "response"]


async def test_streamed_text_says_where_it_starts_again(provider):
    agent, _ = paying(provider, steps=0)
    provider.faults.append(Fault("error"))
    async with agent.run_stream("go") as result:
        text = "".join([piece async for piece in result.stream_text(delta=True)])
        assert await result.get_output() == ANSWER
    assert text.endswith(f"starts again.]\n\n{ANSWER}")


async def test_a_stream_that_keeps_breaking_is_given_up(provider):
    agent, _ = paying(provider, steps=0)
    provider.faults.extend([Fault("error")] * limits.MODEL_ATTEMPTS)
    with pytest.raises(AgentRunError, match="Overloaded"):
        await by_events(agent)
    assert await by_events(agent) == ANSWER


BEHAVIOURS = [
    *(None, Fault(400), Fault(401), Fault(402), Fault(413), Fault(429), Fault(500)),
    *map(Fault, ("drop", "cut", "close", "error", "overload")),
    *(said(text, why) for text in ("", "So") for why in ("refusal", "length", "window")),
    said(""),
]


@pytest.mark.parametrize("examples", [8, pytest.param(50, marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_one_resume_finishes_any_run_once_the_provider_is_healthy(tmp_path, examples):
    rows = st.tuples(st.sampled_from(BEHAVIOURS), st.sampled_from([1, 1, 2, 7]))

    @settings(max_examples=examples)
    @given(
        rows=st.lists(rows, min_size=1, max_size=6),
        protocol=st.sampled_from(["anthropic", "openai"]),
        ways=st.lists(st.sampled_from([by_run, by_events]), min_size=2, max_size=4),
    )
    def holds(rows, protocol, ways):
        with Provider() as provider:
            asyncio.run(play(provider, rows, protocol, ways))

    async def play(provider, rows, protocol, ways):
        store = Store(tmp_path / f"{uuid4()}.db")
        options = {"durable": Durable(store), "cost_tracking": CostTracking(50)}
        agent, paid = paying(provider, protocol, steps=3, **options)
        # This model does what is still to do, whatever was said in between.
        provider.script = [next_step] * 100
        provider.faults.extend(fault for fault, times in rows for _ in range(times))
        for way in ways[1:]:
            with suppress(AgentRunError):
                await way(agent)
        provider.faults.clear()
        assert (await ways[0](agent)).endswith(ANSWER)
        assert (paid, provider.refusals) == ([0, 1, 2], [])

    def next_step(body):
        done = str(body["messages"]).count("'pay'")
        return Call("pay", n=done) if done < 3 else ANSWER

    holds()
