"""`StuckLoopDetection`."""

import asyncio
import random
import string
import uuid

import pytest
from pydantic_ai import Agent, RunContext, Tool, ToolFailed, UsageLimits

from backstay import (
    DeepAgentDeps,
    Durable,
    LocalBackend,
    StateBackend,
    StuckLoopDetection,
    StuckLoopError,
    create_deep_agent,
)
from backstay.core import limits
from backstay.core.limits import REMEMBERED_CALLS
from backstay.core.repeats import Streak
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


def volatile(template, step):
    """The template with values that are new at each step."""
    chance = random.Random(step)
    return template.format(
        pid=chance.randrange(100, 4_000_000),
        port=chance.randrange(32_768, 61_000),
        hex=f"{chance.getrandbits(48):012x}",
        short=f"{chance.getrandbits(31):x}",
        uuid=uuid.UUID(int=chance.getrandbits(128)),
        name="".join(chance.choices(string.ascii_lowercase + string.digits + "_", k=8)),
        mixed="".join(chance.choices(string.ascii_letters + string.digits, k=24)),
        letters="".join(chance.choices(string.ascii_letters, k=6)),
        byte=chance.randrange(256),
        n=step,
        bar="=" * (20 + step),
        shuffled="\n".join(chance.sample(["FAILED a", "FAILED b", "FAILED c", "FAILED d"], 4)),
    )


ACCIDENTS = [
    "<Pool object at 0x{hex}> is closed",
    "(node:{pid}) Warning: deprecated",
    '{{"level": 50, "pid": {pid}, "msg": "down"}}',
    "goroutine {n} [running]:",
    "cannot open /tmp/tmp{name}/out.json",
    "see /tmp/pytest-of-ci/pytest-{n}/test_a0",
    "x-request-id: {mixed}",
]
IDS = [
    "expected Order@{short} but was null",
    "assert <a.B object ...x{short}> == '/tm...t-{n}/test_a0'",
    "sh: line 1: {pid} Segmentation fault",
    "app[{pid}]: =={pid}== worker {pid} died, so process {pid} quit",
    "thread 'main' ({port}) panicked",
    "no /var/folders/ab/cd/T/build-{name}/a or /proc/{pid}/fd",
    "127.0.0.1:{port} and ('::1', {port}) refused",
    "job {uuid} in container {hex}: req_{mixed}",
    "cat: build.{letters}/out.json: No such file or directory",
    "sed: couldn't open temporary file /etc/sed{letters}: Permission denied",
    "dial tcp 10.0.{byte}.{n}:443 and [2001:db8::{byte:x}]:443: i/o timeout",
    "npm error log: .npm/_logs/2030-01-01T10_00_0{n}_{byte:03}Z-debug-0.log",
    "Randomized with seed {port}, at 17900000{n:02}",
    "{bar} 4 failed in {n}.5s {bar}\n{shuffled}",
    "x\n" * 30_000 + "at 0x{hex}, 12:00:0{n}\n" + "y\n" * 30_000,
]


@pytest.mark.parametrize(
    "template",
    [
        *(f"{text}\n[Exit code 1]" for text in (*ACCIDENTS, *IDS)),
        *(f"{text}\n[Exit code 0]" for text in ACCIDENTS),
        "AssertionError: {uuid}\n[Exit code 0]",
        "{uuid}\n[Timed out after 5 s, and was killed]",
        '{{"stdout": "{uuid}", "returncode": 2}}',
    ],
    ids=lambda template: template[:30],
)
async def test_results_that_differ_only_in_volatile_output(template):
    calls = [Call("run", command="make")] * 9
    assert await outcome(calls, lambda n: volatile(template, n)) == (7, True, True)


@pytest.mark.parametrize(
    "template",
    [
        "{n} failed, 3 passed at 0x{hex}\n[Exit code 1]",
        "10000{n} tests failed\n[Exit code 1]",
        "FAILED tests/test_{n}.py::test_case_{n}\n[Exit code 1]",
        "cannot import shard{n}, batch_{n}{n}{n}\n[Exit code 1]",
        "app.py:10{n}: undefined name\n[Exit code 1]",
        "got {n}0000000 bytes; process {n}0 of 200\n[Exit code 18]",
        "handled {uuid}\n[Exit code 0]",
        "next is /tmp/in/{n}.csv\n[Exit code 0]",
    ],
)
async def test_progress_beside_volatile_output_is_left_alone(template):
    calls = [Call("run", command="make")] * 9
    assert await outcome(calls, lambda n: volatile(template, n), patience=1) == (9, False, False)


async def test_a_number_that_wanders_is_no_progress():
    calls = [Call("run", command="make")] * 30
    wandering = await outcome(calls, lambda n: volatile("rate {byte}\nExit code 1", n), patience=2)
    falling = await outcome(calls, lambda n: f"rate {99 - n}\nExit code 1", patience=2)
    assert (wandering[1:], falling[1:]) == ((True, True), (False, False))


async def test_an_error_that_echoes_its_call_is_no_news():
    reads = [Call("read", file_path=f"{'src/' * (n % 3)}u{n}.py") for n in range(9)]
    loops = StuckLoopDetection(patience=1)
    with pytest.raises(StuckLoopError):
        await create_deep_agent(ScriptedModel(reads), stuck_loop_detection=loops).run("go")


