"""The shares of a model's window that the history, and one tool result, may take."""

from typing import Any

from pydantic_ai import RunContext

from backstay.core import limits

CONTEXT_ID = "backstay_context"

_LEAST_FOR_ANSWER = 2_000
_RESULT_SHARE = 0.45  # of the room, so that a new result fits beside the one before it
_LEAST_RESULT = 200


def usable(window: int) -> int:
    """The tokens that a request may have. The rest is for the answer, and for misjudging."""
    return window - max(window // 10, min(window // 8, _LEAST_FOR_ANSWER))


def room_of(ctx: RunContext[Any]) -> int:
    """The tokens that the history may take, as far as the context manager has learned."""
    if measure := getattr(ctx.capabilities.get(CONTEXT_ID), "room", None):
        return int(measure(ctx))
    return usable(getattr(ctx.model, "context_window", None) or limits.UNKNOWN_WINDOW_TOKENS)


def result_tokens(room: int) -> int:
    """The most tokens that one tool result may take of the history's `room`."""
    return max(_LEAST_RESULT, int(_RESULT_SHARE * room))
