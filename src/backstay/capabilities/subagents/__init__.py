"""Handing work to a child run that has a fresh context and all of its parent's safeguards."""

from backstay.capabilities.subagents.capability import SubAgents
from backstay.capabilities.subagents.children import SubAgent

__all__ = ["SubAgent", "SubAgents"]
