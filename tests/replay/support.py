"""Crashing a run, and resuming it."""

import pytest

from backstay import (
    Durable,
    create_deep_agent,
)
from backstay.testing import ScriptedModel
from tests.support.helpers import Crash, crash_once


async def crash_and_resume(turns, options, *, store=None, **run_options):
    """Fail after these turns, then resume with a new agent. No turn may be asked for twice."""
    model = ScriptedModel([*turns, crash_once("done")])

    def attempt():
        agent = create_deep_agent(model, durable=Durable(store), **options())
        return agent.run("go", run_id="r", **run_options)

    with pytest.raises(Crash):
        await attempt()
    result = await attempt()
    assert (result.output, model.played) == ("done", [*range(len(turns) + 1), len(turns)])
    return result


def counter():
    def ping() -> str:
        ping.calls += 1
        return f"pong {ping.calls}"

    ping.calls = 0
    return ping


def using(capability):
    return {"capabilities": [capability]}
