"""Backstay: leave LLM agents running unattended."""

from importlib import import_module
from typing import TYPE_CHECKING

from backstay.core.errors import (
    BackstayError,
    BudgetExceeded,
    ContextOverflow,
    GuardBlocked,
    InvalidConfig,
    NotReplayable,
    RunBusy,
    RunDeposed,
    RunFinished,
    RunMismatch,
    RunStopped,
    StoppedByPerson,
    StoreError,
    StuckLoopError,
    ToolsetUnavailable,
    UnpricedModel,
)
from backstay.core.rejections import Rejected, VersionConflict
from backstay.core.requests import AlreadyDecided, Decision, NobodyToAsk, Request, RunPaused

if TYPE_CHECKING:
    from backstay.agent import (
        Approvals,
        ArtifactBackend,
        ArtifactWorkspace,
        ContextManagerCapability,
        CostTracking,
        DeepAgentDeps,
        Durable,
        EvictionCapability,
        LocalBackend,
        PatchToolCallsCapability,
        Planning,
        Price,
        Session,
        SkipOldEvents,
        StateBackend,
        StuckLoopDetection,
        SubAgent,
        SubAgents,
        capability_types,
        create_deep_agent,
        idempotency_key,
    )
    from backstay.workspace import Artifact, Store

__all__ = [
    "AlreadyDecided",
    "Approvals",
    "Artifact",
    "ArtifactBackend",
    "ArtifactWorkspace",
    "BackstayError",
    "BudgetExceeded",
    "ContextManagerCapability",
    "ContextOverflow",
    "CostTracking",
    "Decision",
    "DeepAgentDeps",
    "Durable",
    "EvictionCapability",
    "GuardBlocked",
    "InvalidConfig",
    "LocalBackend",
    "NobodyToAsk",
    "NotReplayable",
    "PatchToolCallsCapability",
    "Planning",
    "Price",
    "Rejected",
    "Request",
    "RunBusy",
    "RunDeposed",
    "RunFinished",
    "RunMismatch",
    "RunPaused",
    "RunStopped",
    "Session",
    "SkipOldEvents",
    "StateBackend",
    "StoppedByPerson",
    "Store",
    "StoreError",
    "StuckLoopDetection",
    "StuckLoopError",
    "SubAgent",
    "SubAgents",
    "ToolsetUnavailable",
    "UnpricedModel",
    "VersionConflict",
    "capability_types",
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
