"""`ContextManagerCapability`, against a server that has a window and a cache."""

import asyncio
import json
import re
from dataclasses import dataclass
from itertools import pairwise

import pytest
from pydantic_ai import Agent, BinaryContent, ToolReturn, UsageLimits
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelRequest

from backstay import (
    ContextManagerCapability,
    ContextOverflow,
    CostTracking,
    create_deep_agent,
)
from backstay.core import limits
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import public_data, results
from tests.support.provider import Fault, Provider
from tests.support.recorded import Recording
from tests.support.wire import Anthropic, Thought

IMAGE = BinaryContent(b"\x89PNG\r\n\x1a\n" + bytes(300), media_type="image/png")
UNLIMITED = UsageLimits(request_limit=None)


def fetching(steps):
    return [*([f"Step {n}.", Call("fetch", n=n)] for n in range(steps)), "done"]


def sized(characters, letter="word "):
    def fetch(n: int) -> str:
        return f"<{n}> {letter * (characters // len(letter))} end of {n}."

    return fetch


def agent_for(provider, fetch, window=None, protocol="anthropic", **options):
    provider.window = window or provider.window
    options.setdefault("context_manager", ContextManagerCapability(provider.window))
    return create_deep_agent(provider.model(protocol), tools=[fetch], **options)


def sent(provider):
    return [
        json.dumps(e.body["messages"], ensure_ascii=False)
        for e in provider.exchanges
        if e.turn is not None
    ]


def rewrites(provider):
    """The steps whose request does not extend the one before."""
    blocks = [Anthropic.blocks(e.body) for e in provider.exchanges if e.turn is not None]
    return [n for n, (old, new) in enumerate(pairwise(blocks), 1) if new[: len(old)] != old]


def summaries(provider):
    return [e for e in provider.exchanges if e.usage and e.turn is None]


async def test_a_short_run_is_cached_and_left_alone(provider):
    provider.script = fetching(25)
    await agent_for(provider, sized(2_000)).run("go")
    assert rewrites(provider) == []
    assert all(e.usage.read > 0.7 * e.usage.input for e in provider.exchanges[3:])


async def test_a_users_cache_setting_wins(provider):
    provider.script = ["done"]
    await agent_for(provider, sized(1), model_settings={"cache": False}).run("go")
    assert "cache_control" not in json.dumps(provider.exchanges[0].body)


@pytest.mark.parametrize("durable", [pytest.param(False, marks=pytest.mark.slow), True])
async def test_old_steps_are_folded_in_rare_batches_and_the_newest_ten_stay(provider, durable):
    provider.script = [
        [Thought(f"Thought {n}."), *turn] for n, turn in enumerate(fetching(80)[:-1])
    ]
    provider.script += [Call("grep", pattern="end of 3[.]", path=".backstay"), "done"]
    result = await agent_for(provider, sized(6_000), durable=durable).run(
        "The task, word for word."
    )
    assert 2 <= len(rewrites(provider)) <= 5
    for step, request in enumerate(sent(provider)[:81]):
        assert "The task, word for word." in request
        assert all(f"end of {n}." in request for n in range(max(0, step - 10), step))
    assert (provider.refusals, summaries(provider)) == ([], [])
    assert len(result.all_messages()) < 70
    assert "end of 3." in results(result)[-1]


@pytest.mark.slow
async def test_later_turns_keep_every_message_and_can_search_the_earlier_ones(provider):
    provider.script = [turn for n in range(40) for turn in (Call("fetch", n=n), f"Answer {n}.")]
    provider.script += [Call("grep", pattern="end of 0", path=".backstay"), "done"]
    agent, history = agent_for(provider, sized(8_000), system_prompt="Be kind."), []
    for n in range(41):
        result = await agent.run(f"Question {n}?", message_history=history)
        history = ModelMessagesTypeAdapter.validate_json(result.all_messages_json())
    assert rewrites(provider)
    assert all(sent(provider)[-1].count(f"Question {n}?") == 1 for n in range(41))
    assert json.dumps(provider.exchanges[-1].body).count("Be kind.") == 1
    assert "end of 0." in results(result)[-1]


