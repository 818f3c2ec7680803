"""A fold learns what the model needs, and goes by the model's prices and by the clock."""

import json
from dataclasses import replace
from datetime import timedelta

import pytest
from pydantic_ai.messages import ModelResponse, ToolReturnPart

from backstay import (
    CostTracking,
    DeepAgentDeps,
    Price,
    StateBackend,
    create_deep_agent,
)
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import results


def module(n, lines=200):
    return "".join(
        f"def rule_{n}_{line}(x):  # {n * 7919 + line * 104729:024}\n" for line in range(lines)
    )


def in_view(messages):
    parts = (p for m in messages for p in m.parts if isinstance(p, ToolReturnPart))
    return "\n".join(str(part.content) for part in parts)


def noise(n: int) -> str:
    return f"log {n}: " + f"{n} nothing to see " * 500


async def survey(count, tool="read", *, at_once=1, window=200_000, lines=200):
    """How many reads a model makes until it sees all files together, and what it then says."""
    files, reads = {f"m{n}.py": module(n, lines) for n in range(count)}, []

    def fetch(name: str) -> str:
        return files[name]

    def look(name: str, reason: str) -> str:
        return f"{files[name]}(took 0.{len(reads)}s)"

    def turn(messages):
        if "does not all fit" in str(messages[-1]):
            return "told"
        seen = in_view(messages)
        missing = [name for name, text in files.items() if text not in seen][:at_once]
        reads.extend(missing)
        argument = "file_path" if tool == "read" else "name"
        why = {"reason": f"Look {len(reads)}."} if tool == "look" else {}
        return [Call(tool, **{argument: name}, **why) for name in missing] or "all in view"

    agent = create_deep_agent(
        ScriptedModel([turn] * 200, context_window=window), tools=[fetch, look]
    )
    result = await agent.run("go", deps=DeepAgentDeps(StateBackend(files)))
    return len(reads), result.output


@pytest.mark.parametrize(
    ("count", "tool", "options", "most"),
    [
        (30, "read", {}, 50),
        (30, "fetch", {}, 50),
        (30, "read", {"at_once": 30}, 30),
        (30, "fetch", {"at_once": 30}, 30),
        (30, "look", {}, 50),
        (12, "read", {"window": 40_000}, 24),
        pytest.param(60, "read", {"lines": 60}, 100, marks=pytest.mark.slow),
    ],
)
async def test_files_that_are_needed_together_come_to_stay(count, tool, options, most):
    reads, output = await survey(count, tool, **options)
    assert (output, reads <= most) == ("all in view", True), reads


async def test_the_model_is_told_when_they_cannot_fit():
    reads, output = await survey(16, window=30_000)
    assert (output, reads < 40) == ("told", True)


async def views(script, files, **options):
    """The results in view at the end."""
    model = ScriptedModel([*script, "done"], context_window=options.pop("window", 200_000))
    agent = create_deep_agent(model, tools=[noise], **options)
    result = await agent.run("go", deps=DeepAgentDeps(StateBackend(files)))
    return in_view(result.all_messages())


def noises(start, end):
    return [Call("noise", n=n) for n in range(start, end)]


async def test_what_is_fetched_again_stays():
    read = Call("read", file_path="a")
    once = await views([read, *noises(0, 30)], {"a": module(1)})
    twice = await views([read, *noises(0, 30), read, *noises(30, 90)], {"a": module(1)})
    assert (module(1) in once, module(1) in twice, "log 30:" in twice) == (False, True, False)


@pytest.mark.parametrize("window", [200_000, 24_000])
async def test_a_file_being_edited_outlasts_other_steps_and_its_stale_copy_does_not(window):
    def edit(n):
        return Call("edit", file_path="a", old_string=f"rule_1_{n}(", new_string=f"law_{n}(")

    read = Call("read", file_path="a")
    work = [step for n in range(1, 12) for step in (edit(n), *noises(3 * n, 3 * n + 3))]
    seen = await views([read, edit(0), read, *work], {"a": module(1)}, window=window)
    assert (seen.count("rule_1_199("), "rule_1_0(" in seen, "log 3:" in seen) == (1, False, False)


async def first_fold(price):
    sizes = []

    def turn(messages):
        sizes.append(len(messages))
        return Call("noise", n=len(sizes)) if sizes[-1] == max(sizes) else "done"

    cost = CostTracking(prices={"scripted": price})
    await create_deep_agent(ScriptedModel([turn] * 99), tools=[noise], cost_tracking=cost).run("go")
    return len(sizes)


async def test_the_cheaper_the_cache_is_to_read_the_later_a_fold_comes():
    prices = [Price(1, 5), Price(1, 5, 0.1, 1.25), Price(1, 5, 0.025, 1.25)]
    no_discount, usual, cheap = [await first_fold(price) for price in prices]
    assert no_discount < usual < cheap


@pytest.mark.parametrize("minutes", [1, 30])
async def test_a_fold_comes_early_when_the_cache_has_expired_and_replays_alike(provider, minutes):
    provider.script = [*noises(0, 16), "first", "second"]
    agent = create_deep_agent(provider.model(), tools=[noise], durable=True)
    *history, last = (await agent.run("go")).all_messages()
    assert isinstance(last, ModelResponse)
    history.append(replace(last, timestamp=last.timestamp - timedelta(minutes=minutes)))
    turns = [await agent.run("more", message_history=history, run_id="r") for _ in range(2)]
    assert ("folded_steps" in json.dumps(provider.exchanges[-1].body)) == (minutes > 5)
    assert results(turns[0]) == results(turns[1])
