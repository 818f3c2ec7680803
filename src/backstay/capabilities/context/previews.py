"""Swapping the content of a message part for a preview, and the path of the whole."""

import base64
import mimetypes
from collections.abc import Sequence
from dataclasses import is_dataclass, replace
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_ai.messages import (
    BinaryContent,
    ModelRequestPart,
    TextContent,
    ToolReturnPart,
    UserPromptPart,
)

from backstay.capabilities.backends.archive import ContextArchive
from backstay.core.paging import head
from backstay.core.text import TextFile, well_formed
from backstay.runtime import notes, tokens
from backstay.runtime.history import is_result
from backstay.runtime.upstream import loads_tools

_PREVIEW_TOKENS = 600
_MARKER_TOKENS = 70
_ANY: TypeAdapter[Any] = TypeAdapter(Any)


def is_output(part: object) -> bool:
    """Whether a tool produced this part, and pydantic-ai does not depend on its shape."""
    return not loads_tools(part) and (is_result(part) or notes.kind_of(part) == "attachment")


def fit(parts: Sequence[Any], room: int, archive: ContextArchive) -> list[Any]:
    """Shorten the largest parts until all take at most `room` tokens, or none can shrink."""
    sizes = list(map(tokens.of_part, parts))
    fitted, total = list(parts), sum(sizes)
    share = room // (2 * max(1, len(parts)))
    for place in sorted(range(len(parts)), key=lambda place: -sizes[place]):
        if total <= room or sizes[place] <= min(share, _PREVIEW_TOKENS) + _MARKER_TOKENS:
            break
        fitted[place] = shorten(parts[place], archive, min(share, _PREVIEW_TOKENS), media=share)
        total += tokens.of_part(fitted[place]) - sizes[place]
    return fitted


def shorten(
    part: Any, archive: ContextArchive, preview: int, *, media: int = 0
) -> ModelRequestPart:
    """Keep `preview` tokens of the part's text and `media` tokens of its files."""
    text, files = content_of(part)
    name = "output" if is_output(part) else "message"
    lines = [_preview(text, archive, name, preview)] if text else []
    kept = []
    for file in files:
        media -= tokens.of_media(file)
        if media >= 0:
            kept.append(file)
        else:
            lines.append(f"[A file is left out. It is at {save_file(file, archive)}]")
    shown = "\n".join(lines)
    content: list[Any] = [shown, *kept] if shown else kept
    if kind := notes.kind_of(part):
        return notes.marked(kind, content)
    shortened: ModelRequestPart = replace(part, content=content if kept else shown)
    return shortened


def content_of(part: object) -> tuple[str, list[tokens.Media]]:
    content = getattr(part, "content", None)
    if isinstance(content, bytes):
        file = TextFile.decode(content)
        return file.text if file else base64.b64encode(content).decode(), []
    pieces = list(tokens.pieces(part))
    files = [piece for piece in pieces if not isinstance(piece, str)]
    if isinstance(part, ToolReturnPart) and not files:
        return well_formed(part.model_response_str(wrap_if_error=False)), []
    return well_formed("\n".join(piece for piece in pieces if isinstance(piece, str))), files


def text_of(part: object) -> str:
    return content_of(part)[0]


def save_file(file: tokens.Media, archive: ContextArchive) -> str:
    if not isinstance(file, BinaryContent):
        return archive.add("link", repr(file).encode())
    suffix = mimetypes.guess_extension(file.media_type) or ".bin"
    return archive.add("file", file.data, ".text" if suffix == ".txt" else suffix)


def without_surrogates(part: Any) -> Any:
    """The part without lone surrogates, which cannot be sent."""
    if not isinstance(part, ToolReturnPart | UserPromptPart):
        return part
    content = _without_surrogates(part.content)
    return part if content is part.content else replace(part, content=content)


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, str):
        text = well_formed(value)
        return value if text == value else text
    if isinstance(value, list | tuple | set | frozenset):
        items = list(map(_without_surrogates, value))
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if isinstance(value, dict):
        pairs = list(value.items())
        new = _without_surrogates(pairs)
        return value if new is pairs else dict(new)
    if isinstance(value, TextContent):
        text = _without_surrogates(value.content)
        return value if text is value.content else replace(value, content=text)
    if isinstance(value, BaseModel) or (
        is_dataclass(value) and not isinstance(value, tokens.Media)
    ):
        data = _ANY.dump_python(value, by_alias=True)
        return value if (new := _without_surrogates(data)) is data else new
    return value


def _preview(text: str, archive: ContextArchive, name: str, size: int) -> str:
    if tokens.of_text(text) <= size:
        return text
    path = archive.add(name, text.encode())
    start = head(text, size * 2)
    end = head(text[: -size - 1 : -1], size)[::-1]
    lines = text.count("\n") + 1
    return (
        f"{start}\n[… {len(text) - len(start) - len(end):,} characters left out. "
        f"All {lines:,} lines are in {path}: read or grep it …]\n{end}"
    )
