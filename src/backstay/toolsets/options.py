"""The options that toolsets have in common: `max_retries`, and limits that must be positive."""

from pydantic_ai.exceptions import ModelRetry, ToolFailed

from backstay.core import limits


def failure(message: str, max_retries: int | None) -> Exception:
    """Return the error that tells the model of a failure. It counts only towards a given limit."""
    return ToolFailed(message) if max_retries is None else ModelRetry(message)


def retries(max_retries: int | None) -> int:
    return limits.TOOL_RETRIES if max_retries is None else max_retries


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < float("inf"):
            raise ValueError(f"{name} must be a positive number, not {value!r}.")
