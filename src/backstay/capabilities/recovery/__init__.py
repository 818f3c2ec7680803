"""Going on after a provider or a model has failed."""

from backstay.capabilities.recovery.capability import Recovery
from backstay.capabilities.recovery.retries import Retries

__all__ = ["Recovery", "Retries"]
