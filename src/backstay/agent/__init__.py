"""The deep agent, and the capabilities that it is made of."""

from backstay.agent.durable import Durable, idempotency_key
from backstay.agent.factory import create_deep_agent
from backstay.agent.files import DeepAgentDeps, LocalBackend, StateBackend

__all__ = [
    "DeepAgentDeps",
    "Durable",
    "LocalBackend",
    "StateBackend",
    "create_deep_agent",
    "idempotency_key",
]
