"""Keeping tool calls and their results valid."""

from backstay.capabilities.patching.capability import PatchToolCallsCapability

__all__ = ["PatchToolCallsCapability"]
