"""Repairing a history so that providers accept it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from pydantic_ai import framing
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ToolCallPart,
    UserPromptPart,
    repair_messages,
)

from backstay.core.codec import digest
from backstay.runtime import notes, tokens
from backstay.runtime.history import is_result, unanswered_from

_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


@dataclass
class _MatchedCall:
    """A tool call in the history, with its original id and the result that was matched to it."""

    given_id: str
    part: ToolCallPart
    step: int
    result: Any = None


def repair_history(
    messages: list[ModelMessage], provider: str, *, close_last: bool
) -> list[ModelMessage]:
    """A valid history. Without `close_last`, calls of the last response stay open, as they are."""
    end = max(0, unanswered_from(messages) - 1)
    last = messages[end] if messages else None
    if not close_last and isinstance(last, ModelResponse) and last.tool_calls:
        return [*repair_history(messages[:end], provider, close_last=True), *messages[end:]]
    if _is_sound(messages, provider):
        return messages

    used: set[str] = set()
    mended = list(messages)
    calls: list[_MatchedCall] = []
    for step, message in enumerate(messages):
        if isinstance(message, ModelResponse):
            mended[step] = response = with_unique_ids(message, used, _is_foreign(message, provider))
            pairs = zip(message.tool_calls, response.tool_calls, strict=True)
            calls += [_MatchedCall(given.tool_call_id, part, step) for given, part in pairs]
    strays = _match_results(messages, calls)

    answers = defaultdict(list)
    for call in calls:
        if call.result is not None:
            answers[call.step].append(replace(call.result, tool_call_id=call.part.tool_call_id))
    rebuilt: list[ModelMessage] = []
    for step, message in enumerate(mended):
        if isinstance(message, ModelResponse):
            rebuilt.append(message)
            has_request = any(isinstance(m, ModelRequest) for m in mended[step + 1 : step + 2])
            if answers[step] and not has_request:
                rebuilt.append(ModelRequest(answers[step]))
        else:
            others = [part for part in message.parts if not is_result(part)]
            if parts := [*answers[step - 1], *map(as_attachment, strays[step]), *others]:
                rebuilt.append(replace(message, parts=parts))
    return repair_messages(rebuilt)


def _is_sound(messages: Sequence[ModelMessage], provider: str) -> bool:
    used: set[str] = set()
    waiting: list[str] = []
    for message in messages:
        if isinstance(message, ModelResponse):
            is_foreign = _is_foreign(message, provider)
            if waiting or with_unique_ids(message, used, is_foreign) is not message:
                return False
            waiting = [call.tool_call_id for call in message.tool_calls]
            continue
        for part in message.parts:
            if is_result(part):
                if not waiting or waiting.pop(0) != getattr(part, "tool_call_id", None):
                    return False
            elif waiting and isinstance(part, UserPromptPart):
                return False
    return not waiting


def _is_foreign(response: ModelResponse, provider: str) -> bool:
    return response.provider_name != provider


def with_unique_ids(response: ModelResponse, used: set[str], foreign: bool) -> ModelResponse:
    """Replace call ids that are missing or repeated, or `foreign` and in an unusual form."""
    parts, changed = list(response.parts), False
    for place, part in enumerate(parts):
        if isinstance(part, ToolCallPart):
            name = part.tool_call_id
            if not name or name in used or (foreign and not _PORTABLE_ID.fullmatch(name)):
                fresh = (f"call_{digest([name, len(used), n])}" for n in count())
                name = next(candidate for candidate in fresh if candidate not in used)
                parts[place], changed = replace(part, tool_call_id=name), True
            used.add(name)
    return replace(response, parts=parts) if changed else response


def _match_results(
    messages: Sequence[ModelMessage], calls: list[_MatchedCall]
) -> dict[int, list[Any]]:
    """Give each call its result. Returns the results that have no call, by where they stood."""
    by_id = defaultdict(list)
    for call in calls:
        by_id[call.given_id].append(call)
    results: list[tuple[int, Any]] = [
        (step, part)
        for step, message in enumerate(messages)
        for part in message.parts
        if is_result(part)
    ]
    # Real results choose before placeholders, and calls that came earlier before later ones.
    results.sort(key=lambda found: getattr(found[1], "outcome", None) == "interrupted")
    early = []
    for step, result in results:
        candidates = [c for c in by_id[result.tool_call_id] if c.result is None and c.step < step]
        if candidates:
            best = max(candidates, key=lambda c: (c.part.tool_name == result.tool_name, c.step))
            best.result = result
        elif getattr(result, "outcome", None) != "interrupted":
            early.append((step, result))

    strays = defaultdict(list)
    for step, result in early:
        same_id = by_id[result.tool_call_id]
        if any(c.result is not None and c.result.content == result.content for c in same_id):
            continue
        if later := [call for call in same_id if call.result is None]:
            later[0].result = result
        else:
            strays[step].append(result)
    return strays


def as_attachment(result: Any) -> ModelRequestPart:
    """A result in a form that needs no call."""
    pieces = list(tokens.pieces(result))
    text = "\n".join(piece for piece in pieces if isinstance(piece, str))
    files = [piece for piece in pieces if not isinstance(piece, str)]
    return notes.marked(
        "attachment", [framing.wrap("tool_result", text, tool_name=result.tool_name), *files]
    )
