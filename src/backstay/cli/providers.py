"""What the environment says about providers: their keys, a model, and where it is served."""

import os

from backstay.cli.exits import UsageError
from backstay.core.masking import Rules
from backstay.store import sealed

_MODEL_FOR_KEY = {
    "ANTHROPIC_API_KEY": "anthropic:claude-sonnet-5-6",
    "OPENAI_API_KEY": "openai:gpt-6.2-sol",
    "OPENROUTER_API_KEY": "openrouter:anthropic/claude-sonnet-5.6",
}
# Other servers mostly speak only Chat Completions, over which OpenAI's newest models have no tools.
_COMPATIBLE_MODEL = "openai-chat:gpt-5.5"
_ENDPOINTS = ("ANTHROPIC_BASE_URL", "OPENAI_BASE_URL", "OLLAMA_BASE_URL")
_NO_MODEL = """\
No model was given, and no provider key is set. Do one of these:
  set ANTHROPIC_API_KEY, OPENAI_API_KEY or OPENROUTER_API_KEY
  for a local OpenAI-compatible server, set OPENAI_BASE_URL=http://localhost:8000/v1
    and pass --model openai-chat:NAME
  try `backstay demo`, which needs no key"""
_OTHER_KEYS = {
    *("ANTHROPIC_AUTH_TOKEN", "HF_TOKEN", sealed.KEY_VARIABLE),
    *("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_BEARER_TOKEN_BEDROCK"),
}


def default_model() -> str:
    if model := os.environ.get("BACKSTAY_MODEL"):
        return model
    for key, model in _MODEL_FOR_KEY.items():
        if os.environ.get(key):
            is_compatible = key == "OPENAI_API_KEY" and os.environ.get("OPENAI_BASE_URL")
            return _COMPATIBLE_MODEL if is_compatible else model
    raise UsageError(_NO_MODEL)


def endpoints() -> dict[str, str]:
    """Where models are reached, so that a resumed run does not turn to a different server."""
    return {name: url for name in _ENDPOINTS if (url := os.environ.get(name)) and "@" not in url}


def keys() -> list[str]:
    """The provider keys in the environment, to be kept from models and from the store."""
    return [
        value
        for name, value in os.environ.items()
        if (name.endswith("_API_KEY") or name in _OTHER_KEYS) and not _is_dummy(value)
    ]


def masker() -> Rules:
    """A masker of those keys and of known formats, for commands that build no agent."""
    held = keys()
    return Rules(lambda: held, tokens=True, pii=False, private_key=sealed.private_key)


def _is_dummy(value: str) -> bool:
    """Whether a key is a mere word, such as `ollama`. Local servers take any."""
    return len(value) < (12 if value.replace("-", "").isalpha() else 6)
