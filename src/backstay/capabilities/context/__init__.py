"""Keeping the context small. Whatever is taken out of it can be read under `.backstay/`."""

from backstay.capabilities.context.eviction import EvictionCapability
from backstay.capabilities.context.manager import ContextManagerCapability

__all__ = ["ContextManagerCapability", "EvictionCapability"]