SHAPES = {
    "english": (sized(6_000), fetching(40)),
    "chinese": (sized(1_500, "語"), fetching(40)),
    "emoji": (sized(1_000, "😀"), fetching(40)),
    "images": (lambda n: [f"end of {n}.", IMAGE], fetching(40)),
    "attachments": (lambda n: ToolReturn(f"end of {n}.", content=[IMAGE]), fetching(40)),
    "writing": (
        sized(1),
        [*(Call("write", file_path=f"{n}", content=f"{n} word" * 900) for n in range(40)), "done"],
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
async def test_a_small_window_is_never_passed(provider, protocol, shape):
    fetch, provider.script = SHAPES[shape]
    fetch.__name__ = "fetch"
    assert (await agent_for(provider, fetch, 16_000, protocol).run("go")).output == "done"
    assert provider.refusals == []
    if protocol == "anthropic":
        assert all(later - earlier > 1 for earlier, later in pairwise(rewrites(provider)))


async def test_a_summary_comes_only_near_the_window_and_is_paid_for(provider):
    provider.script, cost = fetching(150), CostTracking()
    window = 4_800 + 1_350  # the tools and instructions take the second part
    result = await agent_for(provider, sized(200), window, cost_tracking=cost).run("go")
    assert 1 <= len(summaries(provider)) <= 6
    assert "Summary of the earlier work" in sent(provider)[-1]
    assert cost.total_usd == provider.bill == result.usage.cost
    assert provider.refusals == []


async def test_the_oldest_outlines_move_to_a_file_and_need_no_summary(provider, monkeypatch):
    monkeypatch.setattr(limits, "OUTLINE_TOKENS", 400)
    provider.script = fetching(40)
    provider.script.insert(-1, Call("grep", pattern="^fetch 1 ->", path=".backstay"))
    manager = ContextManagerCapability(200_000, keep_steps=1)
    agent = create_deep_agent(provider.model(), tools=[sized(16_000)], context_manager=manager)
    result = await agent.run("go")
    assert "fetch 1 ->" not in sent(provider)[-2]
    assert "oldest steps are in this file" in sent(provider)[-2]
    assert re.search(r"outline-\w+\.txt.*fetch 1 ->", results(result)[-1], re.DOTALL)
    assert (provider.refusals, summaries(provider)) == ([], [])


def failing(_):
    raise RuntimeError("down")


@pytest.mark.parametrize(
    "summary", [failing, " ", "long " * 50_000], ids=["fails", "blank", "endless"]
)
@pytest.mark.slow
async def test_a_bad_summariser_loses_nothing(provider, summary):
    provider.script = [
        *fetching(100)[:-1],
        Call("grep", pattern="end of 1[.]", path=".backstay"),
        "done",
    ]
    summariser = ScriptedModel([summary], context_window=500)
    manager = ContextManagerCapability(6_000, summary_model=summariser)
    result = await agent_for(provider, sized(200), 6_000, context_manager=manager).run("go")
    assert 1 <= len(summariser.played) <= 6
    assert (provider.refusals, "end of 1." in results(result)[-1]) == ([], True)


async def test_a_huge_message_is_kept_where_the_model_can_search_it(provider):
    provider.script = [Call("grep", pattern="needle", path=".backstay"), "done"]
    prompt = f"Find it. {'hay ' * 160_000} needle 42 {'hay ' * 160_000} Be quick."
    result = await agent_for(provider, sized(1)).run(prompt)
    assert all(text in sent(provider)[0] for text in ("Find it.", "Be quick."))
    assert (provider.refusals, "needle 42" in results(result)[0]) == ([], True)


@pytest.mark.slow
async def test_a_large_message_that_fits_stays_whole(provider):
    provider.script, prompt = fetching(30), "word " * 12_000
    await agent_for(provider, sized(1_500), 25_000).run(prompt)
    assert all(prompt in request for request in sent(provider))
    assert provider.refusals == []


async def test_when_messages_outgrow_the_window_the_task_and_the_newest_stay(provider):
    provider.script = [
        *(f"Noted {n}." for n in range(20)),
        Call("grep", pattern="Message 2 ", path=".backstay"),
        "ok",
    ]
    agent, history = agent_for(provider, sized(1), 12_000), []
    for n in range(21):
        history = (
            await agent.run(f"Message {n} {'word ' * 800}", message_history=history)
        ).all_messages()
        assert all(f"Message {kept} {'word ' * 800}" in sent(provider)[-1] for kept in (0, n))
    assert (provider.refusals, "Message 2 " in results(history)[-1]) == ([], True)


async def test_one_step_larger_than_the_window(provider):
    provider.script = [
        Call("write", file_path="a", content="word " * 20_000),
        Call("fetch", n=1),
        "done",
    ]
    await agent_for(provider, sized(100_000), 10_000, eviction_token_limit=None).run("go")
    assert (provider.refusals, "Wrote 100,000 bytes" in sent(provider)[1]) == ([], True)
    assert "end of 1." in sent(provider)[2]


async def test_parts_of_an_unknown_kind_stay():
    @dataclass
    class Novel:
        note: str = "from the future"
        part_kind: str = "novel"

    def plant(messages):
        first = messages[0]
        return [ModelRequest([*first.parts, Novel()])] if len(messages) == 1 else messages

    agent = create_deep_agent(
        ScriptedModel(fetching(30), context_window=10_000),
        tools=[sized(2_000)],
        capabilities=[ProcessHistory(plant)],
    )
    messages = (await agent.run("go")).all_messages()
    assert len(messages) < 40
    assert Novel() in messages[0].parts


async def test_instructions_that_leave_no_room_are_a_typed_error(provider):
    with pytest.raises(ContextOverflow, match="Instructions and tool definitions take"):
        await agent_for(provider, sized(1), 8_000, instructions="word " * 8_000).run("go")
    assert provider.exchanges == []


async def test_an_overflow_teaches_the_real_window(provider, protocol):
    provider.script = [*fetching(40), *fetching(20)]
    agent = agent_for(provider, sized(3_000), 12_000, protocol, context_manager=True)
    first = await agent.run("go")
    refused = len(provider.refusals)
    assert (await agent.run("more", message_history=first.all_messages())).output == "done"
    assert 1 <= refused == len(provider.refusals) <= 2


async def test_an_overflow_far_past_the_window(provider):
    provider.script = ["done"]
    await agent_for(provider, sized(1), 12_000, context_manager=True).run("word " * 80_000)
    assert provider.served == [0]


@pytest.mark.parametrize("known_window", [pytest.param(True, marks=pytest.mark.slow), False])
async def test_a_resumed_run_sends_what_it_would_have_sent(provider, known_window):
    provider.script = [
        *fetching(110)[:-1],
        lambda _: provider.faults.append(Fault(402)) or Call("ls"),
        "done",
    ]
    options = {} if known_window else {"context_manager": True}
    agent = agent_for(provider, sized(200), 6_000, durable=True, **options)
    with pytest.raises(Exception, match="try later"):
        await agent.run("go", run_id="r")
    before = len(provider.exchanges)
    await agent.run("go", run_id="r")
    assert summaries(provider)
    assert [e.body for e in provider.exchanges[before:]] == [provider.exchanges[before - 1].body]


async def test_it_works_alone_for_concurrent_runs():
    script = [*fetching(40)[:-1], Call("grep", pattern="end of 0"), "done"]
    model = ScriptedModel(script, context_window=10_000)
    agent = Agent(model, tools=[sized(2_000)], capabilities=[ContextManagerCapability()])
    for result in await asyncio.gather(
        *(agent.run(f"task {n}", usage_limits=UNLIMITED) for n in range(3))
    ):
        assert (
            results(result)[-1].count("end of 0"),
            str(result.all_messages()).count("task "),
        ) == (1, 1)


@pytest.mark.exhaustive
async def test_the_bill_for_a_real_conversation():
    recording, cost = Recording.of(public_data("runs-coding")[0]["turns"]), CostTracking()
    with Provider(recording.script) as provider:
        agent = create_deep_agent(
            provider.model(),
            tools=recording.tools(),
            context_manager=ContextManagerCapability(200_000),
            cost_tracking=cost,
        )
        await recording.converse(agent)
    assert (provider.refusals, provider.served) == ([], list(range(len(recording.script))))
    assert cost.total_usd == provider.bill <= 6.75
    for exchange in provider.exchanges:
        blocks = Anthropic.blocks(exchange.body)
        shown = {b["tool_use_id"]: b["content"] for b in blocks if b.get("type") == "tool_result"}
        for (turn, place), result in recording.results.items():
            if exchange.turn - 10 <= turn < exchange.turn and result:
                assert shown[f"toolu_{turn:020}_{place}"][0]["text"] == result
    texts = [block.get("text") for block in blocks]
    assert all(prompt in texts for prompt in recording.prompts)


@pytest.mark.parametrize("steps", [8, 20])
async def test_a_log_of_new_messages_is_as_good_as_the_folded_history(provider, steps):
    provider.script = [*fetching(14), *fetching(steps), "done again"]
    agent, log = agent_for(provider, sized(2_000), 10_000, system_prompt="Be kind."), []
    for prompt in ("First.", "Second."):
        result = await agent.run(prompt, message_history=log)
        log += result.new_messages()
    assert result.compactions
    for history in (result.all_messages(), log):
        assert len((await agent.run("Third.", message_history=history)).new_messages()) == 2
    assert sent(provider)[-1] == sent(provider)[-2]
    assert json.dumps(provider.exchanges[-1].body).count("Be kind.") == 1
