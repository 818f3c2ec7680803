"""`run_stream` takes a response for the answer at its first word, and cannot go on after it.

It does so on a `FinalResultEvent`. Without that event it goes on as any other run does.
"""

from collections.abc import AsyncIterable
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import AgentStreamEvent, FinalResultEvent, PartStartEvent, ToolCallPart

from backstay.agent.durable.asking import Asker
from backstay.agent.durable.driver import Driver
from backstay.agent.stack import find


class NoEarlyAnswer(AbstractCapability[Any]):
    """Keeps `run_stream` from ending before a message is heard, or a person is asked."""

    checkpointed = ()

    def for_subagent(self, ctx: RunContext[Any]) -> None:
        return None

    async def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        held, has_call = None, False
        async for event in super().wrap_run_event_stream(ctx, stream=stream):
            if isinstance(event, PartStartEvent):
                has_call |= isinstance(event.part, ToolCallPart)
            if not isinstance(event, FinalResultEvent):
                yield event
            elif event.tool_name is None and _may_ask(ctx):
                held = event  # "I will send it now" may come before a call that needs approval
            elif await _may_end(ctx):
                yield event
        if held and not has_call and await _may_end(ctx):
            yield held


def _may_ask(ctx: RunContext[Any]) -> bool:
    tools = (ctx.tool_manager.tools if ctx.tool_manager else None) or {}
    is_gated = any(tool.tool_def.kind == "unapproved" for tool in tools.values())
    return is_gated or bool(find(ctx.root_capability, Asker))


async def _may_end(ctx: RunContext[Any]) -> bool:
    """If so, messages are refused from now on."""
    drivers = find(ctx.root_capability, Driver)
    return not drivers or await drivers[0].mailbox.close_early(ctx.run_step)
