"""`drive`, which the command, the chat, the console and Airflow share."""

import asyncio
import gc
import os
import weakref

import pytest
from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelAuthenticationError

from backstay import Approvals, CostTracking, Durable, Store, create_deep_agent
from backstay.guards import InputGuard, OutputGuard
from backstay.runner.drive import RunSpec, drive
from backstay.runtime.drain import Drain
from backstay.store import runs
from backstay.testing import Call, ScriptedModel


def act() -> str:
    return "acted"


def spec_of(store, *capabilities, script=None, tools=(act,), **options):
    agent = create_deep_agent(
        ScriptedModel(script or [Call("act"), "Done."]), tools=tools, **options
    )
    return RunSpec(agent=agent, run_id="r", store=store, prompt="go", capabilities=capabilities)


def failing(error):
    def act() -> str:
        raise error

    return {"tools": [act]}


@pytest.mark.parametrize(
    ("added", "options", "expected"),
    [
        ([], {}, ("done", "done", None)),
        ([Approvals("act")], {}, ("paused", "waiting", "answer")),
        ([CostTracking(1)], {}, ("price", "failed", "price")),
        ([], {"script": [Call("act")] * 20}, ("loop", "stopped", "hint")),
        ([OutputGuard(lambda text: False)], {}, ("guard", "stopped", "hint")),
        ([InputGuard(lambda text: False)], {}, ("guard", "stopped", "change")),
        ([], failing(ModelAuthenticationError("m", "no")), ("key", "failed", "retry")),
        ([], failing(OSError("no")), ("error", "failed", "retry")),
    ],
)
async def test_an_outcome_says_what_the_store_does_and_how_to_go_on(added, options, expected):
    outcome = await drive(spec_of(store := Store(), *added, **options))
    ending = outcome.ending
    assert (ending.cause, ending.status, ending.way_on) == expected
    assert store.read_sync(runs.get, "r").status == ending.status
    assert bool(outcome.reason) == (outcome.result is None)


async def test_the_agent_and_the_environment_stay_as_they_are(tmp_path):
    own, other, environment = Store(tmp_path / "own.db"), Store(), dict(os.environ)
    spec = spec_of(other, durable=Durable(own))
    assert (await drive(spec)).result.output == "Done."
    await spec.agent.run("go", run_id="direct")
    assert [[run.id for run in s.read_sync(runs.recent, 9)] for s in (own, other)] == [
        ["direct"],
        ["r"],
    ]
    assert os.environ == environment


@pytest.mark.parametrize("is_drained", [True, False])
async def test_only_a_drained_cancellation_is_an_outcome(is_drained):
    began, drain = asyncio.Event(), Drain()

    async def act() -> str:
        if not began.is_set():
            began.set()
            await asyncio.sleep(0.2)
        return "acted"

    spec = spec_of(Store(), tools=[act])
    task = asyncio.create_task(drive(spec, drain))
    await began.wait()
    if is_drained:
        await drain.close(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() != is_drained
    if is_drained:
        assert task.result().ending.status == "interrupted"
        assert task.result().messages[1].tool_calls
    assert (await drive(spec)).result.output == "Done."


async def test_a_run_lets_go_of_its_earlier_steps():
    managers, alive = [], []

    async def act(ctx: RunContext, n: int) -> int:
        managers.append(weakref.ref(ctx.tool_manager))
        if n == 11:
            gc.collect()
            alive.extend(filter(None, (manager() for manager in managers)))
        return n

    script = [*(Call("act", n=n) for n in range(12)), "Done."]
    await drive(spec_of(Store(), script=script, tools=[act]))
    assert 0 < len(alive) <= 3
