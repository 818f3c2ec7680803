"""Counting what requests cost, and keeping that within a budget."""

from backstay.capabilities.cost.capability import CostTracking
from backstay.capabilities.cost.prices import Price

__all__ = ["CostTracking", "Price"]
