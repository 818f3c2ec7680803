"""A line in the task's log for each tool call."""

import logging
import time
from typing import Any

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.capabilities import AbstractCapability, ValidatedToolArgs, WrapToolExecuteHandler
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred
from pydantic_ai.messages import ModelResponse, NativeToolCallPart, ToolCallPart
from pydantic_ai.models import ModelRequestContext

from backstay.airflow import masking
from backstay.core.text import one_line
from backstay.runtime.run import Run

logger = logging.getLogger("airflow.task.backstay")


class ToolLog(AbstractCapability[Any]):
    """Logs each tool call. Every line names its call, as parallel calls are interleaved."""

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        handler: WrapToolExecuteHandler,
    ) -> Any:
        label = one_line(f"Tool {call.tool_name} [{call.tool_call_id}]", 300)
        if _is_replayed(ctx, call):
            logger.info("%s replayed", label)
            return await handler(args)
        logger.info("%s started", label)
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("%s arguments: %s", label, masking.mask(call.args_as_json_str()))
        start = time.monotonic()
        try:
            result = await handler(args)
        except (ApprovalRequired, CallDeferred):
            logger.info("%s waits for an answer", label)
            raise
        except Exception as error:
            reason = one_line(masking.mask(f"{type(error).__name__}: {error}"), 500)
            logger.warning("%s failed after %.2f s: %s", label, time.monotonic() - start, reason)
            raise
        logger.info("%s returned in %.2f s", label, time.monotonic() - start)
        return result

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        is_replayed = Run.of(ctx).journal.is_replayed(ctx)
        for part in response.parts:
            if isinstance(part, NativeToolCallPart):
                label = one_line(f"Tool {part.tool_name} [{part.tool_call_id}]", 300)
                logger.info("%s %s", label, "replayed" if is_replayed else "ran at the provider")
        return response


def _is_replayed(ctx: RunContext[Any], call: ToolCallPart) -> bool:
    journal, step = Run.of(ctx).journal, ctx.run_step
    return call.tool_call_id in journal.recorded_calls(step, only_done=not journal.is_past(step))
