"""Checking the work when the model says that it is done."""

from backstay.capabilities.verify.capability import Verify

__all__ = ["Verify"]
