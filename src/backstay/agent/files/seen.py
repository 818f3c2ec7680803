"""Remembering which content of each file the model has seen, across turns and restarts."""

from typing import Any

from pydantic_ai import RunContext

from backstay.agent.durable.scope import store_of
from backstay.agent.files.places import Place
from backstay.core.packing import digest
from backstay.store import conversations


async def mark(ctx: RunContext[Any], place: Place, data: bytes) -> None:
    await store_of(ctx).write(conversations.mark_seen, *_key(ctx, place), digest(data))


async def is_current(ctx: RunContext[Any], place: Place, data: bytes) -> bool | None:
    """Whether `data` is what the model last saw of the file, or None if it has not seen it."""
    last = await store_of(ctx).read(conversations.last_seen, *_key(ctx, place))
    return None if last is None else last == digest(data)


def _key(ctx: RunContext[Any], place: Place) -> tuple[str, str]:
    return str(ctx.conversation_id), digest(place.path)
