"""Retrying a model request after a transient error."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import (
    TRANSIENT_MODEL_ERRORS,
    AbstractCapability,
    CombinedCapability,
    RetryOnModelErrors,
)
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, StreamedResponse

from backstay.core import limits
from backstay.core.errors import ToolsetUnavailable
from backstay.core.text import printable
from backstay.runtime import model_errors
from backstay.runtime.model_layer import ModelCall, ModelLayer
from backstay.runtime.run import Run, capabilities_of_type
from backstay.runtime.streams import RestartingStream, restarted

logger = logging.getLogger("backstay")


class Retries(RetryOnModelErrors[Any]):
    """pydantic-ai's retries with higher limits. They yield to any that the user configured."""

    checkpointed = ()

    def __init__(self) -> None:
        super().__init__(
            retry_on=is_transient,
            max_attempts=limits.MODEL_ATTEMPTS,
            initial_delay=limits.FIRST_RETRY_SECONDS,
            max_delay=limits.RETRY_AFTER_SECONDS,
        )

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        others: list[object] = capabilities_of_type(agent.root_capability, RetryOnModelErrors)
        return CombinedCapability([]) if any(other is not self for other in others) else self

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        if is_transient(error):
            await _warn(ctx, error, request_context.attempt, self.max_attempts)
        return await super().on_model_request_error(
            ctx, request_context=request_context, error=error
        )


class StreamRetries(ModelLayer):
    """Asks again when a stream fails after it has begun, by the run's policy for retries."""

    def __init__(self, wrapped: Model, ctx: RunContext[Any]) -> None:
        super().__init__(wrapped)
        self._ctx = ctx

    @asynccontextmanager
    async def stream(self, call: ModelCall) -> AsyncIterator[StreamedResponse]:
        ctx, attempt = call.ctx or self._ctx, 1
        opened: list[RestartingStream] = []

        async def should_retry(error: Exception) -> bool:
            nonlocal attempt
            # Until the first event, pydantic-ai retries, and can turn to a fallback model too.
            if not (opened and opened[0].has_begun and is_transient(error)):
                return False
            policy = _policy(ctx) or Retries()
            backoff = policy.initial_delay * 2 ** (attempt - 1) * random.uniform(0.5, 1)
            delay = getattr(error, "retry_after", None) or min(backoff, policy.max_delay)
            if attempt >= policy.max_attempts or delay > policy.max_delay:
                return False
            await _warn(ctx, error, attempt, policy.max_attempts)
            await asyncio.sleep(delay)
            await Run.of(ctx).drain.admit()
            attempt += 1
            return True

        async with restarted(
            lambda: call.stream(self.wrapped), should_retry, ctx.run_step
        ) as stream:
            opened.append(stream)
            yield stream


def is_transient(error: Exception) -> bool:
    """Whether the same request may succeed later."""
    if model_errors.is_overflow(error):
        return False
    if isinstance(error, ExceptionGroup):  # of a FallbackModel
        return any(map(is_transient, error.exceptions))
    is_unsorted = type(error) is ModelAPIError and error.in_stream
    return is_unsorted or isinstance(error, TRANSIENT_MODEL_ERRORS)


def is_outage(error: Exception) -> bool:
    """Whether a provider, a database or an MCP server is down, so that a later attempt may work."""
    return isinstance(error, ToolsetUnavailable) or is_transient(error)


def is_final(ctx: RunContext[Any], error: Exception, attempt: int) -> bool:
    """Whether the same request will not be sent again after this error."""
    policy = _policy(ctx)
    return not (policy and is_transient(error) and attempt < policy.max_attempts)


def _policy(ctx: RunContext[Any]) -> Any:
    return next(iter(Run.of(ctx).all(RetryOnModelErrors)), None)


async def _warn(ctx: RunContext[Any], error: Exception, attempt: int, attempts: int) -> None:
    """Say why nothing is happening, since the waits can add up to minutes."""
    said = Run.of(ctx).masker.mask(model_errors.headline(model_errors.last_failure(error)))
    logger.warning("Attempt %d of %d: %s", attempt, attempts, printable(said))
    if attempt < attempts:
        facts = {"attempt": attempt, "attempts": attempts, "reason": said}
        await Run.of(ctx).report("retrying", step=max(ctx.run_step - 1, 0), **facts)
