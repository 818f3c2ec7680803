"""What Backstay itself says to the model. It travels as user content, marked as not the user's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic_ai import framing
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    TextContent,
    UserContent,
    UserPromptPart,
)

Kind = Literal["note", "outline", "attachment", "plan"]
"""A passing remark; a stand-in for folded steps; what a tool sent beside its result; the plan."""

_TAG = framing.register_tag("harness_note")


def note(text: str) -> UserPromptPart:
    return marked("note", [framing.wrap(_TAG, text)])


def marked(kind: Kind, content: Sequence[UserContent]) -> UserPromptPart:
    first, *rest = content
    if not isinstance(first, str):
        first, rest = "The tool attached this:", list(content)
    return UserPromptPart([TextContent(first, metadata={"backstay": kind}), *rest])


def kind_of(part: object) -> Kind | None:
    if isinstance(part, UserPromptPart) and not isinstance(part.content, str) and part.content:
        metadata = getattr(part.content[0], "metadata", None)
        return metadata.get("backstay") if isinstance(metadata, dict) else None
    return None


def append(messages: list[ModelMessage], part: ModelRequestPart) -> list[ModelMessage]:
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


def swapped(message: Any, swaps: Mapping[int, Any]) -> Any:
    """The message with other parts in place of those named by `id`; None takes one out."""
    if not any(id(part) in swaps for part in message.parts):
        return message
    parts = [new for part in message.parts if (new := swaps.get(id(part), part)) is not None]
    return replace(message, parts=parts or [note("The user's message is left out.")])
