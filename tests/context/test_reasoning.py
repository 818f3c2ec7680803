"""Providers' rules on reasoning: OpenAI's Responses API, and Claude's bound thinking."""

import json

import pytest
from pydantic_ai import Tool

from backstay import BudgetExceeded, ContextManagerCapability, CostTracking, create_deep_agent
from backstay.guards import OutputGuard, Redact, Verdict
from backstay.testing import Call
from tests.support.helpers import backstay, drain, results
from tests.support.provider import Fault
from tests.support.wire import Thought

TOKEN = "ghp_" + "a1B2" * 9


def fetch(n: int) -> str:
    return f"page {n} " * 300


def thinking(steps):
    return [[Thought(f"Thought {n}."), Call("fetch", n=n)] for n in range(steps)]


either_way = pytest.mark.parametrize("handler", [None, drain], ids=["plain", "streamed"])


@either_way
async def test_responses_fold_resume_and_are_billed(provider, handler):
    provider.window, tracking = 6_000, CostTracking(5)
    turns = thinking(12)

    def then_fail(_):
        provider.faults.append(Fault(401))
        return turns[9]

    provider.play([*turns[:9], then_fail, *turns[10:], [Thought("Enough."), "done"]])
    agent = create_deep_agent(
        provider.model("responses"),
        tools=[fetch],
        cost_tracking=tracking,
        context_manager=ContextManagerCapability(provider.window),
        durable=True,
    )
    with pytest.raises(Exception, match="401"):
        await agent.run("go", run_id="r", event_stream_handler=handler)
    result = await agent.run("go", run_id="r")

    assert (result.output, provider.refusals, provider.served) == ("done", [], list(range(13)))
    last = json.dumps(provider.exchanges[-1].body)
    assert "Thought 11." in last
    assert "Thought 0." not in last
    billed = [exchange.usage for exchange in provider.exchanges if exchange.usage]
    spend = tracking.spend("r")
    assert spend.input_tokens == sum(usage.input for usage in billed)
    assert spend.cache_read_tokens == sum(usage.read for usage in billed) > 0
    assert spend.usd > 0


@either_way
@pytest.mark.slow
async def test_responses_that_are_cut_off(provider, handler):
    long = Call("write", file_path="a", content="word " * 2_000)
    provider.play([[Thought("Write."), long], "done"])
    agent = create_deep_agent(provider.model("responses"), model_settings={"max_tokens": 300})
    result = await agent.run("go", event_stream_handler=handler)
    assert "was not run" in results(result)[0]

    provider.play([[Thought("Talk."), "word " * 20_000]])
    agent = create_deep_agent(provider.model("responses"), cost_tracking=CostTracking("0.08"))
    with pytest.raises(BudgetExceeded, match="whole answer"):
        await agent.run("go", event_stream_handler=handler)
    assert provider.refusals == []


def censor(output):
    return Verdict.rewrite(output.replace("rude", "kind")) if "rude" in output else True


@pytest.mark.parametrize(
    ("protocol", "handler"), [("responses", None), ("responses", drain), ("anthropic", None)]
)
@pytest.mark.parametrize(
    ("guard", "thought", "text"),
    [
        (Redact(), f"Perhaps {TOKEN}.", f"It is {TOKEN}."),
        (OutputGuard(censor), "A rude thought.", "Fine."),
        (OutputGuard(censor), "A thought.", "A rude answer."),
        (OutputGuard(lambda output: "aside" not in output), "A thought.", "Fine."),
    ],
)
@pytest.mark.slow
async def test_what_guards_leave_of_a_turn_is_accepted_in_the_next(
    provider, protocol, handler, guard, thought, text
):
    said = [Thought(thought), text]
    provider.play(
        [
            [Thought(thought), Call("ls")],
            [Thought(thought), f"{text} An aside.", Call("ls")],
            said,
            "bye",
        ]
    )
    settings = {"openai_store": False} if protocol == "responses" else {}
    agent = create_deep_agent(
        provider.model(protocol), capabilities=[guard], model_settings=settings
    )
    first = await agent.run("go", event_stream_handler=handler)
    second = await agent.run("more", message_history=first.all_messages())
    assert (second.output, provider.refusals) == ("bye", [])


async def test_a_fold_leaves_no_thinking_that_was_bound_to_the_old_history(provider):
    provider.window = 6_000
    provider.play([*thinking(12), "done"])
    agent = create_deep_agent(
        provider.model(name="claude-opus-5-5"),
        tools=[fetch],
        context_manager=ContextManagerCapability(provider.window),
        cost_tracking=CostTracking(5),
        durable=True,
    )
    assert (await agent.run("go")).output == "done"
    sent = [json.dumps(e.body) for e in provider.exchanges if e.turn]
    assert provider.refusals == []
    assert "folded_steps" in sent[-1]
    assert sum(f"Thought {n}." in request for n, request in enumerate(sent)) >= 7


async def test_a_model_that_always_thinks_has_room_to_summarise(provider):
    def many(step):
        return [Call("fetch", n=10 * step + n) for n in range(10)]

    provider.play([*map(many, range(6)), "done"])
    manager = ContextManagerCapability(4_000)
    tools = [Tool(lambda n: f"words of page {n} " * 20, name="fetch")]
    await create_deep_agent(provider.model("responses"), tools=tools, context_manager=manager).run(
        "go"
    )
    limits = [e.body["max_output_tokens"] for e in provider.exchanges if e.turn is None]
    assert limits
    assert min(limits) > 5_000


@pytest.mark.slow
def test_the_command_runs_on_responses(provider, tmp_path):
    provider.play([[Thought("Save."), Call("write", file_path="a", content="hi")], "Saved."])
    options = ["--model", "openai:gpt-6.2-sol", "--budget", "1"]
    done = backstay("run", "go", *options, env=provider.env("openai"), cwd=tmp_path)
    assert (done.returncode, done.stdout.strip(), provider.refusals) == (0, "Saved.", [])
    assert "input" in provider.exchanges[0].body
    assert (tmp_path / "a").read_text() == "hi"
