"""Retrying a model request that failed for a passing reason."""

import logging
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import TRANSIENT_MODEL_ERRORS, AbstractCapability, RetryOnModelErrors
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import ModelRequestContext

from backstay.agent.guarding import masker_of
from backstay.agent.stack import find
from backstay.core import limits
from backstay.core.text import one_line, printable

logger = logging.getLogger("backstay")


class Retries(RetryOnModelErrors[Any]):
    """pydantic-ai's retries with more patience. They yield to any that the user configured."""

    checkpointed = ()

    def __init__(self) -> None:
        super().__init__(max_attempts=limits.MODEL_ATTEMPTS, max_delay=limits.RETRY_AFTER_SECONDS)

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        others: list[object] = find(agent.root_capability, RetryOnModelErrors)
        return _Yielded() if any(other is not self for other in others) else self

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        if isinstance(error, TRANSIENT_MODEL_ERRORS):  # the waits can add up to minutes
            logger.warning(
                "The request to %s failed, at attempt %d of %d: %s",
                *(request_context.model.model_name, request_context.attempt, self.max_attempts),
                printable(one_line(masker_of(ctx).mask(str(error)), 200)),
            )
        return await super().on_model_request_error(
            ctx, request_context=request_context, error=error
        )


class _Yielded(AbstractCapability[Any]):
    checkpointed = ()
