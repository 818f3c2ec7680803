"""The provider keys that the command holds, which it keeps from models and from the store."""

import os

from backstay.core.masking import Rules
from backstay.store import sealed

_OTHER_NAMES = {
    *("ANTHROPIC_AUTH_TOKEN", "HF_TOKEN", sealed.KEY_VARIABLE),
    *("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_BEARER_TOKEN_BEDROCK"),
}


def held() -> list[str]:
    return [
        value
        for name, value in os.environ.items()
        if (name.endswith("_API_KEY") or name in _OTHER_NAMES) and not _is_dummy(value)
    ]


def masker() -> Rules:
    """For commands that build no agent."""
    keys = held()
    return Rules(lambda: keys, tokens=True, pii=False, private_key=sealed.private_key)


def mask(text: str) -> str:
    return masker().mask(text)


def _is_dummy(value: str) -> bool:
    """Local servers take any word as a key, such as `ollama`, and that word is no secret."""
    return len(value) < (12 if value.replace("-", "").isalpha() else 6)
