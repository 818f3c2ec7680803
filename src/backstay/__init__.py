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
from backstay.core.rejections import Rejected, VersionConflict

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
    from backstay.workspace import Artifact, Store

__all__ = [
    "Artifact",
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
    "Rejected",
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
    "VersionConflict",
    "create_deep_agent",
    "idempotency_key",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Importing pydantic-ai takes a second, which only programs that build an agent should pay.
        if name not in __all__:
            raise AttributeError(f"module 'backstay' has no attribute {name!r}")
        layer = "workspace" if name in ("Artifact", "Store") else "agent"
        return getattr(import_module(f"backstay.{layer}"), name)
