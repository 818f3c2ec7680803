"""pydantic-ai tells hooks of a cancellation before it stops the step, which meanwhile goes on."""

import asyncio
from collections import Counter
from contextlib import suppress
from itertools import count

import pytest
from pydantic_ai import TextOutput
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import RunCancelled

from backstay import Approvals, Decision, Durable, Store, create_deep_agent
from backstay.testing import Call, ScriptedModel


class Pause(AbstractCapability):
    """Cancels the run at the nth of its hooks, which ends just as the cancellation reaches it."""

    def __init__(self, nth, by):
        self.left, self.by = count(nth, -1), by
        self.task = self.first = None

    async def _pause(self, ctx):
        self.first = self.first or ctx
        if next(self.left) == 0:
            (self.task if self.by == "task" else self.first).cancel()
            with suppress(asyncio.CancelledError):
                await asyncio.Future()

    async def wrap_model_request(self, ctx, *, request_context, handler):
        await self._pause(ctx)
        return await handler(request_context)

    async def before_model_request(self, ctx, request_context):
        await self._pause(ctx)
        return request_context

    async def after_model_request(self, ctx, *, response, **_):
        await self._pause(ctx)
        return response

    async def before_tool_validate(self, ctx, *, args, **_):
        await self._pause(ctx)
        return args

    async def before_tool_execute(self, ctx, *, args, **_):
        await self._pause(ctx)
        return args

    async def wrap_output_process(self, ctx, *, output, handler, **_):
        await self._pause(ctx)
        return await handler(output)

    async def before_output_process(self, ctx, *, output, **_):
        await self._pause(ctx)
        return output


@pytest.mark.parametrize("by", ["task", "context"])
@pytest.mark.parametrize("nth", range(31))  # all hooks, until `publish` has begun
async def test_nothing_is_done_twice_wherever_a_cancellation_falls(tmp_path, nth, by):
    effects, pause = Counter(), Pause(nth, by)

    async def pay(invoice: str) -> str:
        effects[invoice] += 1
        return "Paid."

    async def ship() -> str:
        effects["ship"] += 1
        return "Shipped."

    async def publish(text: str) -> str:
        effects["publish"] += 1
        return text

    async def approve(request):
        return Decision("approved", "alice")

    script = [Call("pay", invoice="a"), Call("ship"), Call("task", prompt="Pay b."), "Done."]
    agent = create_deep_agent(
        ScriptedModel(script, tasks={"Pay b.": [Call("pay", invoice="b"), "Paid."]}),
        tools=[pay, ship],
        output_type=TextOutput(publish),
        capabilities=[Approvals("ship", handler=approve), pause],
        durable=Durable(Store(tmp_path / "store.db")),
    )
    pause.task = asyncio.create_task(agent.run("Go.", run_id="r"))
    with pytest.raises(asyncio.CancelledError if by == "task" else RunCancelled):
        await pause.task
    assert (await agent.run("Go.", run_id="r")).output == "Done."
    assert effects == {"a": 1, "b": 1, "ship": 1, "publish": 1}


async def test_a_stream_that_was_left_early_still_gives_its_output(store):
    agent = create_deep_agent(ScriptedModel(["All is well."]), durable=Durable(store))
    async with agent.run_stream("Go.") as stream:
        pass
    assert await asyncio.wait_for(stream.get_output(), 30) == "All is well."
