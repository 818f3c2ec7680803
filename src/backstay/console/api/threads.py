"""The API for threads."""

import math
from typing import Any

from pydantic import BaseModel

from backstay.console.access import CallerAccess, InWorkspace
from backstay.console.api.common import Key, Limit, Saying, api_router, json_safe
from backstay.core.names import check_name
from backstay.core.requests import Request
from backstay.store import overview, requests, runs, threads, turn_queue
from backstay.store.database import Transaction
from backstay.store.overview import Listed

routes = api_router("threads")


class Message(BaseModel):
    seq: int
    at: float
    actor: str
    text: str


class ThreadTurn(BaseModel):
    run: Listed
    output: Any
    requests: list[Request]


class Thread(BaseModel):
    """Its latest messages and turns, oldest first."""

    name: str
    messages: list[Message]
    turns: list[ThreadTurn]

    def in_order(self) -> list[Message | ThreadTurn]:
        """A turn stands where it ended, or last while it has not."""

        def place(item: Message | ThreadTurn) -> float:
            if isinstance(item, Message):
                return item.at
            is_open = item.run.status in ("new", "running", "waiting")
            return math.inf if is_open else item.run.updated_at

        return sorted([*self.messages, *self.turns], key=place)


class Posting(Saying):
    """`focus` are paths that the agent is shown, and whose changes it is told of."""

    focus: tuple[str, ...] = ()


class Posted(BaseModel):
    seq: int


@routes.get("/threads")
async def list_threads(ws: InWorkspace) -> list[str]:
    """The names of a workspace's threads."""
    return await ws.store.read(threads.names, ws.id)


@routes.get("/threads/{name:path}")
async def get_thread(ws: InWorkspace, name: str, limit: Limit = 50) -> Thread:
    """A thread's messages, and the agent's turns in it."""
    place = ws.id, check_name(name, "thread")

    def gather(tx: Transaction) -> Thread:
        messages = [
            Message(seq=event.seq, at=event.at, actor=event.data["actor"], text=event.data["text"])
            for event in threads.messages(tx, *place, limit=limit)
        ]
        turns = [
            ThreadTurn(
                run=run,
                output=json_safe((runs.detail(tx, run.id, "outcome") or {}).get("output")),
                requests=json_safe(requests.pending(tx, run.id)),
            )
            for run_id in threads.runs(tx, *place, limit=limit)
            if (run := overview.one(tx, ws.tenant, run_id))
        ]
        return Thread(name=name, messages=messages[::-1], turns=turns[::-1])

    return await ws.store.read(gather)


@routes.post("/threads/{name:path}/messages")
async def post_message(
    access: CallerAccess, ws: InWorkspace, name: str, body: Posting, key: Key
) -> Posted:
    """Post a message. It steers the turn in progress or, with an agent, starts one."""
    if body.focus:
        await ws.focus(name, body.focus)
    seq = await ws.post(name, body.text, key=key)
    if access.turns:
        await ws.store.write(turn_queue.ask, turn_queue.Address(ws.tenant, ws.name, name), seq)
    return Posted(seq=seq)
