"""Giving the model a tool's JSON as the server wrote it.

pydantic-ai parses text that is JSON. That rewrites its numbers, and it sends a list to some
providers as one block for each item, so that `[1, 23, 4]` reads as `1234` and `[]` as nothing.
"""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from mcp.client import MCPMessage, SendNext
from pydantic_ai.messages import ToolReturn, is_multi_modal_content
from pydantic_core import from_json, to_json

from backstay.core.masking import PLACEHOLDER, Masker
from backstay.runtime.masking import masked

_received: ContextVar[dict[str, Any] | None] = ContextVar("backstay_mcp_result", default=None)


@contextmanager
def capturing() -> Iterator[dict[str, Any]]:
    """Yield a dict, which receives the wire form of the result of a call made in the block."""
    received: dict[str, Any] = {}
    token = _received.set(received)
    try:
        yield received
    finally:
        _received.reset(token)


async def capture(message: MCPMessage[Any], call_next: SendNext) -> dict[str, Any]:
    """The client middleware that serves `capturing`."""
    result = await call_next(message)
    if message.method == "tools/call" and (received := _received.get()) is not None:
        received.clear()
        received.update(result)
    return result


def as_sent(value: Any, received: dict[str, Any], masker: Masker) -> Any:
    """Put the server's text back in place of what pydantic-ai parsed from it.

    Values are matched by content, so whatever a `process_tool_call` hook has changed stays changed.
    """
    if isinstance(value, ToolReturn):
        return replace(value, return_value=as_sent(value.return_value, received, masker))
    blocks = received.get("content") or []
    texts: dict[str, deque[str]] = defaultdict(deque)
    for block in blocks:
        if block.get("type") == "text" and block["text"].startswith(("[", "{")):
            with suppress(ValueError):
                texts[_json(from_json(block["text"]))].append(block["text"])

    def text_of(item: Any) -> str | None:
        found = texts.get(_json(item)) if texts and isinstance(item, dict | list) else None
        return found.popleft() if found else None

    text = text_of(value)
    if received.get("structuredContent") is not None:
        if isinstance(value, dict) and text and _digits(text) == _digits(_json(value)):
            return value  # declared data stays a dict, unless that would lose digits
        if isinstance(value, list) and not any(map(is_multi_modal_content, value)):
            text = text or _json(value)
    if text is None and isinstance(value, list):  # one item for each of several blocks
        return [_maskable(item, text_of(item), masker) for item in value]
    return _maskable(value, text, masker)


def _maskable(data: Any, text: str | None, masker: Masker) -> Any:
    """Return the text, or else the data if the text's escapes would hide a secret from `Redact`."""
    if text is None:
        return data
    if "\\" in text and (safe := masked(data, masker)) is not data:
        in_data, in_text = (
            Counter(PLACEHOLDER.findall(t)) for t in (_json(safe), masker.mask(text))
        )
        if in_data - in_text:
            return {"result": data} if isinstance(data, list) else data
    return text


def _json(value: object) -> str:
    return to_json(value, fallback=repr, bytes_mode="base64").decode()


def _digits(text: str) -> Any:
    return json.loads(text, parse_float=str)
