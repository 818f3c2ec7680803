"""Taking out of a model's response what has not passed, and putting it back where it is needed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    ModelResponsePart,
    NativeToolCallPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
)
from pydantic_core import to_json, to_jsonable_python

from backstay.runtime.masking import is_paired_item
from backstay.runtime.notes import WITHHELD_KEY

WITHHELD = "[withheld]"

_PROSE = TextPart | ThinkingPart


@dataclass
class Originals:
    """The responses of the history that something was taken out of, as the model gave them."""

    by_name: dict[str, ModelResponse] = field(default_factory=dict)

    def restored(self, messages: list[ModelMessage]) -> list[ModelMessage]:
        return [
            _as_said(message, original)
            if isinstance(message, ModelResponse) and (original := self.by_name.get(_name(message)))
            else message
            for message in messages
        ]

    def keep_only(self, history: list[ModelMessage]) -> None:
        names = self.by_name.keys() & map(_name, history)
        self.by_name = {name: self.by_name[name] for name in names}


def answer_text(response: ModelResponse) -> str:
    """The text that pydantic-ai takes as the answer: that after the last of a provider's tools."""
    text = earlier = ""
    for part in response.parts:
        if isinstance(part, TextPart):
            text += part.content
        elif isinstance(part, NativeToolCallPart):
            text, earlier = "", text or earlier
    return text or earlier


def with_text(parts: Sequence[ModelResponsePart], text: str) -> list[ModelResponsePart]:
    """The parts with `text` as their only text."""
    last = next((part for part in reversed(parts) if isinstance(part, TextPart)), None)
    if last is None or not is_paired_item(last):
        return [*without_text(parts), TextPart(text)]
    at = max(at for at, part in enumerate(parts) if part is last)
    said = TextPart(text, id=last.id, provider_name=last.provider_name)
    return [*without_text(parts[:at]), said, *parts[at + 1 :]]


def without_text(parts: Sequence[ModelResponsePart]) -> list[ModelResponsePart]:
    return [left for p in parts for left in (remains(p) if isinstance(p, TextPart) else [p])]


def remains(part: TextPart | ThinkingPart) -> list[ModelResponsePart]:
    """What is left of a part that is taken out: nothing, or a blank that keeps its place."""
    return [replace(part, content="", provider_details=None)] if is_paired_item(part) else []


def without_arguments(part: ModelResponsePart, tools: Collection[str]) -> ModelResponsePart:
    if isinstance(part, ToolCallPart) and part.tool_name in tools:
        return _with_arguments(part, {})
    return part


def arguments_of(call: ToolCallPart, original: ModelResponse) -> str | dict[str, Any]:
    """What was taken out of a call. A hook may have given the call another id since."""
    alike = [other for other in original.tool_calls if other.tool_name == call.tool_name]
    same = [other for other in alike if other.tool_call_id == call.tool_call_id]
    return call.args or [*same, *alike, call][0].args or {}


def _as_said(response: ModelResponse, original: ModelResponse) -> ModelResponse:
    """The response with what was taken out of it, and with what hooks have made of its calls."""
    kept = [part for part in response.parts if not isinstance(part, _PROSE)]
    if len(kept) != sum(not isinstance(part, _PROSE) for part in original.parts):
        return response
    others = (
        _with_arguments(part, arguments_of(part, original))
        if isinstance(part, ToolCallPart)
        else part
        for part in kept
    )
    parts = [part if isinstance(part, _PROSE) else next(others) for part in original.parts]
    return replace(response, parts=parts)


def with_output(response: ModelResponse, call_id: str | None, output: Any) -> None:
    """Write an output that has passed into the response that it was withheld from."""
    if call_id is None:
        text = output if isinstance(output, str) else to_json(output, fallback=repr).decode()
        response.parts = with_text(response.parts, text)
        return
    data = to_jsonable_python(output, fallback=repr, bytes_mode="base64")
    args = data if isinstance(data, dict) else {"response": data}
    response.parts = [
        _with_arguments(part, args)
        if isinstance(part, ToolCallPart) and part.tool_call_id == call_id
        else part
        for part in response.parts
    ]


def _name(message: ModelMessage) -> str:
    return str((message.metadata or {}).get(WITHHELD_KEY, ""))


def _with_arguments(call: ToolCallPart, args: str | dict[str, Any]) -> ToolCallPart:
    return replace(call, args=args)
