"""Testing agents without a provider: a scripted model, and the replay of exported runs."""

from backstay.core.errors import InvalidExport
from backstay.runner.exports import Recording
from backstay.testing.replaying import ReplayMismatch, replay
from backstay.testing.scripted import Call, ScriptedModel, ScriptExhausted, Turn

__all__ = [
    "Call",
    "InvalidExport",
    "Recording",
    "ReplayMismatch",
    "ScriptExhausted",
    "ScriptedModel",
    "Turn",
    "replay",
]
