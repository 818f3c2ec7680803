"""Keeping the files that tools return within what a provider accepts."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anyio import to_thread
from pydantic_ai.messages import BinaryContent, ModelMessage

from backstay.capabilities.context import previews
from backstay.core import limits
from backstay.core.text import TextFile
from backstay.runtime import tokens
from backstay.runtime.history import swapped

_SENDABLE = ("PNG", "JPEG", "GIF", "WEBP")
_TOO_MANY = "the provider takes only so many files at once. Fetch it again if you need it"
_REFUSED = "the provider or the model does not accept it"


@dataclass(eq=False)
class _File:
    original: tokens.Media
    sent: tokens.Media | None
    """None once it is left out."""
    note: str = ""
    is_accepted: bool = False
    is_suspect: bool = False
    """An image that we cannot decode. The provider may know its format."""

    @property
    def size(self) -> int:
        return len(self.sent.data) if isinstance(self.sent, BinaryContent) else 0

    def leave_out(self, why: str) -> None:
        self.sent, self.note = None, _name(self.original, why)


class MediaLimits:
    """Scales images, and names in their place the files that cannot be sent.

    The history keeps the originals. A file is sent the same way each time, until so many have
    come that the older ones are left out together, so the provider's cache is rarely lost.
    """

    def __init__(self) -> None:
        self._files: dict[int, _File] = {}
        self._most = limits.REQUEST_FILES

    async def request(self, messages: list[ModelMessage]) -> "MediaRequest | None":
        """The files of one request, or None if tools have returned none."""
        found = [item for part in _outputs(messages) for item in _media_in(part.content)]
        if not found:
            return None
        for item in found:
            if id(item) not in self._files:
                self._files[id(item)] = await to_thread.run_sync(_prepared, item)
        self._files = {id(item): self._files[id(item)] for item in found}
        self._leave_out_oldest()
        return MediaRequest(self, messages, self._files)

    def _leave_out_oldest(self) -> None:
        shown = [file for file in self._files.values() if file.sent]
        count, size, most_bytes = len(shown), sum(f.size for f in shown), limits.REQUEST_FILE_BYTES
        if count <= self._most and size <= most_bytes:
            return
        for file in shown:
            share = 2 if file.is_accepted else 1  # what the model has seen makes room for more
            if count * share > self._most or size * share > most_bytes:
                count, size = count - 1, size - file.size
                file.leave_out(_TOO_MANY)

    def lower(self, most: int) -> None:
        self._most = most


class MediaRequest:
    """One request's files. While the provider refuses it, it is tried with fewer."""

    def __init__(
        self, limits: MediaLimits, messages: list[ModelMessage], files: dict[int, _File]
    ) -> None:
        self._limits, self._messages, self._files = limits, messages, files
        self._shown = [file for file in files.values() if file.sent]
        self._count = len(self._shown)

    def messages(self) -> list[ModelMessage]:
        withheld = set(self._withheld())

        def fitted(content: Any) -> Any:
            items: list[Any] = []
            for item in content if isinstance(content, list | tuple) else [content]:
                if (file := self._files.get(id(item))) is None:
                    items.append(item)
                elif file in withheld:
                    items.append(_name(file.original, self._reason(file)))
                else:
                    items += filter(None, [file.sent, file.note])
            return items

        swaps = {
            id(part): replace(part, content=fitted(part.content))
            for part in _outputs(self._messages)
            if any(self._is_changed(item, withheld) for item in _media_in(part.content))
        }
        return [swapped(message, swaps) for message in self._messages] if swaps else self._messages

    def try_fewer(self) -> bool:
        """First without the files that the model has seen, then with half as many each time."""
        if suspects := [file for file in self._shown if file.is_suspect and not file.is_accepted]:
            for file in suspects:
                file.leave_out("it cannot be decoded")
            self._shown = [file for file in self._shown if file.sent]
            self._count = len(self._shown)
            return True
        new = sum(not file.is_accepted for file in self._shown)
        had, self._count = self._count, new if new < self._count else self._count // 2
        return had > 0

    def accepted(self) -> None:
        withheld = self._withheld()
        if withheld and self._count:
            self._limits.lower(max(self._count, sum(file.is_accepted for file in self._shown)))
        for file in withheld:
            if self._count or not file.is_accepted:
                file.leave_out(self._reason(file))
        for file in self._shown[len(withheld) :]:
            file.is_accepted = True

    def _withheld(self) -> list[_File]:
        return self._shown[: len(self._shown) - self._count]

    def _reason(self, file: _File) -> str:
        return _TOO_MANY if self._count or file.is_accepted else _REFUSED

    def _is_changed(self, item: tokens.Media, withheld: set[_File]) -> bool:
        file = self._files[id(item)]
        return file.sent is not item or file in withheld


def _outputs(messages: Sequence[ModelMessage]) -> Iterator[Any]:
    for message in messages:
        for part in message.parts if message.kind == "request" else ():
            if not isinstance(getattr(part, "content", ""), str) and previews.is_output(part):
                yield part


def _media_in(content: object) -> list[tokens.Media]:
    items = content if isinstance(content, list | tuple) else [content]
    return [item for item in items if isinstance(item, tokens.Media)]


def _prepared(item: tokens.Media) -> _File:
    file = _File(item, item)
    if not isinstance(item, BinaryContent):
        return file
    if item.is_image:
        from PIL import Image

        try:
            file.sent, file.note = _sendable_image(item)
        except Image.DecompressionBombError:
            file.leave_out("it has too many pixels")
        except (OSError, ValueError, SyntaxError, EOFError):
            file.is_suspect = True
    elif item.media_type.startswith("text/") and (text := TextFile.decode(item.data)):
        if (data := text.text.encode()) != item.data:  # providers take only UTF-8
            file.sent = replace(item, data=data)
    if file.size > limits.REQUEST_FILE_BYTES:
        file.leave_out("it is too large to send")
    return file


def _sendable_image(item: BinaryContent) -> tuple[BinaryContent, str]:
    """The image in a format and a size that all providers take, and what to say beside it."""
    from PIL import Image, ImageOps

    with Image.open(io.BytesIO(item.data)) as image:
        kind, size = image.format, image.size
        fits = max(size) <= limits.IMAGE_SIDE and len(item.data) <= limits.IMAGE_BYTES
        if fits and kind in _SENDABLE and not getattr(image, "is_animated", False):
            image.load()
            media_type = f"image/{kind.lower()}"
            is_right = media_type == item.media_type
            return item if is_right else BinaryContent(item.data, media_type=media_type), ""
        image.thumbnail((limits.IMAGE_SIDE, limits.IMAGE_SIDE))
        scaled = ImageOps.exif_transpose(image).convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", scaled.size, "white"), scaled).convert("RGB")
    for kind in ("png", "jpeg"):  # PNG keeps text sharp, and JPEG keeps a photo small
        flat.save(data := io.BytesIO(), kind)
        if data.tell() <= limits.IMAGE_BYTES // 3:
            break
    note = "[The image was scaled from {}x{} to {}x{} pixels.]".format(*size, *flat.size)
    was_scaled = max(size) > max(flat.size)
    return BinaryContent(data.getvalue(), media_type=f"image/{kind}"), note if was_scaled else ""


def _name(item: tokens.Media, why: str) -> str:
    if isinstance(item, BinaryContent):
        return f"[A file ({item.media_type}, {len(item.data):,} bytes) is left out: {why}.]"
    return f"[The file {getattr(item, 'url', item.identifier)} is left out: {why}.]"
