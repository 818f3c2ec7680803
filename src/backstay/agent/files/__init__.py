"""The model's file tools, on any pydantic-ai workspace."""

from backstay.agent.backends.local import LocalBackend
from backstay.agent.backends.state import StateBackend
from backstay.agent.files.capability import DeepAgentDeps, Files

__all__ = ["DeepAgentDeps", "Files", "LocalBackend", "StateBackend"]