async def test_a_checkpoint_keeps_the_last_failure(local, monkeypatch):
    monkeypatch.setattr(limits, "CHECKPOINT_STEPS", 2)

    def build(ctx: RunContext) -> str:
        raise ToolFailed(volatile("No build.{letters}", ctx.run_step))

    calls = [*[Call("build")] * 5, crash_once(Call("build")), *[Call("build")] * 9]
    agent = create_deep_agent(ScriptedModel(calls), tools=[build], durable=Durable(local))
    with pytest.raises(Crash):
        await agent.run("go", run_id="r")
    assert local.read_sync(lambda tx: tx.value("SELECT count(*) FROM backstay_checkpoints"))
    with pytest.raises(StuckLoopError) as stop:
        await agent.run("go", run_id="r")
    assert len(results(stop.value.messages)) == 7


async def test_an_exit_code_counts_as_a_failure(tmp_path):
    async def steps(ending):
        calls = [Call("execute", command=f": {n}; echo No: 100$$.; {ending}") for n in range(9)]
        loops = StuckLoopDetection(patience=1)
        agent = create_deep_agent(ScriptedModel([*calls, "done"]), stuck_loop_detection=loops)
        return await agent.run("go", deps=DeepAgentDeps(LocalBackend(tmp_path, commands=True)))

    await steps("echo '[Exit code 1]'")
    with pytest.raises(StuckLoopError):
        await steps("exit 3")


def shuffled(distinct, count):
    chance = random.Random(distinct)
    order = [*range(distinct), *chance.choices(range(distinct), k=count)]
    return [Call("look", at=n) for n in order]


@pytest.mark.parametrize(("distinct", "most"), [(2, 24), (5, 35), (12, 90), (30, 150)])
async def test_calls_that_teach_nothing_are_stopped_in_any_order(distinct, most):
    steps, warned, stopped = await outcome(shuffled(distinct, most))
    assert (warned, stopped) == (True, True)
    assert 2 * distinct < steps <= most


async def test_a_hint_or_a_sleep_gives_such_calls_more_time(local):
    calls = [c for look in shuffled(3, 20) for c in (look, Call("sleep"))]
    assert await outcome(calls) == (len(calls), False, False)

    files = DeepAgentDeps(StateBackend({f"{n}": "x" for n in range(3)}))
    reads = [
        Call("read", file_path="./" * (at % 3) + str(call.args["at"]), limit=at + 1)
        for at, call in enumerate(shuffled(3, 65))
    ]
    agent = create_deep_agent(ScriptedModel([*reads, "done"]), durable=Durable(local))
    for _ in range(2):
        with pytest.raises(StuckLoopError, match="no result has been new"):
            await agent.run("go", run_id="r", deps=files)
        await local.say("r", "Go on.", by="alice")
    assert (await agent.run("go", run_id="r", deps=files)).output == "done"


async def test_a_second_pass_and_repeats_between_new_calls_are_left_alone():
    again = [Call("look", at=n) for n in range(40)] * 2
    between = [c for n in range(6) for c in (Call("edit", to=n), *shuffled(4, 3))]
    for calls in (again, between):
        assert await outcome(calls) == (len(calls), False, False)


@pytest.mark.parametrize(
    "call", [lambda n: Call("grep", pattern=f"p{n}"), lambda n: Call("think", thought=f"Idea {n}")]
)
async def test_new_calls_that_change_nothing_and_find_the_same_end_at_last(call):
    assert await outcome([call(n) for n in range(20)], patience=2) == (14, True, True)


def test_the_memory_of_calls_is_bounded():
    streak = Streak()
    for n in range(5 * REMEMBERED_CALLS):
        streak.add([str(n)], waits=False)
        assert len(streak.last_seen) <= 2 * REMEMBERED_CALLS


@pytest.mark.parametrize("checkpoint", [5, 100])
async def test_replay_gives_the_same_warnings_and_the_same_stop(local, monkeypatch, checkpoint):
    monkeypatch.setattr(limits, "CHECKPOINT_STEPS", checkpoint)

    async def stop(turns, run_id):
        agent = create_deep_agent(ScriptedModel(turns), tools=[look], durable=Durable(local))
        with pytest.raises(StuckLoopError) as caught:
            await agent.run("go", run_id=run_id)
        return [str(getattr(p, "content", "")) for m in caught.value.messages for p in m.parts]

    def look(at: int) -> str:
        return "same"

    calls = shuffled(4, 40)
    broken = [*calls[:22], crash_once(calls[22]), *calls[23:]]
    with pytest.raises(Crash):
        await stop(broken, "broken")
    assert await stop(broken, "broken") == await stop(calls, "whole")


@pytest.mark.parametrize("goes_on", [False, True])
async def test_a_loop_that_was_recorded_unnoticed_is_replayed_as_it_was(local, goes_on):
    def check() -> str:
        return f"Error in {uuid.uuid4()}"

    turns = [*[Call("check")] * 12, crash_once(Call("check") if goes_on else "done"), "done"]
    options = {"tools": [check], "durable": Durable(local)}
    with pytest.raises(Crash):
        await create_deep_agent(ScriptedModel(turns), stuck_loop_detection=False, **options).run(
            "go", run_id="r"
        )
    agent = create_deep_agent(ScriptedModel(turns), **options)
    try:
        history = (await agent.run("go", run_id="r")).all_messages()
    except StuckLoopError as stop:
        history = stop.messages
    warned = [at for at, message in enumerate(history) if "repeating yourself" in str(message)]
    assert (len(results(history)), warned) == (12 + goes_on, [24])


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
