"""Noticing a model that repeats itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelMessage, ModelResponse, UserPromptPart

from backstay.agent import notes, tokens
from backstay.agent.durable import identity
from backstay.agent.durable.scope import log
from backstay.agent.history import appended, is_result, last_response, unanswered
from backstay.core import limits
from backstay.core.errors import StuckLoopError
from backstay.core.packing import digest
from backstay.core.repeats import Cycles, Outcome
from backstay.core.text import one_line, well_formed


@dataclass
class StuckLoopDetection(AbstractCapability[Any]):
    """Tells a model what it is repeating, and raises `StuckLoopError` if it goes on.

    Args:
        warn_after: Rounds of a cycle until the first warning. Another follows every two rounds.
        stop_after: Rounds until the run is stopped.
        patience: How many times as many rounds a cycle gets that waits, or that varies its
            arguments but keeps failing in the same way.
        ignore: Tools whose calls are never counted.
    """

    warn_after: int = 3
    stop_after: int = 7
    patience: int = 15
    ignore: Sequence[str] = ()
    id: str | None = field(default="backstay_loops", kw_only=True)

    checkpointed = ("_same", "_failing", "_recent")

    def __post_init__(self) -> None:
        if not (2 <= self.warn_after < self.stop_after and self.patience >= 1):
            raise ValueError("Expected 2 <= warn_after < stop_after, and patience of 1 or more.")
        self._same, self._failing = Cycles(), Cycles()
        self._recent: list[list[tuple[str, bool]]] = []
        """For each of the newest steps: what its calls were, and whether they wait."""

    async def for_run(self, ctx: RunContext[Any]) -> "StuckLoopDetection":
        return replace(self)

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        response, parts = last_response(messages), unanswered(messages)
        outcomes = [o for o in _outcomes(response, parts) if o.tool not in self.ignore]
        if not outcomes:
            return messages

        # Anything new that the model is shown, such as a person's hint, breaks a cycle.
        shown = tuple(
            _text(part)
            for part in parts
            if isinstance(part, UserPromptPart) and notes.kind_of(part) != "note"
        )
        calls = [(_describe(outcome), outcome.waits) for outcome in outcomes]
        self._recent = [*self._recent, calls][-limits.LOOP_PERIOD :]
        period, rounds = self._same.add(digest([sorted({o.signature() for o in outcomes}), shown]))
        patience = self.patience if any(waits for _, waits in self._last(period)) else 1
        failures = None
        if all(outcome.failed for outcome in outcomes):
            failures = digest([sorted({(o.tool, o.result) for o in outcomes}), shown])
        failing_period, failing_rounds = self._failing.add(failures)
        if failing_rounds // self.patience > rounds // patience:
            period, rounds, patience = failing_period, failing_rounds, self.patience
        if rounds % patience or rounds < self.warn_after * patience:
            return messages

        what = ", then ".join(dict.fromkeys(call for call, _ in self._last(period)))
        what = f"{one_line(what, 600)}, {rounds} times with the same result"
        if rounds >= self.stop_after * patience:
            raise StuckLoopError(f"The model is stuck in a loop: it called {what}.", messages)
        if (rounds // patience - self.warn_after) % 2:
            return messages
        await log(ctx, "loop_warning", what=what)
        warning = (
            f"You are repeating yourself: you have called {what}. Doing so again will not change "
            "it. Try another approach, or finish and say what blocks you. If you are waiting for "
            "something, sleep between checks. The run is stopped if the repetition goes on."
        )
        return appended(messages, notes.note(warning))

    def _last(self, steps: int) -> list[tuple[str, bool]]:
        return [call for step in self._recent[-steps:] for call in step]


def _outcomes(response: ModelResponse, parts: Sequence[Any]) -> Iterator[Outcome]:
    results = {part.tool_call_id: part for part in parts if is_result(part)}
    for call in response.tool_calls:
        if result := results.get(call.tool_call_id):
            failed = getattr(result, "outcome", None) != "success"
            yield Outcome(call.tool_name, call.args_as_dict(), _text(result), failed)


def _text(part: object) -> str:
    return "\n".join(
        p if isinstance(p, str) else str(identity.stable(p)) for p in tokens.pieces(part)
    )


def _describe(outcome: Outcome) -> str:
    args = ", ".join(f"{name}={one_line(repr(value), 60)}" for name, value in outcome.args.items())
    return well_formed(f"{outcome.tool}({one_line(args, 120)})")
