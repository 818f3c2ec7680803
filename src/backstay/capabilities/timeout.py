"""The `Timeout` capability: a limit on how long a run works."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import AgentRunResult, RunContext
from pydantic_ai.capabilities import WrapRunHandler
from pydantic_ai.messages import ModelMessage

from backstay.core import limits
from backstay.core.durations import Duration, format_duration, parse_duration
from backstay.core.errors import TimedOut
from backstay.runtime import notes
from backstay.runtime.history import appended
from backstay.runtime.run import Feature, Run
from backstay.store import events, runs

_WRAP_UP = (
    "Only {} of this run's time is left. Wrap up now: finish what matters most, and say what "
    "remains to be done."
)
_GO_ON = "The run has been given more time: {} is left. Go on with the task."


@dataclass
class Timeout(Feature):
    """Tells the model to wrap up as its time runs low, and raises `TimedOut` when it is over.

    Args:
        limit: Such as `"8h"`, a number of seconds, or a `timedelta`. A durable run counts the time
            that it has worked, over all attempts. Once that is up, or the limit is changed, the
            next attempt starts a new clock.
    """

    limit: Duration
    id: str | None = field(default="backstay_timeout", kw_only=True)

    checkpointed = ("_told",)

    def __post_init__(self) -> None:
        self._seconds = parse_duration(self.limit, "The timeout")
        self._deadline = self._step_began = float("inf")
        self._is_subagent = False
        """Whether this is a sub-agent's copy, which only gives notice. Its parent stops it."""
        self._told = 0.0
        """The seconds that were left when the model was told to wrap up."""
        self._history: Sequence[ModelMessage] = ()

    def for_subagent(self, ctx: RunContext[Any]) -> "Timeout":
        child = copy(min(Run.of(ctx).all(Timeout), key=lambda each: each._deadline))
        child.id, child._is_subagent, child._told = None, True, 0.0
        return child

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        run = Run.of(ctx)
        if self._is_subagent or run.journal.is_finished:
            return await handler()
        worked = None
        if run.is_durable:
            log = await run.store.read(events.read, runs.stream(run.id))
            worked = _time_worked(log, self._seconds)
        if worked is None:
            await run.report("clock", limit=format_duration(self._seconds), seconds=self._seconds)
        self._deadline = time.monotonic() + self._seconds - (worked or 0)
        try:
            return await handler()
        except TimedOut:
            await run.report("timed_out")
            raise

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        self._history, run = messages, Run.of(ctx)
        await self._admit()
        if not (left := await run.journal.input(ctx, f"time:{self.id}", self._notice_due)):
            return messages
        text, self._told = (_GO_ON, 0.0) if self._told else (_WRAP_UP, float(left))
        if self._told:
            await run.report_change(ctx, "time_low", left=format_duration(left))
        return appended(messages, notes.note(text.format(format_duration(left))))

    async def wrap_node_run(self, ctx: RunContext[Any], *, node: Any, handler: Any) -> Any:
        async with self._bounded():
            return await handler(node)

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, args: Any, handler: Any, **_: Any
    ) -> Any:
        await self._admit()
        async with self._bounded():  # `run_stream` calls tools outside the hooks of nodes
            return await handler(args)

    async def _notice_due(self) -> float | None:
        """The seconds left, if the model is to be told: time has run low, or has been added."""
        now = time.monotonic()
        left, last_step, self._step_began = self._deadline - now, now - self._step_began, now
        is_low = left < min(self._seconds / 5, limits.WRAP_UP_SECONDS) + max(last_step, 0)
        is_news = self._told < left < float("inf") if self._told else is_low
        return left if is_news else None

    async def _admit(self) -> None:
        """Let no request or call begin after the deadline."""
        if time.monotonic() < self._deadline:
            return
        if self._is_subagent:  # its parent cancels it. An error would fail it for good
            await asyncio.Future()
        raise self._timed_out()

    @asynccontextmanager
    async def _bounded(self) -> AsyncIterator[None]:
        """Cancel what still runs a moment after the deadline. A request that lands is not lost."""
        left = self._deadline - time.monotonic() + min(self._seconds / 10, limits.DRAIN_SECONDS)
        timer = asyncio.timeout(None if self._is_subagent or left == float("inf") else left)
        try:
            async with timer:
                yield
        except TimeoutError:
            if timer.expired():
                raise self._timed_out() from None
            raise

    def _timed_out(self) -> TimedOut:
        limit = format_duration(self._seconds)
        return TimedOut(f"The run has used its time of {limit}.", self._history)


def _time_worked(log: Sequence[events.Event], seconds: float) -> float | None:
    """The seconds that earlier attempts worked on the current clock. None if a new one is due."""
    worked, since = None, None
    for event in log:
        if event.kind == "clock":
            worked, since = 0.0 if event.data["seconds"] == seconds else None, event.at
        elif event.kind == "timed_out":
            worked = None
        elif event.kind == "resumed":
            since = event.at
        elif event.kind in runs.CHANGES_OF_STATUS and worked is not None and since is not None:
            # A kill is logged only at the next attempt, with the time of the run's last write.
            worked, since = worked + max(event.data.get("last_write", event.at) - since, 0), None
    return worked
