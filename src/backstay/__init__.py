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
    TimedOut,
    ToolsetUnavailable,
    UnpricedModel,
    Unverified,
)
from backstay.core.rejections import Rejected, VersionConflict
from backstay.core.requests import AlreadyDecided, Decision, NobodyToAsk, Request, RunPaused

if TYPE_CHECKING:
    from backstay.agent import create_deep_agent
    from backstay.capabilities.approvals.capability import Approvals
    from backstay.capabilities.backends.artifacts import ArtifactBackend
    from backstay.capabilities.context import ContextManagerCapability, EvictionCapability
    from backstay.capabilities.cost import CostTracking, Price
    from backstay.capabilities.durable import Durable, SkipOldEvents, idempotency_key
    from backstay.capabilities.files import DeepAgentDeps, LocalBackend, StateBackend
    from backstay.capabilities.loops import StuckLoopDetection
    from backstay.capabilities.patching import PatchToolCallsCapability
    from backstay.capabilities.planning import Planning
    from backstay.capabilities.shell.sandbox import Sandbox
    from backstay.capabilities.specs import capability_types
    from backstay.capabilities.subagents import SubAgent, SubAgents
    from backstay.capabilities.threads import ArtifactWorkspace, Session
    from backstay.capabilities.timeout import Timeout
    from backstay.capabilities.verify import Verify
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
    "Sandbox",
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
    "TimedOut",
    "Timeout",
    "ToolsetUnavailable",
    "UnpricedModel",
    "Unverified",
    "Verify",
    "VersionConflict",
    "capability_types",
    "create_deep_agent",
    "idempotency_key",
]

_MODULES = {
    "agent": "create_deep_agent",
    "capabilities.approvals.capability": "Approvals",
    "capabilities.backends.artifacts": "ArtifactBackend",
    "capabilities.context": "ContextManagerCapability EvictionCapability",
    "capabilities.cost": "CostTracking Price",
    "capabilities.durable": "Durable SkipOldEvents idempotency_key",
    "capabilities.files": "DeepAgentDeps LocalBackend StateBackend",
    "capabilities.loops": "StuckLoopDetection",
    "capabilities.patching": "PatchToolCallsCapability",
    "capabilities.planning": "Planning",
    "capabilities.shell.sandbox": "Sandbox",
    "capabilities.specs": "capability_types",
    "capabilities.subagents": "SubAgent SubAgents",
    "capabilities.threads": "ArtifactWorkspace Session",
    "capabilities.timeout": "Timeout",
    "capabilities.verify": "Verify",
    "workspace": "Artifact Store",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Importing pydantic-ai takes a second, which only programs that build an agent should pay.
        for module, names in _MODULES.items():
            if name in names.split():
                return getattr(import_module(f"backstay.{module}"), name)
        raise AttributeError(f"module 'backstay' has no attribute {name!r}")
