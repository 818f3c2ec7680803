"""Backstay: leave LLM agents running unattended."""

from importlib import import_module
from typing import TYPE_CHECKING

from backstay.core.errors import (
    BackstayError,
    BudgetExceeded,
    ContextOverflow,
    NotReplayable,
    RunBusy,
    RunDeposed,
    RunMismatch,
    RunStopped,
    StoreError,
    StuckLoopError,
    UnpricedModel,
)

if TYPE_CHECKING:
    from backstay.agent import (
        ContextManagerCapability,
        CostTracking,
        DeepAgentDeps,
        Durable,
        EvictionCapability,
        LocalBackend,
        PatchToolCallsCapability,
        Price,
        StateBackend,
        StuckLoopDetection,
        create_deep_agent,
        idempotency_key,
    )
    from backstay.store import Store

__all__ = [
    "BackstayError",
    "BudgetExceeded",
    "ContextManagerCapability",
    "ContextOverflow",
    "CostTracking",
    "DeepAgentDeps",
    "Durable",
    "EvictionCapability",
    "LocalBackend",
    "NotReplayable",
    "PatchToolCallsCapability",
    "Price",
    "RunBusy",
    "RunDeposed",
    "RunMismatch",
    "RunStopped",
    "StateBackend",
    "Store",
    "StoreError",
    "StuckLoopDetection",
    "StuckLoopError",
    "UnpricedModel",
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
