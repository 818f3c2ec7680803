"""Folding steps: an outline of them stays in the context, and their full text is archived."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from pydantic_ai import framing
from pydantic_ai.messages import (
    BaseToolCallPart,
    BaseToolReturnPart,
    CompactionPart,
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    TextPart,
    UserPromptPart,
)

from backstay.capabilities.backends.archive import ContextArchive
from backstay.capabilities.context import previews
from backstay.core.text import one_line, well_formed
from backstay.runtime import notes
from backstay.runtime.history import is_result, path_in

LINE_TOKENS = 35
"""About what a step takes once it is folded."""

_TAG = framing.register_tag("folded_steps")
_PASSING = ("retry-feedback", "retry-prompt", "capability", "compaction")
_ANSWER_CHARS, _REMARK_CHARS, _ARGUMENT_CHARS, _RESULT_CHARS = 500, 120, 90, 50


def stays(part: object, message: ModelMessage) -> bool:
    """Whether folding keeps this part: a user's message, an outline, or an unknown kind."""
    if not isinstance(message, ModelRequest) or is_result(part):
        return False
    is_passing = getattr(part, "part_kind", "") in _PASSING
    return notes.kind_of(part) in (None, "outline") and not is_passing


def fold(messages: Sequence[ModelMessage], archive: ContextArchive) -> list[ModelRequestPart]:
    """The parts that stay, with an outline of each stretch of steps between them."""
    placed = [(part, message) for message in messages for part in message.parts]
    full = [in_full(part, archive) for part, message in placed if not stays(part, message)]
    path = archive.add("steps", "\n".join(full).encode()) if full else ""
    head: list[Any] = []
    for staying, group in groupby(placed, key=lambda pair: stays(*pair)):
        pairs = list(group)
        if staying:
            head += [part for part, _ in pairs]
        elif lines := list(_outline_lines(pairs)):
            head.append(outline("\n".join(lines), path))
    return head


def outline(text: str, path: str) -> UserPromptPart:
    # At every step pydantic-ai scans outlines for forged tags, which is far slower beyond ASCII.
    text = well_formed(text).replace("…", "...")
    return notes.marked("outline", [framing.wrap(_TAG, text, file=path)])


def _outline_lines(pairs: Sequence[tuple[Any, ModelMessage]]) -> Iterator[str]:
    results = {p.tool_call_id: p for p, _ in pairs if isinstance(p, BaseToolReturnPart)}
    last_file = None
    for part, message in pairs:
        if isinstance(part, TextPart) and part.content.strip():
            is_remark = any(isinstance(other, BaseToolCallPart) for other in message.parts)
            yield f"You: {one_line(part.content, _REMARK_CHARS if is_remark else _ANSWER_CHARS)}"
        elif isinstance(part, BaseToolCallPart):
            subject = str(next(iter(part.args_as_dict().values()), ""))
            is_file = subject == path_in(part)
            shown = "(the same file)" if is_file and subject == last_file else subject
            line = f"{part.tool_name} {one_line(shown, _ARGUMENT_CHARS)}"
            last_file = subject if is_file else last_file
            result = results.get(part.tool_call_id)
            # The start of a file, or the news that it was written, would tell the model nothing.
            if result and not (is_file and result.outcome == "success"):
                failed = "" if result.outcome == "success" else f"{result.outcome}: "
                line += f" -> {failed}{one_line(previews.text_of(result), _RESULT_CHARS)}"
            yield line
        elif isinstance(part, CompactionPart) and part.content:
            yield part.content  # someone else's summary, which ours replaces as the starting point


def in_full(part: Any, archive: ContextArchive) -> str:
    title = " ".join(
        filter(None, (getattr(part, name, None) for name in ("part_kind", "tool_name")))
    )
    if isinstance(part, BaseToolCallPart):
        # Not as JSON, whose escapes would hide the text from a search.
        text = "\n".join(f"{name}: {value}" for name, value in part.args_as_dict().items())
    else:
        text, files = previews.content_of(part)
        text += "".join(f"\n[A file, at {previews.save_file(file, archive)}]" for file in files)
    return well_formed(f"## {title or type(part).__name__}\n{text}")
