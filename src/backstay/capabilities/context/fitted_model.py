"""Fitting a request to its provider's limits: `max_tokens`, and the files that tools return."""

import io
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from anyio import to_thread
from pydantic_ai.exceptions import ModelAPIError, UserError
from pydantic_ai.messages import BinaryContent, ModelMessage, ModelResponse
from pydantic_ai.models import Model, StreamedResponse

from backstay.capabilities.context import previews
from backstay.core import limits
from backstay.core.text import TextFile
from backstay.runtime import model_errors, tokens
from backstay.runtime.history import swapped
from backstay.runtime.model_layer import ModelCall, ModelLayer
from backstay.runtime.streams import ShouldRetry, restarted, retried

_NAMES_MEDIA = re.compile(
    r"image|vision|multi-?modal|\bmedia|\bpdf|document|audio|video|bytes|entity|payload",
    re.IGNORECASE,
)
_SENDABLE = ("PNG", "JPEG", "GIF", "WEBP")
_TOO_MANY = "the provider takes only so many files at once. Fetch it again if you need it"
_REFUSED = "the provider or the model does not accept it"


@dataclass(eq=False)
class _File:
    """A file in the history, and the form in which it is sent."""

    original: tokens.Media
    sent: tokens.Media | None
    """The form that is sent, or None once the file is left out."""
    note: str = ""
    is_accepted: bool = False
    is_suspect: bool = False
    """An image that we cannot decode. The provider may know its format."""

    @property
    def size(self) -> int:
        return len(self.sent.data) if isinstance(self.sent, BinaryContent) else 0

    def leave_out(self, why: str) -> None:
        self.sent, self.note = None, _left_out_note(self.original, why)


class MediaLimits:
    """Scales images, and replaces the files that cannot be sent with a note.

    The history keeps the originals. A file is sent the same way each time, until so many have
    come that the older ones are left out together, so the provider's cache is rarely lost.
    """

    def __init__(self) -> None:
        self._files: dict[int, _File] = {}
        self.most = limits.REQUEST_FILES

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
        if count <= self.most and size <= most_bytes:
            return
        for file in shown:
            share = 2 if file.is_accepted else 1  # what the model has seen makes room for more
            if count * share > self.most or size * share > most_bytes:
                count, size = count - 1, size - file.size
                file.leave_out(_TOO_MANY)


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
                    items.append(_left_out_note(file.original, self._reason(file)))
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
        """Drop files for a retry: undecodable ones, then those seen, then half each time."""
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
            self._limits.most = max(self._count, sum(file.is_accepted for file in self._shown))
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


def _left_out_note(item: tokens.Media, why: str) -> str:
    if isinstance(item, BinaryContent):
        return f"[A file ({item.media_type}, {len(item.data):,} bytes) is left out: {why}.]"
    return f"[The file {getattr(item, 'url', item.identifier)} is left out: {why}.]"


class FittedModel(ModelLayer):
    """Lowers `max_tokens` to what the window has left, and sends only files that can be sent."""

    def __init__(self, wrapped: Model, answer_room: int, media: MediaLimits) -> None:
        super().__init__(wrapped)
        self._answer_room = answer_room
        self._media = media

    async def send(self, call: ModelCall) -> ModelResponse:
        call = self._within_window(call)
        if (files := await self._media.request(call.messages)) is None:
            return await call.send(self.wrapped)
        response = await retried(
            lambda: call._replace(messages=files.messages()).send(self.wrapped), _with_fewer(files)
        )
        files.accepted()
        return response

    @asynccontextmanager
    async def stream(self, call: ModelCall) -> AsyncIterator[StreamedResponse]:
        call = self._within_window(call)
        if (files := await self._media.request(call.messages)) is None:
            async with call.stream(self.wrapped) as stream:
                yield stream
            return
        async with restarted(
            lambda: call._replace(messages=files.messages()).stream(self.wrapped),
            _with_fewer(files),
            call.step,
        ) as stream:
            yield stream
        files.accepted()

    def _within_window(self, call: ModelCall) -> ModelCall:
        settings: dict[str, Any] = dict(call.settings_on(self))
        # Anthropic refuses a `max_tokens` that is not above the budget for thinking.
        thinking = dict(settings.get("anthropic_thinking") or {}).get("budget_tokens", 0)
        most = max(self._answer_room, thinking + 1)
        if (settings.get("max_tokens") or 0) <= most:
            return call
        return call._replace(settings={**(call.settings or {}), "max_tokens": most})


def _with_fewer(files: MediaRequest) -> ShouldRetry:
    async def should_retry(error: Exception) -> bool:
        return _may_be_about_files(model_errors.last_failure(error)) and files.try_fewer()

    return should_retry


def _may_be_about_files(error: Exception) -> bool:
    if not isinstance(error, ModelAPIError):  # pydantic-ai could not put a file into the request
        return isinstance(error, UserError | RuntimeError | ValueError) and bool(
            _NAMES_MEDIA.search(str(error)) or re.search("content|codec", str(error).lower())
        )
    status = getattr(error, "status_code", None)
    if status in (400, 415, 422):
        return not model_errors.is_overflow(error) or bool(_NAMES_MEDIA.search(str(error.body)))
    return status == 413 or bool(_NAMES_MEDIA.search(model_errors.provider_message(error)))
