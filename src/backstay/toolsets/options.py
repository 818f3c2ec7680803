"""The options that toolsets have in common: `max_retries`, flags and positive limits."""

from pydantic_ai.exceptions import ModelRetry, ToolFailed

from backstay.core import limits


def failure(message: str, max_retries: int | None) -> Exception:
    """Return the error that tells the model of a failure. It counts only towards a given limit."""
    return ToolFailed(message) if max_retries is None else ModelRetry(message)


def retries(max_retries: int | None) -> int:
    """Return a tool's retry limit for pydantic-ai."""
    if max_retries is not None and (not isinstance(max_retries, int) or max_retries < 0):
        raise ValueError(f"max_retries must be a whole number from 0, not {max_retries!r}.")
    return limits.TOOL_RETRIES if max_retries is None else max_retries


def require_bool(**flags: object) -> None:
    """Refuse a flag such as "false", from a template or a variable, which would count as true."""
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise ValueError(f"{name} must be True or False, not {flag!r}.")


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if not isinstance(value, int | float) or not 0 < value < float("inf"):
            raise ValueError(f"{name} must be a positive number, not {value!r}.")
