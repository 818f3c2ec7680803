"""An agent's turn in a thread."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, UserPromptPart

from backstay.capabilities.files.read_tracking import step_after
from backstay.capabilities.patching.history_repair import repair_history
from backstay.capabilities.threads import change_notices
from backstay.capabilities.threads.change_notices import ChangeNotice, Recipient
from backstay.capabilities.threads.instructions import FocusSnapshot, brief, snapshot_of
from backstay.capabilities.threads.session import Session, messages_in
from backstay.core.diffs import Mask
from backstay.runtime import notes
from backstay.runtime.history import is_result, last_response, unanswered
from backstay.runtime.run import Run
from backstay.store import threads, views, workspaces
from backstay.store.database import Transaction
from backstay.workspace import Turn

_SNAPSHOT_KEY = "backstay_briefing"


class AgentTurn:
    """Loads and saves a thread's history, builds its instructions, and queues its notices."""

    def __init__(self, session: Session[Any], held: Turn, mask: Mask) -> None:
        self.session = session
        self.history = messages_in(held.start.history)
        self._held, self._mask = held, mask
        self._store, self._space = session.workspace.store, session.workspace.id
        self.conversation = self._store, workspaces.hashed([self._space, session.thread])
        self._fetched = held.start.seen
        self._queued: dict[datetime, int] = {}
        """The log position of each queued notice, by the timestamp of its last part."""
        self._snapshot: FocusSnapshot | None = None
        self._opening: ModelMessage | None = None
        session.run_id, session.focus, session.seen = held.run, held.start.focus, held.start.seen

    async def brief(self, budget: int) -> str:
        """Build the instructions. The last turn's are kept if they still fit, for the cache."""
        snapshot = await self._store.read(
            snapshot_of, self._space, self.session.thread, self._held.start
        )
        kept = (self.history[0].metadata or {}).get(_SNAPSHOT_KEY) if self.history else None
        last = FocusSnapshot(**kept) if kept else snapshot
        self._snapshot = last if last.fits(snapshot) else snapshot
        briefing = await self._store.read(brief, self._space, self._snapshot, budget, self._mask)

        def mark_known(tx: Transaction) -> None:
            for shown in briefing.whole:
                views.know(tx, self._space, self.conversation[1], shown.path, shown.version)

        if self._snapshot is snapshot and briefing.whole:
            await self._store.write(mark_known)
        return briefing.text

    async def load(self, provider: str, *, answering: bool) -> list[ModelMessage]:
        """The history to start from. Calls that were left open are not run again, but closed."""
        if self.history and not answering and _has_open_calls(self.history):
            reader, step = self.conversation[1], step_after(self.history)
            await self._store.write(views.forget, self._space, reader, step)
        return repair_history(self.history, provider, close_last=not answering)

    async def queue_notice(self, ctx: RunContext[Any]) -> None:
        """Queue what is new for the request that is about to be made."""
        coming = replace(ctx, run_step=ctx.run_step + 1)
        self._queue(ctx, await Run.of(ctx).journal.input(coming, "news", self._fetch_notice))

    async def queue_late_message(self, ctx: RunContext[Any]) -> None:
        """Queue a message that came during the final answer, so that it gets one more request."""

        async def if_spoken_to() -> ChangeNotice | None:
            found = await self._fetch_notice()
            return found if found and found["messages"] else None

        self._queue(ctx, await Run.of(ctx).journal.once(ctx, "late_news", if_spoken_to))

    def delivered(self, within: Sequence[ModelMessage] | None = None) -> None:
        """Mark queued notices as delivered: all of them, or those that these messages hold."""
        if within is None:
            self.session.seen, self._queued = self._fetched, {}
            return
        for part in unanswered(within):
            if isinstance(part, UserPromptPart):
                self.session.seen = max(self.session.seen, self._queued.get(part.timestamp, 0))

    def skip_to(self, seq: int) -> None:
        """Treat every event up to `seq` as delivered."""
        self.session.seen = self._fetched = seq

    async def save(
        self, messages: Sequence[ModelMessage], *, finished: bool = False, reopen: bool = False
    ) -> None:
        first, *rest = messages
        # A fold replaces the first message, and breaks the cache: so the instructions may change.
        self._opening = self._opening or first
        if self._snapshot and first.parts == self._opening.parts:
            first = replace(
                first, metadata={**(first.metadata or {}), _SNAPSHOT_KEY: asdict(self._snapshot)}
            )
        history = ModelMessagesTypeAdapter.dump_json([first, *rest])
        await self._held.save(history, seen=self.session.seen, finished=finished, reopen=reopen)

    async def log_ending(self, kind: str, **data: object) -> None:
        """Say how this attempt ended, unless the one before it ended in the same way."""
        run, start = self._held.run, self._held.start.seq
        last = await self._store.read(threads.last_ending, self._space, run, after=start)
        if last is None or last.kind != kind or not data.items() <= last.data.items():
            await self.session.workspace.log(kind, data)

    async def _fetch_notice(self) -> ChangeNotice | None:
        session = self.session
        to = Recipient(
            self._space, session.thread, session.workspace.actor, self.conversation[1], self._mask
        )
        since = 0 if self.history else self._held.start.seq
        found = await self._store.read(change_notices.gather, to, self._fetched, since)
        if found["note"] or found["messages"]:
            return found
        self._fetched = found["until"]
        return None

    def _queue(self, ctx: RunContext[Any], found: ChangeNotice | None) -> None:
        if found:
            self._fetched = found["until"]
            note = [notes.marked("note", [found["note"]])] if found["note"] else []
            parts = [*note, *map(UserPromptPart, found["messages"])]
            self._queued[parts[-1].timestamp] = found["until"]
            ctx.enqueue(*parts)


def _has_open_calls(history: Sequence[ModelMessage]) -> bool:
    return len(last_response(history).tool_calls) > sum(map(is_result, unanswered(history)))
