"""Going on after a provider or a model has failed."""

from backstay.agent.recovery.capability import Recovery
from backstay.agent.recovery.retries import Retries

__all__ = ["Recovery", "Retries"]
