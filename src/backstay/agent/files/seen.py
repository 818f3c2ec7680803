"""Remembering which content of each file the model has seen, across turns and restarts."""

from collections.abc import Sequence
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelResponse

from backstay.agent.durable.scope import store_of
from backstay.agent.files.places import Place
from backstay.core.packing import digest
from backstay.store import seen


async def mark_read(ctx: RunContext[Any], place: Place, data: bytes, *, from_top: bool) -> None:
    """A later page of a file that has changed does not show the model the change."""
    store, key = store_of(ctx), _key(ctx, place)
    if from_top or await store.read(seen.last, *key) is None:
        await store.write(seen.mark, *key, digest(data), step_of(ctx))


async def mark_written(
    ctx: RunContext[Any], place: Place, data: bytes, *, after: bytes | None
) -> None:
    """After an edit, the model knows the new content as well as it knew what that came `after`."""
    store, key = store_of(ctx), _key(ctx, place)
    last = None if after is None else await store.read(seen.last, *key)
    if after is None or (last and last[0] == digest(after)):
        await store.write(seen.mark, *key, digest(data), last[1] if last else "")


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
    last = next((m for m in reversed(messages) if isinstance(m, ModelResponse)), ModelResponse([]))
    return digest([last.timestamp.timestamp(), [call.tool_call_id for call in last.tool_calls]])


def _key(ctx: RunContext[Any], place: Place) -> tuple[str, str]:
    return str(ctx.conversation_id), digest(place.path)
