"""Finding things in a list of messages, and changing it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ToolReturnPart,
)

from backstay.agent.notes import note


def is_result(part: object) -> bool:
    is_retry = getattr(part, "part_kind", None) == "retry-prompt"
    return isinstance(part, ToolReturnPart) or (is_retry and bool(getattr(part, "tool_name", None)))


def appended(messages: list[ModelMessage], part: ModelRequestPart) -> list[ModelMessage]:
    """Add to the request that is about to be sent, which leaves the cached prefix as it is."""
    *earlier, last = messages
    if not isinstance(last, ModelRequest):
        return [*messages, ModelRequest([part])]
    return [*earlier, replace(last, parts=[*last.parts, part])]


def unanswered_from(messages: Sequence[ModelMessage]) -> int:
    """The index of the first message that the model has not seen."""
    index = len(messages)
    while index and isinstance(messages[index - 1], ModelRequest):
        index -= 1
    return index


def unanswered(messages: Sequence[ModelMessage]) -> list[ModelRequestPart]:
    """The parts that the model has not seen."""
    last = messages[unanswered_from(messages) :]
    return [part for message in last if isinstance(message, ModelRequest) for part in message.parts]


def last_response(messages: Sequence[ModelMessage]) -> ModelResponse:
    """An empty one, if the model has not answered yet."""
    responses = (message for message in reversed(messages) if isinstance(message, ModelResponse))
    return next(responses, None) or ModelResponse([])


def swapped(message: Any, swaps: Mapping[int, Any]) -> Any:
    """The message with other parts in place of those named by `id`; None takes one out."""
    if not any(id(part) in swaps for part in message.parts):
        return message
    parts = [new for part in message.parts if (new := swaps.get(id(part), part)) is not None]
    return replace(message, parts=parts or [note("The user's message is left out.")])
