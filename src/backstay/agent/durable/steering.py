"""What people do to a run while it works: send it messages, and stop it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from pydantic_ai import RunContext, framing
from pydantic_ai.exceptions import RunCancelled
from pydantic_ai.messages import ModelMessage, UserPromptPart

from backstay.agent import notes
from backstay.agent.durable.recorder import Recorder
from backstay.agent.masking import masked
from backstay.core.errors import StoppedByPerson
from backstay.store import events, runs
from backstay.store.database import Transaction

logger = logging.getLogger("backstay")

_stops: ContextVar[dict[str | None, str] | None] = ContextVar("backstay_stops", default=None)

_MESSAGE = framing.register_tag("person_message")
_LATE = "A message came while you were finishing. Act on it, then give your whole answer again."


class Mailbox:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.scanned = 0
        self._closed = False

    async def deliver(self, messages: list[ModelMessage]) -> list[ModelMessage]:
        """Add what is new to the request that is about to be sent."""
        recorder = self._recorder
        masker, stream = recorder.masker, runs.stream(recorder.run_id)
        if self._closed:  # something else has made the run go on
            self._closed = False
            await recorder.write(lambda tx: runs.set_finishing(tx, recorder.run_id, False))

        async def fetch() -> list[tuple[int, str]]:
            log = await recorder.store.glance(self._unscanned)
            self.scanned = log[-1].seq if log else self.scanned
            for event in log:  # a sender in another process does not know the run's secrets
                if (
                    event.kind == "message"
                    and (data := masked(event.data, masker)) is not event.data
                ):
                    await recorder.store.write(events.amend, stream, event.seq, data)
            return [(event.seq, _attributed(event)) for event in log if event.kind == "message"]

        for seq, text in await recorder.input("messages", fetch) or ():
            self.scanned = max(self.scanned, seq)
            messages = notes.append(messages, UserPromptPart(text))
        return messages

    async def close(self, ctx: RunContext[Any], *, can_go_on: bool) -> None:
        """The run is about to end. Take no more messages, or go on for those that have come."""
        recorder = self._recorder
        slot = recorder.slot(ctx.run_step, "late")

        def close(tx: Transaction) -> None:
            self._close_if_empty(tx)
            if not (self._closed or can_go_on):
                self._closed = True
                logger.warning("Run %r had streamed its answer when a message came.", ctx.run_id)
                runs.set_finishing(tx, recorder.run_id, True)
                runs.log(tx, recorder.run_id, "unread", {"step": ctx.run_step})

        if not slot.found:
            if recorder.is_settled(ctx.run_step):
                return
            await recorder.write(close)
            if self._closed:
                return
            await slot.save({})
        ctx.enqueue(notes.note(_LATE))

    async def close_early(self, step: int) -> bool:
        """Take no more messages, unless the run has to go on after this step's response."""
        recorder = self._recorder
        if recorder.is_settled(step):
            return step >= recorder.answered_steps
        await recorder.write(self._close_if_empty)
        return self._closed

    def _close_if_empty(self, tx: Transaction) -> None:
        self._closed = all(event.kind != "message" for event in self._unscanned(tx))
        runs.set_finishing(tx, self._recorder.run_id, self._closed)

    def _unscanned(self, tx: Transaction) -> list[events.Event]:
        return events.read(tx, runs.stream(self._recorder.run_id), after=self.scanned)


def stop(ctx: RunContext[Any], by: str) -> str:
    """Cancel the run, and return the reason."""
    reason = f"{by} stopped the run."
    if (reasons := _stops.get()) is not None:
        reasons[ctx.run_id] = reason
    ctx.cancel()
    return reason


@contextmanager
def naming_stops() -> Iterator[None]:
    """pydantic-ai ends a cancelled run with `RunCancelled`, whatever the driver raises."""
    reasons: dict[str | None, str] = {}
    token = _stops.set(reasons)
    try:
        yield
    except RunCancelled as cancelled:
        if cancelled.run_id not in reasons:
            raise
        raise StoppedByPerson(reasons[cancelled.run_id], cancelled.all_messages()) from None
    finally:
        with suppress(ValueError):  # an abandoned stream is closed from another context
            _stops.reset(token)


def _attributed(message: events.Event) -> str:
    return framing.wrap(_MESSAGE, message.data["text"], by=message.data["by"])
