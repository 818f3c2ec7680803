"""The deep agent, and the capabilities that it is made of."""

from importlib import import_module
from typing import TYPE_CHECKING

from backstay.agent.backends.artifacts import ArtifactBackend
from backstay.agent.context import ContextManagerCapability, EvictionCapability
from backstay.agent.cost import CostTracking, Price
from backstay.agent.durable import Durable, SkipOldEvents, idempotency_key
from backstay.agent.factory import create_deep_agent
from backstay.agent.files import DeepAgentDeps, LocalBackend, StateBackend
from backstay.agent.loops import StuckLoopDetection
from backstay.agent.patching import PatchToolCallsCapability
from backstay.agent.planning import Planning
from backstay.agent.specs import capability_types
from backstay.agent.subagents import SubAgent, SubAgents

_ON_DEMAND = {"Approvals": "approvals", "ArtifactWorkspace": "shared", "Session": "shared"}

if TYPE_CHECKING:
    from backstay.agent.approvals import Approvals
    from backstay.agent.shared import ArtifactWorkspace, Session
else:

    def __getattr__(name: str) -> object:
        # An agent with only the defaults should not wait for these to load.
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_ON_DEMAND[name]}"), name)


__all__ = [
    "Approvals",
    "ArtifactBackend",
    "ArtifactWorkspace",
    "ContextManagerCapability",
    "CostTracking",
    "DeepAgentDeps",
    "Durable",
    "EvictionCapability",
    "LocalBackend",
    "PatchToolCallsCapability",
    "Planning",
    "Price",
    "Session",
    "SkipOldEvents",
    "StateBackend",
    "StuckLoopDetection",
    "SubAgent",
    "SubAgents",
    "capability_types",
    "create_deep_agent",
    "idempotency_key",
]
