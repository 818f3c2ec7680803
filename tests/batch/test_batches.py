"""Rows that fail, wait, meet an outage or run out of money; the command; kills; pruning."""

import asyncio
import json
import os
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
from pydantic_ai import Agent
from pydantic_ai.capabilities import Hooks, ProcessEventStream
from pydantic_ai.exceptions import ModelHTTPError

from backstay import Approvals, RunMismatch, UnpricedModel
from backstay.cli.exits import UsageError
from backstay.core import limits
from backstay.store import batches, pruning
from backstay.testing import Call, ScriptedModel
from tests.batch.support import (
    SONNET,
    batch,
    numbered,
    output,
    prompt_of,
    scripted,
    write_rows,
)
from tests.cli.support import on_terminal
from tests.support.helpers import command, python, wait_until
from tests.support.provider import Fault
from tests.worker.support import receiver


def failing(*prompts):
    broken = set(prompts)

    def turn(messages):
        if prompt_of(messages) in broken:
            raise ModelHTTPError(400, "m", "bad row")
        return prompt_of(messages)

    return scripted(turn), broken


async def test_a_failed_row_stops_no_other_and_can_be_retried_or_changed(store):
    (agent, broken), rows = failing("row2", "row3"), numbered(4)
    with receiver() as hook:
        for _ in range(2):
            info = await batch(agent, rows, store=store, notify=hook.url).run()
    assert output("status") == ["done", "failed", "failed", "done"]
    assert (info.status, len(agent.model.played)) == ("failed", 4)
    assert [(it["type"], it["data"]["counts"]["failed"]) for it in hook.got] == [
        ("batch.failed", 2)
    ]
    assert await store.read(batches.search, "default", 10) == [info]
    assert await store.read(batches.search, "other", 10) == []
    failed = await store.read(batches.rows, "b", limit=10, only=batches.FAILED)
    assert [(row.number, "bad row" in row.error) for row in failed] == [(2, True), (3, True)]
    assert pruning.prune(store, 0, unfinished=False) == []

    broken.remove("row2")
    rows[2] = {"text": "mended"}
    info = await batch(agent, rows, store=store, retry_failed=True).run()
    assert (output(), output("run")[2]) == (["row1", "row2", "mended", "row4"], "b:3.2")
    assert float(info.usd) == pytest.approx(sum(output("usd")))
    assert len(pruning.prune(store, 0, unfinished=False)) == 4
    assert await store.read(batches.search, "default", 10) == []
    with pytest.raises(RunMismatch, match="pruned"):
        await batch(agent, rows, store=store).run()


async def test_the_budget_holds_is_kept_and_can_be_raised(provider):
    agent = Agent(provider.model())
    for budget in ("0.00405", None):
        info = await batch(agent, numbered(6), budget_usd=budget).run()
        assert 0 < info.counts["done"] < 6
        assert "budget" in info.halted_by
    info = await batch(agent, numbered(6), budget_usd=1).run()
    assert (info.status, info.usd, len(provider.exchanges)) == ("done", provider.bill, 6)
    assert "Wrap up" not in str(provider.exchanges)
    with pytest.raises(UnpricedModel, match="--price"):
        await batch(Agent(ScriptedModel([])), numbered(1), id="c", out=None, budget_usd=1).run()


async def test_a_wrong_key_halts_the_batch_and_blames_no_row(provider):
    info = await batch(Agent(provider.model(key="wrong")), numbered(4), concurrency=1).run()
    assert (len(provider.exchanges), "key" in info.halted_by) == (1, True)
    assert (await batch(Agent(provider.model()), numbered(4)).run()).status == "done"


@pytest.mark.parametrize(
    ("status", "message"), [(404, "model: x"), (400, "Your credit balance is too low.")]
)
@pytest.mark.exhaustive
async def test_an_unknown_model_or_spent_credit_halts_the_batch(provider, status, message):
    kind = "not_found_error" if status == 404 else "invalid_request_error"
    body = {"type": "error", "error": {"type": kind, "message": message}}
    provider.fault_for, agent = lambda _: Fault(status, body=body), Agent(provider.model())
    info = await batch(agent, numbered(2), concurrency=1).run()
    assert (output("status"), message in info.halted_by) == (["failed", "pending"], True)
    provider.fault_for = lambda _: None
    assert (await batch(agent, numbered(2), retry_failed=True).run()).status == "done"


async def test_other_instructions_are_pointed_out(caplog):
    for instructions, warnings in [("Be brief.", 0), ("Be brief.", 0), ("Be kind.", 1)]:
        await batch(scripted(instructions=instructions), numbered(1)).run()
        assert caplog.text.count("instructions have changed") == warnings


async def test_other_tools_are_pointed_out(caplog):
    for tools, warnings in [([numbered], 0), ([numbered], 0), ([numbered, prompt_of], 1)]:
        await batch(scripted(tools=tools), numbered(1)).run()
        assert caplog.text.count("agent's tools have changed") == warnings


async def test_an_outage_parks_rows_until_it_is_over(provider, monkeypatch, local):
    monkeypatch.setattr(limits, "FIRST_OUTAGE_SECONDS", 0.01)
    monkeypatch.setattr(limits, "PARK_SECONDS", 0)
    provider.faults.extend([Fault(429), Fault(529)])
    await batch(Agent(provider.model()), numbered(2)).run()
    assert (output(), sum(run.attempts for run in await local.runs())) == (["ROW1", "ROW2"], 4)


