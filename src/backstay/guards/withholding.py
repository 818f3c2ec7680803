"""Taking out of a model's response what has not passed, and putting it back where it is needed."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import (
    ModelResponse,
    ModelResponsePart,
    NativeToolCallPart,
    TextPart,
    ToolCallPart,
)
from pydantic_core import to_json, to_jsonable_python

WITHHELD = "[withheld]"


def answer_text(response: ModelResponse) -> str:
    """The text that pydantic-ai takes as the answer: that after the last of a provider's tools."""
    text = earlier = ""
    for part in response.parts:
        if isinstance(part, TextPart):
            text += part.content
        elif isinstance(part, NativeToolCallPart):
            text, earlier = "", text or earlier
    return text or earlier


def with_text(parts: Collection[ModelResponsePart], text: str) -> list[ModelResponsePart]:
    """The parts with `text` as their only text."""
    return [*(part for part in parts if not isinstance(part, TextPart)), TextPart(text)]


def without_arguments(part: ModelResponsePart, tools: Collection[str]) -> ModelResponsePart:
    is_output = isinstance(part, ToolCallPart) and part.tool_name in tools
    return replace(part, args={}) if is_output and isinstance(part, ToolCallPart) else part


def with_output(response: ModelResponse, call_id: str | None, output: Any) -> None:
    """Write an output that has passed into the response that it was withheld from."""
    if call_id is None:
        text = output if isinstance(output, str) else to_json(output, fallback=repr).decode()
        response.parts = with_text(response.parts, text)
        return
    data = to_jsonable_python(output, fallback=repr, bytes_mode="base64")
    args = data if isinstance(data, dict) else {"response": data}
    response.parts = [
        replace(part, args=args)
        if isinstance(part, ToolCallPart) and part.tool_call_id == call_id
        else part
        for part in response.parts
    ]
