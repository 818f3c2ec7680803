"""Backstay: leave LLM agents running unattended."""

from importlib import import_module
from typing import TYPE_CHECKING

from backstay.core.errors import (
    BackstayError,
    NotReplayable,
    RunBusy,
    RunDeposed,
    RunMismatch,
    RunStopped,
    StoreError,
)

if TYPE_CHECKING:
    from backstay.agent import (
        DeepAgentDeps,
        Durable,
        LocalBackend,
        StateBackend,
        create_deep_agent,
        idempotency_key,
    )
    from backstay.store import Store

__all__ = [
    "BackstayError",
    "DeepAgentDeps",
    "Durable",
    "LocalBackend",
    "NotReplayable",
    "RunBusy",
    "RunDeposed",
    "RunMismatch",
    "RunStopped",
    "StateBackend",
    "Store",
    "StoreError",
    "create_deep_agent",
    "idempotency_key",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Importing pydantic-ai takes a second, which only programs that build an agent should pay.
        if name not in __all__:
            raise AttributeError(f"module 'backstay' has no attribute {name!r}")
        return getattr(
            import_module("backstay.store" if name == "Store" else "backstay.agent"), name
        )
