"""Keeping `run_stream` from ending a run too early.

It takes a response for the answer on a `FinalResultEvent`, at the first word, and cannot go on
after that. Without the event it goes on as any other run does.
"""

from collections.abc import AsyncIterable
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import (
    AgentStreamEvent,
    FinalResultEvent,
    ModelResponse,
    ModelResponseRejectedEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPartDelta,
    ToolCallPart,
)

from backstay.capabilities.approvals.handler import ApprovalHandler
from backstay.capabilities.durable.inbox import RunInbox
from backstay.capabilities.recovery.capability import is_unfinished, unfinished_error
from backstay.runtime import upstream
from backstay.runtime.run import Feature, Run

_STARTS_AGAIN = "\n\n[The response broke off, and starts again.]\n\n"


class NoEarlyAnswer(Feature):
    """Holds back `FinalResultEvent` while a message waits or a person may have to be asked."""

    is_inherited = False

    _is_answering = _was_cut = False
    _unfinished: ModelResponse | None = None

    async def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        held, has_call = None, False
        async for event in super().wrap_run_event_stream(ctx, stream=stream):
            if isinstance(event, PartStartEvent):
                has_call |= isinstance(event.part, ToolCallPart)
            if isinstance(event, ModelResponseRejectedEvent) and self._is_answering:
                # `stream_text` cannot take back what it has given.
                yield PartDeltaEvent(index=0, delta=TextPartDelta(_STARTS_AGAIN))
            if not isinstance(event, FinalResultEvent):
                yield event
            elif self._must_wait(ctx):
                continue
            elif event.tool_name is None and _may_ask(ctx):
                held = event  # "I will send it now" may come before a call that needs approval
            elif await _may_end(ctx):
                self._is_answering = True
                yield event
        if held and not (has_call or self._unfinished) and await _may_end(ctx):
            self._is_answering = True
            yield held

    async def after_model_request(
        self, ctx: RunContext[Any], *, response: ModelResponse, **_: Any
    ) -> ModelResponse:
        self._unfinished = response if is_unfinished(response) else None
        self._was_cut |= self._unfinished is not None
        return response

    async def before_output_process(self, ctx: RunContext[Any], *, output: Any, **_: Any) -> Any:
        if self._is_answering and self._unfinished and not ctx.partial_output:
            raise unfinished_error(self._unfinished)
        return output

    def _must_wait(self, ctx: RunContext[Any]) -> bool:
        """Whether this response may be only part of the answer, or is a replayed non-final one."""
        journal = Run.of(ctx).journal
        if not journal.is_replayed(ctx):
            return self._was_cut
        return self._was_cut or not journal.is_finished or ctx.run_step < journal.answered_steps


def _may_ask(ctx: RunContext[Any]) -> bool:
    is_gated = any(tool.tool_def.kind == "unapproved" for tool in upstream.tools_of(ctx).values())
    return is_gated or bool(Run.of(ctx).all(ApprovalHandler))


async def _may_end(ctx: RunContext[Any]) -> bool:
    """Whether no message is waiting. If none is, later ones are refused."""
    run = Run.of(ctx)
    return not run.is_durable or await run.state(RunInbox).close_early(ctx.run_step)
