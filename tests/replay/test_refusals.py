"""What cannot be replayed is refused, and says why."""

import asyncio
from dataclasses import dataclass

import pytest
from pydantic_ai import RunContext
from pydantic_ai.capabilities import (
    AbstractCapability,
    durable_operation,
)

from backstay import (
    NotReplayable,
    create_deep_agent,
)
from backstay.testing import Call, ScriptedModel
from tests.replay.support import using
from tests.support.helpers import results


@dataclass
class Nameless(AbstractCapability):
    @durable_operation("work")
    async def work(self, ctx: RunContext) -> None: ...


class Live(AbstractCapability):
    def durable_unsupported_reason(self, spec):
        return "it holds a live session; use the hosted one."


def opaque() -> asyncio.Lock: ...


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        (using(Nameless()), "id='...'"),
        (using(Live()), "use the hosted one"),
        ({"output_type": opaque}, "return annotation"),
    ],
)
def test_what_cannot_be_replayed_is_refused_up_front(options, fix):
    with pytest.raises(ValueError, match=fix):
        create_deep_agent("test", durable=True, **options)


@pytest.mark.parametrize("capability", [Nameless(id="late"), Live()])
async def test_what_is_added_to_a_run_is_refused_before_any_request(capability):
    model = ScriptedModel(["done"])
    with pytest.raises(NotReplayable):
        await create_deep_agent(model, durable=True).run("go", capabilities=[capability])
    assert model.played == []


async def test_a_result_that_cannot_be_recorded_is_not_fetched_twice():
    calls = []

    def fetch():
        calls.append(1)
        return object()

    agent = create_deep_agent(ScriptedModel([Call("fetch"), "done"]), tools=[fetch], durable=True)
    with pytest.raises(NotReplayable, match="Return text"):
        await agent.run("go", run_id="r")
    assert "outcome is unknown" in results(await agent.run("go", run_id="r"))[0]
    assert calls == [1]
