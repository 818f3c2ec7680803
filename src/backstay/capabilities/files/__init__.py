"""The model's file tools, on any pydantic-ai workspace."""

from backstay.capabilities.backends.local import LocalBackend
from backstay.capabilities.backends.state import StateBackend
from backstay.capabilities.files.capability import DeepAgentDeps, Files

__all__ = ["DeepAgentDeps", "Files", "LocalBackend", "StateBackend"]
