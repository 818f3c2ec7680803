"""Remembering which content of each file the model has seen, across turns and restarts."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage

from backstay.capabilities.files.paths import Place
from backstay.core.codec import digest
from backstay.core.paging import WHOLE, Position, Stretch, joined
from backstay.runtime.history import last_response
from backstay.runtime.run import Run
from backstay.store import seen
from backstay.store.database import Transaction

_NOT_YET = "not yet"


@dataclass(frozen=True)
class Bookmark:
    """How much of a long file the model has read. A file that was always read whole has none."""

    conversation: str
    file: str

    def add(
        self, tx: Transaction, content: str, page: Stretch, step: str, *, is_first: bool
    ) -> list[Stretch]:
        """Record a page of this version of the content, and return all the ranges shown of it."""
        if page == WHOLE and not seen.last(tx, *self._key):
            return [WHOLE]
        seen.lock(tx, *self._key)  # the reads of one response run at once
        known, earlier, whole_at = self._load(tx)
        pages = sorted({page, *earlier * (known == content)})
        shown = joined(pages)
        if is_first or whole_at == _NOT_YET:
            whole_at = step if shown == [WHOLE] else _NOT_YET
        seen.mark(tx, *self._key, json.dumps([content, pages, whole_at]), "")
        return shown

    def take_back(self, tx: Transaction, start: Position) -> None:
        """Forget the page that begins at `start`, which did not reach the model after all."""
        content, pages, _ = self._load(tx)
        pages = [page for page in pages if page[0] != start and page != WHOLE]
        if joined(pages) != [WHOLE]:
            seen.mark(tx, *self._key, json.dumps([content, pages, _NOT_YET]), "")

    def has_unread(self, tx: Transaction, step: str) -> bool:
        """Whether the model had yet to see the file whole when it made the calls of `step`."""
        return self._load(tx)[2] in (_NOT_YET, step)

    def clear(self, tx: Transaction) -> None:
        if seen.last(tx, *self._key):
            seen.mark(tx, *self._key, "", "")

    @property
    def _key(self) -> tuple[str, str]:
        return self.conversation, seen.pages_of(self.file)

    def _load(self, tx: Transaction) -> tuple[str, list[Stretch], str]:
        record, _ = seen.last(tx, *self._key) or ("", "")
        content, pages, whole_at = json.loads(record) if record else ("", [], "")
        return content, [(tuple(start), tuple(end)) for start, end in pages], whole_at


async def mark_read(ctx: RunContext[Any], place: Place, data: bytes, page: Stretch) -> None:
    """Record a page as read. A changed file counts as known only once all of it is read."""
    key, content, step = _key(ctx, place), digest(data), step_of(ctx)

    def mark(tx: Transaction) -> None:
        is_first = seen.last(tx, *key) is None
        if Bookmark(*key).add(tx, content, page, step, is_first=is_first) == [WHOLE] or is_first:
            seen.mark(tx, *key, content, step)

    await Run.of(ctx).store.write(mark)


async def mark_unread(ctx: RunContext[Any], place: Place, start: Position) -> None:
    await Run.of(ctx).store.write(Bookmark(*_key(ctx, place)).take_back, start)


async def has_unread(ctx: RunContext[Any], place: Place) -> bool:
    return await Run.of(ctx).store.read(Bookmark(*_key(ctx, place)).has_unread, step_of(ctx))


async def mark_written(
    ctx: RunContext[Any], place: Place, data: bytes, *, after: bytes | None
) -> None:
    """Record a write. An edit of `after` counts as known only if the model knew `after`."""
    key = _key(ctx, place)

    def mark(tx: Transaction) -> None:
        if after is None:
            Bookmark(*key).clear(tx)
            seen.mark(tx, *key, digest(data), "")
        elif (last := seen.last(tx, *key)) and last[0] == digest(after):
            seen.mark(tx, *key, digest(data), last[1])

    await Run.of(ctx).store.write(mark)


async def mark_moved(ctx: RunContext[Any], names: Mapping[str, str]) -> None:
    """Let what the model knew of each file go with it to its new path."""
    conversation = Run.of(ctx).conversation_id

    def mark(tx: Transaction) -> None:
        for paths in names.items():
            for old, new in seen.renaming(*paths).items():
                if (known := seen.last(tx, conversation, old)) or seen.last(tx, conversation, new):
                    seen.mark(tx, conversation, new, *known or ("", ""))

    await Run.of(ctx).store.write(mark)


async def is_current(ctx: RunContext[Any], place: Place, data: bytes) -> bool | None:
    """Whether `data` is what the model knew of the file when it made this call, if it knew any."""
    last = await Run.of(ctx).store.read(seen.last, *_key(ctx, place))
    if last is None or last[1] == step_of(ctx):  # a read in the same response told it nothing
        return None
    return last[0] == digest(data)


def step_of(ctx: RunContext[Any]) -> str:
    return step_after(ctx.messages)


def step_after(messages: Sequence[ModelMessage]) -> str:
    """An id for the last response's calls. It is the same in a later run that makes them."""
    last = last_response(messages)
    return digest([last.timestamp.timestamp(), [call.tool_call_id for call in last.tool_calls]])


def _key(ctx: RunContext[Any], place: Place) -> tuple[str, str]:
    return Run.of(ctx).conversation_id, seen.key_of(place.path)
