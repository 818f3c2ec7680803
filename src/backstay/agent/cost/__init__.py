"""Counting what requests cost, and keeping that within a budget."""

from backstay.agent.cost.prices import Price
from backstay.agent.cost.tracking import CostTracking

__all__ = ["CostTracking", "Price"]
