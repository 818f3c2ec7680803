"""The deep agent, and the capabilities that it is made of."""

from backstay.agent.approvals import Approvals
from backstay.agent.backends.artifacts import ArtifactBackend
from backstay.agent.context import ContextManagerCapability, EvictionCapability
from backstay.agent.cost import CostTracking, Price
from backstay.agent.durable import Durable, idempotency_key
from backstay.agent.factory import create_deep_agent
from backstay.agent.files import DeepAgentDeps, LocalBackend, StateBackend
from backstay.agent.loops import StuckLoopDetection
from backstay.agent.patching import PatchToolCallsCapability
from backstay.agent.planning import Planning
from backstay.agent.shared import ArtifactWorkspace, Session
from backstay.agent.specs import capability_types
from backstay.agent.subagents import SubAgent, SubAgents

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
    "StateBackend",
    "StuckLoopDetection",
    "SubAgent",
    "SubAgents",
    "capability_types",
    "create_deep_agent",
    "idempotency_key",
]
