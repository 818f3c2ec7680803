"""The event stream. It reads the store's log by number, so a slow reader holds nothing up."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any

from fastapi import Header, Query, Request
from sse_starlette import EventSourceResponse
from starlette.types import Receive, Scope, Send

from backstay.console.access import Visit, Visiting
from backstay.console.api.common import api_router
from backstay.console.middleware import refusal
from backstay.core import limits
from backstay.core.rejections import InvalidInput
from backstay.store import events, runs

routes = api_router("events")

Glance = Callable[[], Awaitable[dict[str, Any]]]
_SEQ: dict[str, Any] = {"ge": 0, "lt": 2**63}


class _Stream(EventSourceResponse):
    """Each polls the store, so a process keeps only so many open."""

    count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if _Stream.count >= limits.EVENT_STREAMS:
            message = f"{limits.EVENT_STREAMS} event streams are open already. Try again later."
            refused = refusal(Request(scope), 429, "too_many_streams", message)
            return await refused(scope, receive, send)
        _Stream.count += 1
        try:
            await super().__call__(scope, receive, send)
        finally:
            _Stream.count -= 1


@routes.get(
    "/events",
    response_class=EventSourceResponse,
    status_code=200,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def stream_events(
    request: Request,
    visit: Visiting,
    run: str | None = None,
    workspace: str | None = None,
    after: Annotated[int, Query(**_SEQ)] = 0,
    last_event_id: Annotated[int | None, Header(**_SEQ)] = None,
) -> EventSourceResponse:
    """Server-sent events: the log of a run or a workspace, or else every run's changes of status.

    Each has its `seq` as its id. The stream begins after `Last-Event-ID`, or else after `after`.
    Frames of the type `live` have no id: they give the present state, and are not in the log.
    """
    name, glance = await _source(visit, run, workspace)
    recheck = getattr(request.state, "backstay_recheck", None)

    async def frames(seq: int) -> AsyncIterator[dict[str, Any]]:
        yield {"retry": 1_000}
        shown: dict[str, Any] = {}
        while True:
            found = await visit.store.read(
                events.read, name, after=seq, limit=limits.EVENTS_PER_POLL
            )
            now = await glance() if glance else {}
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
    return _Stream(frames(first), sep="\n", send_timeout=limits.STALLED_READER_SECONDS)


async def _source(
    visit: Visit, run: str | None, workspace: str | None
) -> tuple[str, Glance | None]:
    if run is not None and workspace is not None:
        raise InvalidInput("Give a run or a workspace, not both.")
    if run is not None:

        async def progress() -> dict[str, Any]:
            found = await visit.run(run)
            return {"status": found.status, "steps": found.steps, "updated_at": found.updated_at}

        await visit.run(run)
        return runs.stream(run), progress
    if workspace is not None:
        ws = visit.workspace(workspace)

        async def typing() -> dict[str, Any]:
            return {"threads": visit.turns.typing(ws) if visit.turns else {}}

        return ws.id, typing if visit.turns else None
    return runs.tenant_stream(visit.caller.tenant), None