async def test_a_row_waits_for_a_person_and_one_that_is_stopped_stays_so(local):
    def pay() -> str:
        return "paid"

    def turn(messages):
        return "free" if prompt_of(messages) == "row1" else Call("pay")

    agent = scripted(turn, "paid", tools=[pay], capabilities=[Approvals(ask=["pay"])])
    assert (await batch(agent, numbered(3)).run()).status == "waiting"
    assert output("status") == ["done", "waiting", "waiting"]
    assert "row of batch b" in command("approve", "b:2").output
    await local.stop("b:3", by="ann")
    await batch(agent, numbered(3), retry_failed=True).run()
    assert output("status") == ["done", "done", "stopped"]
    with pytest.raises(UsageError, match="is a batch, whose rows are runs such as 'b:1'"):
        command("show", "b")
    with pytest.raises(UsageError, match="options from its batch"):
        command("resume", "b:3", "--budget", "5")
    command("resume", "b:3")
    await batch(agent, numbered(3)).run()
    assert output("status")[2] == "waiting"


async def test_the_concurrency_and_the_rate_hold():
    running, began = Counter(), []

    async def turn(_):
        began.append(time.monotonic())
        running["now"] += 1
        running["most"] = max(running.values())
        await asyncio.sleep(0.1)
        running["now"] -= 1
        return "ok"

    await batch(scripted(turn), numbered(5), concurrency=2).run()
    assert running["most"] == 2
    start = time.monotonic()
    await batch(scripted(turn), numbered(3), id="c", out=None, rate=600).run()
    assert began[-1] >= start + 0.2  # no machine is too slow for this


async def test_two_at_once_run_each_row_once(store):
    agent = scripted()
    await asyncio.gather(*(batch(agent, numbered(5), store=store).run() for _ in range(2)))
    assert (output(), len(agent.model.played)) == ([f"row{n}" for n in range(1, 6)], 5)


def started(provider, *arguments):
    return python("-m", "tests.batch.support", *arguments, env=provider.env())


@pytest.mark.slow
def test_the_command_shows_progress_and_offers_no_tools(provider):
    code, screen = on_terminal(*write_rows(2), "-m", SONNET, env=provider.env())
    assert (code, "━" in screen, "2 rows: 2 done" in screen) == (0, True, True)
    assert [("tools" in it.body, "system" in it.body) for it in provider.exchanges] == [(0, 0)] * 2


def test_the_command_takes_a_spec_and_says_how_to_go_on(provider, monkeypatch):
    for name, value in provider.env().items():
        monkeypatch.setenv(name, value)
    Path("a.yaml").write_text(f"model: {SONNET}\ninstructions: Be brief.\n")
    arguments = [*write_rows(1), "--spec", "a.yaml", "--json"]
    poor = command(*arguments, "--budget", "0.0001")
    assert (poor.exit_code, "higher --budget" in poor.stderr) == (4, True)
    rich = command(*arguments, "--budget", "1")
    assert (rich.exit_code, json.loads(rich.stdout)["status"]) == (0, "done")
    assert "Be brief." in str(provider.exchanges[0].body)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kill", [pytest.param(signal.SIGTERM, marks=pytest.mark.exhaustive), signal.SIGKILL]
)
def test_after_a_kill_only_the_unfinished_rows_run(provider, kill):
    provider.delay, arguments = 0.05, [*write_rows(6), "-m", SONNET, "--concurrency", "2"]
    with started(provider, *arguments) as process:
        wait_until(lambda: len(provider.exchanges) >= 3)
        os.kill(process.pid, kill)
        process.communicate()
    assert len(output()) == 6
    with started(provider, *arguments) as process:
        assert (process.communicate()[1], process.returncode) == ("", 0)
    assert output() == [f"ROW{n}" for n in range(1, 7)]
    assert len(provider.exchanges) <= 6 + 2 * (kill == signal.SIGKILL)


@pytest.mark.exhaustive
def test_outside_kills_are_not_blamed_on_a_slow_row(provider):
    provider.delay, arguments = 1.5, [*write_rows(1), "-m", SONNET]
    for kill in range(1, limits.DEATHS + 2):
        with started(provider, *arguments) as process:
            wait_until(lambda: len(provider.exchanges) == kill, 15)  # noqa: B023
            time.sleep(0.7)
            process.kill()
    with started(provider, *arguments) as process:
        assert (process.wait(), output()) == (0, ["ROW1"])


async def _deadly(messages):
    if prompt_of(messages) == "row2":
        os.kill(os.getpid(), signal.SIGKILL)
    await asyncio.sleep(0.2)
    return "ok"


def deadly():
    return scripted(_deadly)


@pytest.mark.exhaustive
def test_a_row_that_kills_the_process_is_given_up_alone(provider):
    for _ in range(10):
        with started(provider, *write_rows(4), "--agent", f"{__name__}:deadly") as process:
            if process.wait() >= 0:
                break
    assert output("status") == ["done", "failed", "done", "done"]
    assert "given up" in output("error")[1]


async def _die(*_, **__):
    await asyncio.sleep(0.6)  # long enough for the lease to be renewed
    os.kill(os.getpid(), signal.SIGKILL)


async def _die_reading(_, events):
    async for _ in events:
        await _die()


def dies_in_a_hook():
    return scripted(capabilities=[Hooks(after_model_request=_die)])


def dies_in_a_stream():
    limits.IDLE_DEATHS = 2
    return scripted(capabilities=[ProcessEventStream(_die_reading)])


@pytest.mark.exhaustive
@pytest.mark.parametrize(("agent", "most"), [("dies_in_a_hook", 5), ("dies_in_a_stream", 7)])
def test_a_row_that_kills_the_process_around_its_request_is_given_up(provider, agent, most):
    for _ in range(most + 1):
        with started(provider, *write_rows(1), "--agent", f"{__name__}:{agent}") as process:
            process.wait()
    assert "given up" in output("error")[0]
