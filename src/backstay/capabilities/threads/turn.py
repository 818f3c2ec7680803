"""One run's hold on a thread: its history, its instructions and its place in the log."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, UserPromptPart

from backstay.capabilities.files.read_tracking import step_after
from backstay.capabilities.patching.history_repair import mend
from backstay.capabilities.threads import change_notices
from backstay.capabilities.threads.change_notices import Listener, News
from backstay.capabilities.threads.instructions import Moment, brief, moment_of
from backstay.capabilities.threads.session import Session, messages_in
from backstay.core.diffs import Mask
from backstay.runtime import notes
from backstay.runtime.history import is_result, last_response, unanswered
from backstay.runtime.run import Run
from backstay.store import threads, views, workspaces
from backstay.store.database import Transaction
from backstay.workspace import Turn

_MOMENT = "backstay_briefing"


class AgentTurn:
    def __init__(self, session: Session[Any], held: Turn, mask: Mask) -> None:
        self.session = session
        self.history = messages_in(held.start.history)
        self._held, self._mask = held, mask
        self._store, self._space = session.workspace.store, session.workspace.id
        self.conversation = self._store, workspaces.hashed([self._space, session.thread])
        self._fetched = held.start.seen
        self._queued: dict[datetime, int] = {}
        """How far each batch that is on its way reaches, by the time of its last part."""
        self._moment: Moment | None = None
        self._opening: ModelMessage | None = None
        session.run_id, session.focus, session.seen = held.run, held.start.focus, held.start.seen

    async def brief(self, budget: int) -> str:
        """Keep the last turn's instructions if they still fit, and with them the cache."""
        moment = await self._store.read(
            moment_of, self._space, self.session.thread, self._held.start
        )
        kept = (self.history[0].metadata or {}).get(_MOMENT) if self.history else None
        self._moment = Moment(**kept) if kept and Moment(**kept).fits(moment) else moment
        briefing = await self._store.read(brief, self._space, self._moment, budget, self._mask)

        def mark_known(tx: Transaction) -> None:
            for shown in briefing.whole:
                views.know(tx, self._space, self.conversation[1], shown.path, shown.version)

        if self._moment is moment and briefing.whole:
            await self._store.write(mark_known)
        return briefing.text

    async def load(self, provider: str, *, answering: bool) -> list[ModelMessage]:
        """The history to start from. Calls that were left open are not run again, but closed."""
        if self.history and not answering and _has_open_calls(self.history):
            reader, step = self.conversation[1], step_after(self.history)
            await self._store.write(views.forget, self._space, reader, step)
        return mend(self.history, provider, close_last=not answering)

    async def catch_up(self, ctx: RunContext[Any]) -> None:
        """Queue what is new for the request that is about to be made."""
        coming = replace(ctx, run_step=ctx.run_step + 1)
        self._queue(ctx, await Run.of(ctx).journal.input(coming, "news", self._news))

    async def listen(self, ctx: RunContext[Any]) -> None:
        """The model has given its answer. A message that came meanwhile gets one more request."""

        async def if_spoken_to() -> News | None:
            found = await self._news()
            return found if found and found["messages"] else None

        self._queue(ctx, await Run.of(ctx).journal.once(ctx, "late_news", if_spoken_to))

    def delivered(self, within: Sequence[ModelMessage] | None = None) -> None:
        """What was queued is in the history: all of it, or what these messages hold."""
        if within is None:
            self.session.seen, self._queued = self._fetched, {}
            return
        for part in unanswered(within):
            if isinstance(part, UserPromptPart):
                self.session.seen = max(self.session.seen, self._queued.get(part.timestamp, 0))

    def skip_to(self, seq: int) -> None:
        """Go on as if all that happened up to there had been delivered."""
        self.session.seen = self._fetched = seq

    async def save(
        self, messages: Sequence[ModelMessage], *, finished: bool = False, reopen: bool = False
    ) -> None:
        first, *rest = messages
        # A fold replaces the first message, and breaks the cache: a good time for a new picture.
        self._opening = self._opening or first
        if self._moment and first.parts == self._opening.parts:
            first = replace(
                first, metadata={**(first.metadata or {}), _MOMENT: asdict(self._moment)}
            )
        history = ModelMessagesTypeAdapter.dump_json([first, *rest])
        await self._held.save(history, seen=self.session.seen, finished=finished, reopen=reopen)

    async def log_ending(self, kind: str, **data: object) -> None:
        """Say how this attempt ended, unless the one before it ended in the same way."""
        run, start = self._held.run, self._held.start.seq
        last = await self._store.read(threads.last_ending, self._space, run, after=start)
        if last is None or last.kind != kind or not data.items() <= last.data.items():
            await self.session.workspace.log(kind, data)

    async def _news(self) -> News | None:
        session = self.session
        to = Listener(
            self._space, session.thread, session.workspace.actor, self.conversation[1], self._mask
        )
        since = 0 if self.history else self._held.start.seq
        found = await self._store.read(change_notices.gather, to, self._fetched, since)
        if found["note"] or found["messages"]:
            return found
        self._fetched = found["until"]
        return None

    def _queue(self, ctx: RunContext[Any], found: News | None) -> None:
        if found:
            self._fetched = found["until"]
            note = [notes.marked("note", [found["note"]])] if found["note"] else []
            parts = [*note, *map(UserPromptPart, found["messages"])]
            self._queued[parts[-1].timestamp] = found["until"]
            ctx.enqueue(*parts)


def _has_open_calls(history: Sequence[ModelMessage]) -> bool:
    return len(last_response(history).tool_calls) > sum(map(is_result, unanswered(history)))
