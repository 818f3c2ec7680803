"""The API for threads."""

import math
from typing import Any

from pydantic import BaseModel

from backstay.console.access import CallerAccess, InWorkspace
from backstay.console.api.common import Key, Limit, Saying, Skip, api_router, json_safe
from backstay.console.api.inbox import Asking
from backstay.core import limits
from backstay.core.names import check_name
from backstay.core.requests import Request
from backstay.store import events, journal, overview, requests, runs, threads, timeline, turn_queue
from backstay.store.database import Transaction
from backstay.store.overview import Listed

routes = api_router("threads")


class Message(BaseModel):
    seq: int
    at: float
    actor: str
    text: str


class ThreadTurn(BaseModel):
    """`texts` are what the agent said in its last 50 steps. `requests` are those that wait.

    `asked` has the decided ones too, and `delay` says why the model is being asked again.
    """

    run: Listed
    texts: list[str]
    output: Any
    requests: list[Request]
    asked: list[Asking]
    delay: str | None

    @classmethod
    def of(cls, tx: Transaction, run: Listed) -> "ThreadTurn":
        entries = journal.load(tx, run.id, from_step=run.steps - limits.PAGE_ROWS + 1)
        steps = timeline.steps_of(entry for entry in entries if entry.kind == "model")
        asked = requests.of_run(tx, run.id)
        latest = events.select(
            tx, runs.stream(run.id), "kind <> 'message' ORDER BY seq DESC LIMIT 1"
        )
        retries = [e for e in latest if (e.kind, e.data["step"]) == ("retrying", run.steps)]
        return cls(
            run=run,
            texts=json_safe([step["text"] for step in steps if step["text"]]),
            output=json_safe((runs.detail(tx, run.id, "outcome") or {}).get("output")),
            requests=json_safe([r for r in asked if not r.decision and run.status != "done"]),
            asked=[Asking.of(tx, r) for r in asked if r.decision or run.status != "done"],
            delay=timeline.describe_event(retries[0]) if retries else None,
        )


class Thread(BaseModel):
    """Its latest messages and turns, oldest first."""

    name: str
    messages: list[Message]
    turns: list[ThreadTurn]
    has_earlier: bool
    first: float | None

    def in_order(self) -> list[Message | ThreadTurn]:
        """A turn stands where it ended, or last while it has not."""

        def place(item: Message | ThreadTurn) -> float:
            if isinstance(item, Message):
                return item.at
            is_open = item.run.status in ("new", "running", "waiting")
            return math.inf if is_open else item.run.updated_at

        return sorted([*self.messages, *self.turns], key=place)


class Posting(Saying):
    """`focus` are paths that the agent is shown, and whose changes it is told of.

    If there is just one, the agent is also told that the sender has it open.
    """

    focus: tuple[str, ...] = ()


class Posted(BaseModel):
    seq: int


@routes.get("/threads")
async def list_threads(ws: InWorkspace) -> list[str]:
    """The names of a workspace's threads."""
    return await ws.store.read(threads.names, ws.id)


@routes.get("/threads/{name:path}")
async def get_thread(
    ws: InWorkspace, name: str, limit: Limit = 100, skip: Skip = 0, first: float | None = None
) -> Thread:
    """A thread's messages and the agent's turns in it: `limit` in all, counted from the end.

    With the `first` of an earlier answer it begins there again, so that nothing drops out as the
    thread grows, by up to 500 entries.
    """
    place = ws.id, check_name(name, "thread")

    def gather(tx: Transaction) -> Thread:
        start, end = skip, skip + limit
        most = end + 1 + (limits.LISTED_ROWS if first else 0)
        messages = [
            Message(seq=event.seq, at=event.at, actor=event.data["actor"], text=event.data["text"])
            for event in threads.messages(tx, *place, limit=most)
        ]
        turns = (overview.one(tx, ws.tenant, id) for id in threads.runs(tx, *place, limit=most))
        both: list[Message | Listed] = [*messages, *filter(None, turns)]
        both.sort(key=_began_at, reverse=True)
        if first:
            end = max(end, min(sum(_began_at(each) >= first for each in both), most - 1))
            start = skip and end - limit
        shown = both[start:end][::-1]
        return Thread(
            name=name,
            messages=[each for each in shown if isinstance(each, Message)],
            turns=[ThreadTurn.of(tx, each) for each in shown if isinstance(each, Listed)],
            has_earlier=len(both) > end,
            first=_began_at(shown[0]) if shown else None,
        )

    return await ws.store.read(gather)


def _began_at(entry: Message | Listed) -> float:
    return entry.at if isinstance(entry, Message) else entry.created_at


@routes.post("/threads/{name:path}/messages")
async def post_message(
    access: CallerAccess, ws: InWorkspace, name: str, body: Posting, key: Key
) -> Posted:
    """Post a message. It steers the turn in progress or, with an agent, starts one."""
    if body.focus:
        await ws.focus(name, body.focus)
    viewing = body.focus[0] if len(body.focus) == 1 else None
    seq = await ws.post(name, body.text, viewing=viewing, key=key)
    if access.turns:
        await ws.store.write(turn_queue.ask, turn_queue.Address(ws.tenant, ws.name, name), seq)
    return Posted(seq=seq)
