"""Finding things in a list of messages, and changing it."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import (
    BaseToolCallPart,
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)

from backstay.runtime.notes import kind_of, note


def is_result(part: object) -> bool:
    is_retry = getattr(part, "part_kind", None) == "retry-prompt"
    is_named = is_retry and getattr(part, "tool_name", None) is not None  # the name may be empty
    return is_named or isinstance(part, ToolReturnPart)


def appended(messages: list[ModelMessage], part: ModelRequestPart) -> list[ModelMessage]:
    """Add a part to the request that is about to be sent, so the cached prefix is unchanged."""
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
    """The model's last response, or an empty one if it has not answered yet."""
    responses = (message for message in reversed(messages) if isinstance(message, ModelResponse))
    return next(responses, None) or ModelResponse([])


def newest_parts(messages: Sequence[ModelMessage]) -> Iterator[Any]:
    """All the parts of a history, newest first."""
    return (part for message in reversed(messages) for part in reversed(message.parts))


def swapped(message: Any, swaps: Mapping[int, Any]) -> Any:
    """The message with its parts replaced by `swaps[id(part)]`. None removes a part."""
    if not any(id(part) in swaps for part in message.parts):
        return message
    parts = [new for part in message.parts if (new := swaps.get(id(part), part)) is not None]
    return replace(message, parts=parts or [note("The user's message is left out.")])


def without_last_input(
    messages: Sequence[ModelMessage], *, keep_prompts: bool
) -> list[ModelMessage]:
    """The history without the newest results or prompt, for which a provider refuses to answer."""
    said = "This is left out, since the provider refused to answer with it in the conversation."
    for at in reversed(range(len(messages))):
        parts: Sequence[Any] = messages[at].parts
        swaps: dict[int, Any] = {id(p): replace(p, content=said) for p in parts if is_result(p)}
        for part in (part for part in parts if isinstance(part, UserPromptPart)):
            if kind_of(part) == "attachment" or (kind_of(part) is None and not keep_prompts):
                swaps[id(part)] = None
        if swaps:
            return [*messages[:at], swapped(messages[at], swaps), *messages[at + 1 :]]
    return list(messages)


def path_in(call: BaseToolCallPart) -> str | None:
    """The file that a call is about, whichever tool it is for."""
    args = call.args_as_dict()
    named = (args.get(name) for name in ("file_path", "path", "filename", "file"))
    path = next((value for value in named if isinstance(value, str)), None)
    return posixpath.normpath(path) if path else None


def text_of(prompt: str | Sequence[UserContent] | None) -> str:
    items = [prompt] if isinstance(prompt, str) else prompt or []
    return " ".join(item for item in items if isinstance(item, str))
