"""Handing work to a child run that has a fresh context and all of its parent's safeguards."""

from backstay.agent.subagents.capability import SubAgents
from backstay.agent.subagents.children import SubAgent

__all__ = ["SubAgent", "SubAgents"]
