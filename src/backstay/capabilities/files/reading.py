"""The `ls` and `read` tools."""

import asyncio
import mimetypes
import re
from typing import Annotated, Any

from pydantic import Field
from pydantic_ai import BinaryContent, RunContext
from pydantic_ai.exceptions import ToolFailed

from backstay.capabilities.files import read_tracking, versioned
from backstay.capabilities.files.paths import Place, explaining_errors, locate
from backstay.core import limits
from backstay.core.masking import without_filler
from backstay.core.paging import WHOLE, PastTheEnd, Stretch, fitting, page
from backstay.core.text import TextFile, counted, well_formed

Positive = Annotated[int, Field(ge=1)]

# The formats that providers accept, by signature: a wrong name would get the request refused.
_IMAGE = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF.{4}WEBP)",
    re.DOTALL,
)


async def ls(ctx: RunContext[Any], path: str = ".") -> str:
    """List a folder."""
    with explaining_errors(path):
        place = await locate(ctx, path, may_be_new=False)
        entries = await place.tree.list_dir(place.path)
    names = [f"{entry.name}/" if entry.is_dir else entry.name for entry in entries]
    return listing(place, names) or "The folder is empty."


async def read(
    ctx: RunContext[Any],
    file_path: str,
    offset: Positive = 1,
    limit: Positive = limits.PAGE_LINES,
    column: Positive = 1,
) -> str | BinaryContent:
    """Read a text file or an image. A long file comes in pages; each says how to continue.

    Args:
        offset: First line, from 1.
        limit: Most lines to return.
        column: First character of the first line, for very long lines.
    """
    with explaining_errors(file_path):
        place = await locate(ctx, file_path, may_be_new=False)
    return await read_place(ctx, place, file_path, offset, limit, column)


async def read_place(
    ctx: RunContext[Any], place: Place, name: str, offset: int, limit: int, column: int
) -> str | BinaryContent:
    with explaining_errors(name):
        data = await place.read()
    content, stretch = await asyncio.to_thread(_render, place, name, data, offset, limit, column)
    if place.is_archive:
        return content
    if artifacts := versioned.artifacts_of(ctx):
        return await artifacts.shown(place, data, content, stretch)
    await read_tracking.mark_read(ctx, place, data, stretch)
    return content


def listing(place: Place, paths: list[str]) -> str:
    shown = fitting(list(map(well_formed, paths)), limits.LISTED_PATHS, place.page_bytes)
    if more := len(paths) - len(shown):
        shown.append(f"[{more:,} more. Narrow it down with a glob pattern.]")
    return "\n".join(shown)


def _render(
    place: Place, name: str, data: bytes, offset: int, limit: int, column: int
) -> tuple[str | BinaryContent, Stretch]:
    """What the model is shown, and which part of the file that is."""
    if (image := _as_image(name, data)) is not None:
        return image, WHOLE
    file = place.decode(place.path, data)
    if file is None:
        kind = mimetypes.guess_type(place.path)[0] or "unknown type"
        said = f"{name} is a binary file ({kind}, {len(data):,} bytes), which cannot be shown."
        return said, WHOLE
    try:
        masked = place.masker.mask_in_lines(file.text)
        text, stretch = page(masked, offset, limit, column, place.page_bytes)
    except PastTheEnd as error:
        raise ToolFailed(f"{name}: {error}") from error
    return _caveat(file) + without_filler(text) if text else "[The file is empty.]", stretch


def _caveat(file: TextFile) -> str:
    if file.is_garbled:
        return "[The file's encoding is unknown, so what is not ASCII may look garbled.]\n"
    if file.strays:
        strays = counted(file.strays, "stray byte")
        return f"[The file is UTF-8 with {strays}, shown as private-use characters.]\n"
    return ""


def _as_image(name: str, data: bytes) -> str | BinaryContent | None:
    image = _IMAGE.match(data)
    if not image or (image.lastgroup == "gif" and b"\0" not in data):
        return None
    if data[12:16] == b"IHDR" and b"IEND" not in data:
        return f"{name} is a PNG image that is cut off, and cannot be shown."
    if len(data) > limits.IMAGE_FILE_BYTES:
        return f"{name} is an image of {len(data):,} bytes, too large to show."
    return BinaryContent(data, media_type=f"image/{image.lastgroup}")
