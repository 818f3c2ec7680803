"""`StuckLoopDetection`."""

import asyncio

import pytest
from pydantic_ai import Agent, RunContext, Tool, ToolFailed, UsageLimits

from backstay import StuckLoopDetection, StuckLoopError, create_deep_agent
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import Crash, crash_once, public_data, results
from tests.support.recorded import most_repeats, warned_and_stopped

UNLIMITED = UsageLimits(request_limit=None)


async def outcome(calls, answer=lambda step: "same", **options):
    """How many steps ran, and whether the model was warned and stopped, on a plain agent."""

    def tool(ctx: RunContext, **_):
        return answer(ctx.run_step)

    names = {call.tool for call in calls}
    tools = [
        Tool.from_schema(tool, name, name, {"type": "object"}, takes_ctx=True) for name in names
    ]
    model = ScriptedModel([*([f"Attempt {n}.", call] for n, call in enumerate(calls)), "done"])
    agent = Agent(model, tools=tools, capabilities=[StuckLoopDetection(**options)])
    try:
        messages, stopped = (await agent.run("go", usage_limits=UNLIMITED)).all_messages(), False
    except StuckLoopError as error:
        messages, stopped = error.messages, True
    return len(results(messages)), "repeating yourself" in str(messages), stopped


@pytest.mark.parametrize("period", range(1, 9))
@pytest.mark.slow
async def test_a_cycle_is_warned_and_stopped_at_its_seventh_round(period):
    cycle = [Call("look", at=n) for n in range(period)]
    assert await outcome(cycle * 3) == (3 * period, True, False)
    assert await outcome(cycle * 9) == (7 * period, True, True)


@pytest.mark.parametrize(
    "call",
    [
        lambda n: Call("look", **dict([("a", 1), ("b", 2)][:: (-1) ** n])),
        lambda n: Call("run", command="make", description=f"Try number {n}"),
        lambda n: Call("run", command="make; sleep 0"),
        lambda n: Call("look", a=1, reasoning=f"Maybe {n}", timestamp=n),
        lambda n: Call("edit", old_string=f"x{n}", new_string=f"x{n}"),
    ],
)
async def test_calls_that_only_seem_to_differ(call):
    assert await outcome([call(n) for n in range(9)]) == (7, True, True)


@pytest.mark.parametrize(
    "answer",
    [
        lambda n: f"1 failed in {n}.{n}5s",
        lambda n: f"[2026-01-0{n}T10:00:0{n}.123Z] refused",
        lambda n: f"12:0{n}:00 refused after {n * 7} ms",
        lambda n: {"status": "down", "elapsed_ms": n * 13, "timestamp": 1_790_000_000 + n},
    ],
)
async def test_results_that_differ_only_in_times(answer):
    assert await outcome([Call("look")] * 9, answer) == (7, True, True)


async def test_changes_that_change_nothing():
    calls = [Call("patch", path="a.py", diff=f"try {n}") for n in range(9)]
    assert await outcome(calls, lambda n: "No changes made.") == (7, True, True)


@pytest.mark.parametrize(
    ("calls", "answer"),
    [
        ([Call("poll")] * 30, lambda n: f"{n}% done"),
        ([Call("poll")] * 30, lambda n: f"ETA {60 - n}s"),
        ([Call("send", to=n) for n in range(30)], lambda n: "ok"),
        ([Call("book", slot=f"2026-01-01T10:{n:02}:00") for n in range(30)], lambda n: "ok"),
        ([Call("file", team="a", description=f"Bug {n}") for n in range(30)], lambda n: "ok"),
        ([Call("format", path=f"{n}.py") for n in range(30)], lambda n: "unchanged"),
        ([c for n in range(15) for c in (Call("edit", to=n), Call("test"))], lambda n: "same"),
        ([Call("poll"), Call("sleep", seconds=5)] * 30, lambda n: "pending"),
        ([Call("run", command="sleep 5; curl host")] * 9, lambda n: "pending"),
        ([Call("run", command="sleep $DELAY; curl host")] * 9, lambda n: "pending"),
        ([Call("poll"), Call("run", cmd=["sleep", "5"])] * 9, lambda n: "pending"),
        ([Call("python", code="time.sleep(0.5); check()")] * 9, lambda n: "pending"),
    ],
)
@pytest.mark.slow
async def test_progress_and_waiting_are_left_alone(calls, answer):
    assert await outcome(calls, answer) == (len(calls), False, False)


async def test_waiting_and_failing_do_end_at_last():
    def fail(step):
        raise ToolFailed("Access denied.")

    polls = [c for n in range(20) for c in (Call("poll"), Call("sleep", seconds=n))]
    assert await outcome(polls, patience=2) == (28, True, True)
    assert await outcome([Call("open", n=n) for n in range(20)], fail, patience=2) == (
        14,
        True,
        True,
    )


async def test_the_model_is_told_what_it_repeats_and_results_stay_true():
    agent = create_deep_agent(ScriptedModel([Call("ls", path=".")] * 9))
    stops = await asyncio.gather(agent.run("go"), agent.run("go"), return_exceptions=True)
    for stop in stops:
        assert results(stop.messages) == ["The folder is empty."] * 7
        assert "ls(path='.'), 3 times" in stop.messages[6].parts[-1].content[0].content


async def test_the_count_survives_a_resume():
    model = ScriptedModel([*[Call("ls")] * 4, crash_once(Call("ls")), *[Call("ls")] * 9])
    agent = create_deep_agent(model, durable=True)
    with pytest.raises(Crash):
        await agent.run("go", run_id="r")
    with pytest.raises(StuckLoopError):
        await agent.run("go", run_id="r")
    assert model.played == [0, 1, 2, 3, 4, 4, 5, 6]


async def test_it_can_be_switched_off_or_told_to_ignore_a_tool():
    for flag in (False, StuckLoopDetection(ignore=["ls"])):
        agent = create_deep_agent(
            ScriptedModel([*[Call("ls")] * 9, "ok"]), stuck_loop_detection=flag
        )
        assert (await agent.run("go")).output == "ok"


@pytest.mark.slow
async def test_recorded_loops_are_caught():
    caught = []
    for run in public_data("runs-repair"):
        if (repeats := most_repeats(run)) >= 5:
            caught.append((repeats, *await warned_and_stopped(run)))
    assert [warned for _, warned, _ in caught] == [True] * 11
    assert [stopped for repeats, _, stopped in caught if repeats >= 8] == [True] * 6
