"""Delivering the messages that people send to a run while it works."""

import logging
from typing import Any

from pydantic_ai import RunContext, framing
from pydantic_ai.messages import ModelMessage, UserPromptPart

from backstay.runtime import notes
from backstay.runtime.history import appended
from backstay.runtime.masking import holds_secret, masked
from backstay.runtime.run import Run, RunPart
from backstay.store import events, runs, secret_digests
from backstay.store.database import Transaction

logger = logging.getLogger("backstay")


_MESSAGE = framing.register_tag("person_message")
_LATE = "A message came while you were finishing. Act on it, then give your whole answer again."


class RunInbox(RunPart):
    """The messages that people have left for a run, which are events in its log."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._journal = run.stored_journal
        self.scanned = 0
        self._closed = False
        self._described = 0

    async def deliver(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        """Add what is new to the request that is about to be sent."""
        journal = self._journal
        if self._closed:  # something else has made the run go on
            self._closed = False
            await journal.write(lambda tx: runs.set_finishing(tx, journal.run_id, False))
        for seq, text in await journal.input(ctx, "messages", self._fetch) or ():
            self.scanned = max(self.scanned, seq)
            messages = appended(messages, UserPromptPart(text))
        return messages

    async def _fetch(self) -> list[tuple[int, str]]:
        await self._describe_secrets()
        log = await self._journal.store.read_inline(self._unscanned)
        messages = [event for event in log if event.kind == "message"]
        if any(holds_secret(message.data, self._journal.masker) for message in messages):
            await self._journal.write(lambda tx: self._mask(tx, messages))
        self.scanned = log[-1].seq if log else self.scanned
        return [(message.seq, _attributed(message)) for message in messages]

    async def _describe_secrets(self) -> None:
        journal = self._journal
        secrets = list(journal.masker.secrets())
        if not journal.parent and len(secrets) > self._described:
            key, self._described = journal.masker.private_key(), len(secrets)
            await journal.write(
                lambda tx: secret_digests.describe(tx, journal.run_id, secrets, key)
            )

    def _mask(self, tx: Transaction, messages: list[events.Event]) -> None:
        """Mask the messages again: the sender may not have known this run's secrets."""
        stream, masker = runs.stream(self._journal.run_id), self._journal.masker
        for message in messages:
            events.amend(tx, stream, message.seq, masked(message.data, masker))

    async def close(self, ctx: RunContext[Any], *, can_go_on: bool) -> None:
        """Close the inbox as the run ends, or make the run go on if a message is waiting."""
        journal = self._journal

        async def has_message() -> bool:
            await (journal.write(self._close_if_empty) if can_go_on else self.force_close())
            return not self._closed

        if await journal.decision(ctx, "late", has_message):
            ctx.enqueue(notes.note(_LATE))

    async def force_close(self) -> None:
        """Close the inbox even if messages wait: the answer was streamed, or a hook supplied it."""
        journal = self._journal

        def close(tx: Transaction) -> None:
            runs.set_finishing(tx, journal.run_id, True)
            if unread := [event for event in self._unscanned(tx) if event.kind == "message"]:
                logger.warning("Run %r was ending when a message came.", journal.run_id)
                runs.log(tx, journal.run_id, "unread", {"step": journal.current_step})
                self._mask(tx, unread)

        if not (self._closed or journal.is_finished):
            await journal.write(close)
            self._closed = True

    async def close_early(self, step: int) -> bool:
        """Close the inbox before a streamed answer. Returns False if the run has to go on."""
        journal = self._journal
        if journal.is_past(step):
            return step >= journal.answered_steps
        await journal.write(self._close_if_empty)
        return self._closed

    def _close_if_empty(self, tx: Transaction) -> None:
        self._closed = all(event.kind != "message" for event in self._unscanned(tx))
        runs.set_finishing(tx, self._journal.run_id, self._closed)

    def _unscanned(self, tx: Transaction) -> list[events.Event]:
        return events.read(tx, runs.stream(self._journal.run_id), after=self.scanned)


def _attributed(message: events.Event) -> str:
    return framing.wrap(_MESSAGE, message.data["text"], by=message.data["by"])
