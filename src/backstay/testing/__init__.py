"""A scripted model, for testing agents without a provider."""

from backstay.testing.scripted import Call, ScriptedModel, ScriptExhausted, Turn

__all__ = ["Call", "ScriptExhausted", "ScriptedModel", "Turn"]
