"""Retrying a model request that failed for a passing reason."""

from typing import Any

from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, RetryOnModelErrors

from backstay.agent.stack import find
from backstay.core import limits


class Retries(RetryOnModelErrors[Any]):
    """pydantic-ai's retries with more patience. They yield to any that the user configured."""

    checkpointed = ()

    def __init__(self) -> None:
        super().__init__(max_attempts=limits.MODEL_ATTEMPTS, max_delay=limits.RETRY_AFTER_SECONDS)

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        others: list[object] = find(agent.root_capability, RetryOnModelErrors)
        return _Yielded() if any(other is not self for other in others) else self


class _Yielded(AbstractCapability[Any]):
    checkpointed = ()
