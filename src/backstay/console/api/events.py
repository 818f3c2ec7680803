"""The event stream. It reads the store's log by number, so a slow reader holds nothing up."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any

from fastapi import Header, Query, Request
from sse_starlette import EventSourceResponse
from starlette.types import Receive, Scope, Send

from backstay.console.access import Access, CallerAccess
from backstay.console.api.common import api_router
from backstay.console.middleware import refusal
from backstay.core import limits
from backstay.core.rejections import InvalidInput
from backstay.store import events, runs

routes = api_router("events")

LiveState = Callable[[], Awaitable[dict[str, Any]]]
_SEQ: dict[str, Any] = {"ge": 0, "lt": 2**63}


class _LimitedStream(EventSourceResponse):
    """An event stream. Each polls the store, so a process keeps only so many open."""

    count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if _LimitedStream.count >= limits.EVENT_STREAMS:
            message = f"{limits.EVENT_STREAMS} event streams are open already. Try again later."
            refused = refusal(Request(scope), 429, "too_many_streams", message)
            return await refused(scope, receive, send)
        _LimitedStream.count += 1
        try:
            await super().__call__(scope, receive, send)
        finally:
            _LimitedStream.count -= 1


@routes.get(
    "/events",
    response_class=EventSourceResponse,
    status_code=200,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def stream_events(
    request: Request,
    access: CallerAccess,
    run: str | None = None,
    workspace: str | None = None,
    after: Annotated[int, Query(**_SEQ)] = 0,
    last_event_id: Annotated[int | None, Header(**_SEQ)] = None,
) -> EventSourceResponse:
    """Server-sent events: the log of a run or a workspace, or else every run's changes of status.

    Each has its `seq` as its id. The stream begins after `Last-Event-ID`, or else after `after`.
    Frames of the type `live` have no id: they give the present state, and are not in the log.
    """
    name, live_state = await _source(access, run, workspace)
    recheck = getattr(request.state, "backstay_recheck", None)

    async def frames(seq: int) -> AsyncIterator[dict[str, Any]]:
        yield {"retry": 1_000}
        shown: dict[str, Any] = {}
        while True:
            found = await access.store.read(
                events.read, name, after=seq, limit=limits.EVENTS_PER_POLL
            )
            now = await live_state() if live_state else {}
            if (found or now != shown) and recheck and not await recheck():
                return  # the token was revoked
            for event in found:
                seq = event.seq
                yield {"id": str(seq), "data": json.dumps(vars(event))}
            if now != shown:
                shown = now
                yield {"event": "live", "data": json.dumps(now)}
            if not found:
                await asyncio.sleep(limits.STREAM_POLL_SECONDS)

    first = after if last_event_id is None else last_event_id
    return _LimitedStream(frames(first), sep="\n", send_timeout=limits.STALLED_READER_SECONDS)


async def _source(
    access: Access, run: str | None, workspace: str | None
) -> tuple[str, LiveState | None]:
    if run is not None and workspace is not None:
        raise InvalidInput("Give a run or a workspace, not both.")
    if run is not None:

        async def progress() -> dict[str, Any]:
            found = await access.run(run)
            return {"status": found.status, "steps": found.steps, "updated_at": found.updated_at}

        await access.run(run)
        return runs.stream(run), progress
    if workspace is not None:
        ws = access.workspace(workspace)

        async def typing() -> dict[str, Any]:
            return {"threads": access.turns.typing(ws) if access.turns else {}}

        return ws.id, typing if access.turns else None
    return runs.tenant_stream(access.caller.tenant), None
