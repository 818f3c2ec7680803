"""Keeping the context small. Whatever is taken out of it can be read under `.backstay/`."""

from backstay.agent.context.eviction import EvictionCapability
from backstay.agent.context.manager import ContextManagerCapability

__all__ = ["ContextManagerCapability", "EvictionCapability"]
