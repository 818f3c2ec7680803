"""Backstay: leave LLM agents running unattended."""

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
    UnknownRun,
    UnpricedModel,
    Unverified,
)
from backstay.core.lazy import lazy_names
from backstay.core.rejections import Rejected, VersionConflict
from backstay.core.requests import AlreadyDecided, Decision, NobodyToAsk, Request, RunPaused

if TYPE_CHECKING:
    from backstay.agent import create_deep_agent
    from backstay.capabilities.approvals.capability import Approvals
    from backstay.capabilities.approvals.deferrals import Sleep, WaitFor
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
    from backstay.capabilities.waits import Waits
    from backstay.runner.batch.batch import Batch
    from backstay.runner.worker import Worker
    from backstay.store.batches import BatchInfo, RowInfo
    from backstay.store.run_info import RunInfo
    from backstay.workspace import Artifact, Store

__all__ = [
    "AlreadyDecided",
    "Approvals",
    "Artifact",
    "ArtifactBackend",
    "ArtifactWorkspace",
    "BackstayError",
    "Batch",
    "BatchInfo",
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
    "RowInfo",
    "RunBusy",
    "RunDeposed",
    "RunFinished",
    "RunInfo",
    "RunMismatch",
    "RunPaused",
    "RunStopped",
    "Sandbox",
    "Session",
    "SkipOldEvents",
    "Sleep",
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
    "UnknownRun",
    "UnpricedModel",
    "Unverified",
    "Verify",
    "VersionConflict",
    "WaitFor",
    "Waits",
    "Worker",
    "capability_types",
    "create_deep_agent",
    "idempotency_key",
]

_MODULES = {
    "agent": "create_deep_agent",
    "capabilities.approvals.capability": "Approvals",
    "capabilities.approvals.deferrals": "Sleep WaitFor",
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
    "capabilities.waits": "Waits",
    "runner.batch.batch": "Batch",
    "runner.worker": "Worker",
    "store.batches": "BatchInfo RowInfo",
    "store.run_info": "RunInfo",
    "workspace": "Artifact Store",
}

if not TYPE_CHECKING:
    # Importing pydantic-ai takes a second, which only programs that build an agent should pay.
    __getattr__ = lazy_names(__name__, _MODULES)
