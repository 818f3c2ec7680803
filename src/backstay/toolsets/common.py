"""What the toolsets share: how tools are named, and how the model hears of a failure."""

import re

from pydantic_ai.exceptions import ModelRetry, ToolFailed

from backstay.core import limits
from backstay.core.packing import digest

_NAME_CHARS = 64
_UNFIT = re.compile(r"[^A-Za-z0-9_-]")


def tool_name(prefix: str | None, name: str) -> str:
    """The prefixed name, in a form that every provider accepts."""
    full = f"{_UNFIT.sub('_', prefix)}_{name}" if prefix else name
    if len(full) <= _NAME_CHARS and not _UNFIT.search(full):
        return full
    return f"{_UNFIT.sub('_', full)[: _NAME_CHARS - 7]}_{digest(full)[:6]}"


def failure(message: str, max_retries: int | None) -> Exception:
    """Only where the user has set a limit do failures in a row end the run."""
    return ToolFailed(message) if max_retries is None else ModelRetry(message)


def retries(max_retries: int | None) -> int:
    return limits.TOOL_RETRIES if max_retries is None else max_retries


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < float("inf"):
            raise ValueError(f"{name} must be a positive number, not {value!r}.")
