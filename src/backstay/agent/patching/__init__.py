"""Keeping tool calls and their results valid."""

from backstay.agent.patching.capability import PatchToolCallsCapability

__all__ = ["PatchToolCallsCapability"]
