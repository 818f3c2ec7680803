"""`Timeout`, and durations as people write them."""

import asyncio
import re
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_ai import Agent

from backstay import Durable, TimedOut, Timeout, Verify, create_deep_agent
from backstay.capabilities import timeout
from backstay.core.durations import format_duration, parse_duration
from backstay.store import runs
from backstay.testing import Call, ScriptedModel
from tests.checks.test_verify import told
from tests.support.helpers import Crash, crash_once, drain


@pytest.fixture
def work(monkeypatch):
    """A tool that takes so many minutes, on a clock that it moves."""
    passed = []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 60 * sum(passed))
    monkeypatch.setattr(timeout, "time", clock)

    def work(minutes: int) -> str:
        passed.append(minutes)
        return f"Part {len(passed)} is done."

    return work


def minutes(*each):
    return [Call("work", minutes=n) for n in each]


async def forever() -> None:
    await asyncio.Future()


async def test_the_model_gets_notice_once_and_a_resume_has_a_new_clock(store, work):
    model = ScriptedModel([*minutes(20, 5, 15, 6, 5, 3, 7, 1), "Done."])
    agent = create_deep_agent(
        model, tools=[work], capabilities=[Timeout("1h")], durable=Durable(store)
    )
    with pytest.raises(TimedOut, match="its time of 1h") as end:
        await agent.run("go", run_id="r")
    [notice] = told(end.value.messages)
    assert re.search("Only (20|19)m.* Wrap up now", notice)  # the last step took 15 minutes
    assert (await store.read(runs.get, "r")).status == "stopped"
    first, second = told(await agent.run("go", run_id="r"))
    assert (first, "more time" in second, model.played) == (notice, True, list(range(9)))
    assert told(await agent.run("go", run_id="r")) == [first, second]


@pytest.mark.parametrize(
    ("was_killed", "limit", "is_low"),
    [(False, "1h", True), (True, "1h", True), (False, "61m", False)],
)
async def test_time_worked_counts_over_attempts_but_not_time_between(
    local, was_killed, limit, is_low
):
    model = ScriptedModel([Call("ls"), crash_once("Done.")])
    agent = create_deep_agent(model, durable=Durable(local))
    with pytest.raises(Crash):
        await agent.run("go", run_id="r", capabilities=[Timeout("1h")])

    def a_day_ago_for_55_minutes(tx):
        tx.execute("UPDATE backstay_events SET at = at - 86400 - 3300 * (kind = 'clock')")
        tx.execute("UPDATE backstay_runs SET updated_at = updated_at - 86400")
        if was_killed:
            tx.execute("UPDATE backstay_runs SET status = 'running'")
            tx.execute("DELETE FROM backstay_events WHERE kind = 'failed'")

    await local.write(a_day_ago_for_55_minutes)
    result = await agent.run("go", run_id="r", capabilities=[Timeout(limit)])
    assert ["Wrap up" in note for note in told(result)] == [True] * is_low


@pytest.mark.parametrize(
    "build", [Agent, pytest.param(create_deep_agent, marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize("hangs", ["model", "stream", "tool", "streamed tool", "check"])
async def test_what_hangs_is_cut_off(build, hangs):
    turn = Call("forever") if "tool" in hangs else "a" if hangs == "check" else lambda _: forever()
    added = [Timeout(0.1), Verify(forever)]
    agent = build(ScriptedModel([turn]), tools=[forever], capabilities=added)

    async def run():
        if hangs == "streamed tool":
            async with agent.run_stream("go"):
                return
        await agent.run("go", event_stream_handler=drain if hangs == "stream" else None)

    with pytest.raises(TimedOut):
        await run()


async def test_a_tools_own_timeout_is_not_the_runs():
    def slow() -> None:
        raise TimeoutError

    with pytest.raises(TimeoutError):
        await Agent(ScriptedModel([Call("slow")]), tools=[slow], capabilities=[Timeout(60)]).run("")


async def test_a_sub_agent_gets_notice_of_its_parents_deadline(work):
    tasks = {"p": [*minutes(15), lambda messages: told(messages)[0]]}
    model = ScriptedModel([*minutes(10, 10, 10, 10), Call("task", prompt="p"), "a"], tasks=tasks)
    agent = create_deep_agent(model, tools=[work], capabilities=[Timeout("1h")])
    answer = (await agent.run("go")).all_messages()[-2].parts[0].content
    assert "Wrap up now" in answer


async def test_a_sub_agent_that_is_cut_off_goes_on_with_its_parent(local):
    hangs = [forever]
    tasks = {"p": [Call("ls"), lambda _: hangs.pop()() if hangs else "part"]}
    model = ScriptedModel([Call("task", prompt="p"), "whole"], tasks=tasks)
    agent = create_deep_agent(model, durable=Durable(local))
    with pytest.raises(TimedOut):
        await agent.run("go", run_id="r", capabilities=[Timeout(0.5)])
    hangs.clear()
    result = await agent.run("go", run_id="r", capabilities=[Timeout("1h")])
    assert "content='part'" in str(result.all_messages())
    assert model.tasks["p"].played.count(0) == 1


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        *[("90s", 90), ("8h", 28_800), ("2d", 172_800), ("1h30m", 5_400), (" 1.5 H ", 5_400)],
        *[("2 hours 5 min", 7_500), ("45", 45), (0.5, 0.5), (timedelta(minutes=2), 120)],
    ],
)
def test_durations(given, seconds):
    assert parse_duration(given, "it") == seconds


@pytest.mark.parametrize(
    "bad", ["", "0", "-5m", "8x", "5ms", "1h30", "1,5h", "inf", "9999d", True, None, float("nan")]
)
def test_what_is_no_duration_is_refused(bad):
    with pytest.raises(ValueError, match=r"^--timeout (must be a time|is over the limit)"):
        parse_duration(bad, "--timeout")


@given(st.integers(1, 10**8))
def test_a_duration_reads_back_nearly_as_it_was(seconds):
    assert 0.95 * seconds <= parse_duration(format_duration(seconds), "it") <= seconds
