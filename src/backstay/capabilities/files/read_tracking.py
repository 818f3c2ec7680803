"""Remembering which content of each file the model has seen, across turns and restarts."""

from collections.abc import Sequence
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage

from backstay.capabilities.files.bookmarks import Bookmark
from backstay.capabilities.files.paths import Place
from backstay.core.codec import digest
from backstay.core.paging import WHOLE, Position, Stretch
from backstay.runtime.history import last_response
from backstay.runtime.run import store_of
from backstay.store import seen
from backstay.store.database import Transaction


async def mark_read(ctx: RunContext[Any], place: Place, data: bytes, page: Stretch) -> None:
    """Of a file that has changed, only all of its pages are sure to show the model the change."""
    key, content, step = _key(ctx, place), digest(data), step_of(ctx)

    def mark(tx: Transaction) -> None:
        is_first = seen.last(tx, *key) is None
        if Bookmark(*key).add(tx, content, page, step, is_first=is_first) == [WHOLE] or is_first:
            seen.mark(tx, *key, content, step)

    await store_of(ctx).write(mark)


async def mark_unread(ctx: RunContext[Any], place: Place, start: Position) -> None:
    await store_of(ctx).write(Bookmark(*_key(ctx, place)).take_back, start)


async def has_unread(ctx: RunContext[Any], place: Place) -> bool:
    return await store_of(ctx).read(Bookmark(*_key(ctx, place)).has_unread, step_of(ctx))


async def mark_written(
    ctx: RunContext[Any], place: Place, data: bytes, *, after: bytes | None
) -> None:
    """After an edit, the model knows the new content as well as it knew what that came `after`."""
    key = _key(ctx, place)

    def mark(tx: Transaction) -> None:
        if after is None:
            Bookmark(*key).clear(tx)
            seen.mark(tx, *key, digest(data), "")
        elif (last := seen.last(tx, *key)) and last[0] == digest(after):
            seen.mark(tx, *key, digest(data), last[1])

    await store_of(ctx).write(mark)


async def is_current(ctx: RunContext[Any], place: Place, data: bytes) -> bool | None:
    """Whether `data` is what the model knew of the file when it made this call, if it knew any."""
    last = await store_of(ctx).read(seen.last, *_key(ctx, place))
    if last is None or last[1] == step_of(ctx):  # a read in the same response told it nothing
        return None
    return last[0] == digest(data)


def step_of(ctx: RunContext[Any]) -> str:
    return step_after(ctx.messages)


def step_after(messages: Sequence[ModelMessage]) -> str:
    """Names the last response's calls, also in a later run that makes them once approved."""
    last = last_response(messages)
    return digest([last.timestamp.timestamp(), [call.tool_call_id for call in last.tool_calls]])


def _key(ctx: RunContext[Any], place: Place) -> tuple[str, str]:
    return str(ctx.conversation_id), digest(place.path)
