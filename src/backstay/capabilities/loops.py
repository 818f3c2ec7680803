"""Noticing a model that repeats itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelResponse, UserPromptPart

from backstay.core import limits
from backstay.core.codec import digest
from backstay.core.errors import StuckLoopError
from backstay.core.repeats import CallOutcome, Cycles, Failures, Streak
from backstay.core.text import one_line, well_formed
from backstay.runtime import fingerprints, notes, tokens
from backstay.runtime.history import appended, is_result, last_response, unanswered
from backstay.runtime.run import Feature, Run

_LOOKING = {"ls", "read", "glob", "grep", "todo"}
_WARNING = (
    "You are repeating yourself: you have called {}. Doing so again will not change "
    "it. Try another approach, or finish and say what blocks you. If you are waiting for "
    "something, sleep between checks. The run is stopped if the repetition goes on."
)


class _Repetition(NamedTuple):
    """How far one kind of repetition has gone."""

    level: int
    """Its rounds divided by its patience, on the step that completes them; otherwise 0."""
    steps: int
    """How many of the newest steps to name."""
    how: str


@dataclass
class StuckLoopDetection(Feature):
    """Tells a model what it is repeating, and raises `StuckLoopError` if it goes on.

    Args:
        warn_after: Rounds of a cycle until the first warning. Another follows every two rounds.
        stop_after: Rounds until the run is stopped.
        patience: How many times as many rounds a cycle gets that waits, or that varies its
            arguments but keeps failing or finding the same.
        ignore: Tools whose calls are never counted.
    """

    warn_after: int = 3
    stop_after: int = 7
    patience: int = 15
    ignore: Sequence[str] = ()
    id: str | None = field(default="backstay_loops", kw_only=True)

    backstay_stage = "loops"
    checkpointed = (
        *("_exact", "_alike", "_calls", "_lessons", "_failures"),
        *("_recent", "_said", "_warned"),
    )

    def __post_init__(self) -> None:
        if not (2 <= self.warn_after < self.stop_after and self.patience >= 1):
            raise ValueError("Expected 2 <= warn_after < stop_after, and patience of 1 or more.")
        self._reset()

    def _reset(self) -> None:
        self._exact, self._alike = Cycles(), Cycles()
        self._calls, self._lessons = Streak(), Streak(shortest_round=1)
        self._failures = Failures()
        self._said = ""
        self._warned = False
        """Whether the model has been warned since it last learned something."""
        self._recent: list[list[tuple[str, bool]]] = []
        """For each of the newest steps: what its calls were, and whether they wait."""

    def copy_for_run(self, ctx: RunContext[Any]) -> "StuckLoopDetection":
        return replace(self)

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        response, parts = last_response(messages), unanswered(messages)
        if any(map(_has_waited, parts)):  # the world has moved on, so it is right to look again
            self._reset()
            return messages
        outcomes = [o for o in _outcomes(response, parts) if o.tool not in self.ignore]
        if not outcomes:
            return messages
        exact, *others = self._count(outcomes, parts)
        worst = max(exact, *others, key=lambda repetition: repetition.level)
        if worst.level < self.warn_after:
            return messages
        run, what = Run.of(ctx), self._describe(worst)
        is_over = worst.level >= self.stop_after
        if is_over and self._warned and not run.journal.is_replayed(ctx):  # a recorded step stands
            raise StuckLoopError(f"The model is stuck in a loop: it called {what}.", messages)

        async def warning() -> str:
            return what if is_over or self._is_due(worst) else ""

        # Replay must give the history that was sent. Warnings of exact cycles are in no journal.
        if self._is_due(exact):
            what = self._describe(exact)
        elif not (what := await run.journal.input(ctx, "loop_warning", warning) or ""):
            return messages
        self._warned = True
        await run.report_change(ctx, "loop_warning", what=what)
        return appended(messages, notes.note(_WARNING.format(what)))

    def _count(self, outcomes: list[CallOutcome], parts: Sequence[Any]) -> list[_Repetition]:
        """Count this step. Anything new that the model is shown, such as a hint, ends a loop."""
        prompts = [(notes.kind_of(p), _text(p)) for p in parts if isinstance(p, UserPromptPart)]
        shown = [text for kind, text in prompts if kind != "note"]
        attached = {digest(text) for kind, text in prompts if kind == "attachment"}
        said = [text for kind, text in prompts if kind is None]
        is_new, self._said = bool(said) and digest(said) != self._said, digest(said)
        calls = [(_describe(outcome), outcome.waits) for outcome in outcomes]
        self._recent = [*self._recent, calls][-limits.LOOP_PERIOD :]
        waits = any(waits for _, waits in calls)

        def cycle(cycles: Cycles, items: set[str]) -> _Repetition:
            period, rounds = cycles.add(digest([sorted(items), shown]))
            level = self._level(rounds, patient=any(waits for _, waits in self._last(period)))
            return _Repetition(level, period, f"{rounds} times with the same result")

        def streak(streak: Streak, items: set[str], *, patient: bool) -> _Repetition:
            rounds = streak.add(items | attached, waits=waits, is_new=is_new)
            level = self._level(rounds, patient=patient or streak.waits)
            how = f"and for {streak.length} steps no result has been new"
            return _Repetition(level, min(streak.length, limits.LOOP_PERIOD), how)

        gists, lessons = map(set, zip(*map(self._failures.add, outcomes), strict=True))
        found = [
            cycle(self._exact, {outcome.signature for outcome in outcomes}),
            cycle(self._alike, gists),
            streak(self._calls, gists, patient=False),
            streak(self._lessons, lessons, patient=True),
        ]
        self._warned &= bool(said or self._lessons.length or self._calls.length)
        return found

    def _level(self, rounds: int, *, patient: bool) -> int:
        level, rest = divmod(rounds, self.patience if patient else 1)
        return 0 if rest else level

    def _is_due(self, repetition: _Repetition) -> bool:
        return repetition.level in range(self.warn_after, self.stop_after, 2)

    def _describe(self, repetition: _Repetition) -> str:
        calls = ", then ".join(dict.fromkeys(call for call, _ in self._last(repetition.steps)))
        return f"{one_line(calls, 600)}, {repetition.how}"

    def _last(self, steps: int) -> list[tuple[str, bool]]:
        return [call for step in self._recent[-steps:] for call in step]


def _outcomes(response: ModelResponse, parts: Sequence[Any]) -> Iterator[CallOutcome]:
    results = {part.tool_call_id: part for part in parts if is_result(part)}
    for call in response.tool_calls:
        if result := results.get(call.tool_call_id):
            yield CallOutcome(
                call.tool_name,
                call.args_as_dict(),
                _text(result),
                raised=getattr(result, "outcome", None) != "success",
                only_looks=call.tool_name in _LOOKING,
            )


def _has_waited(part: object) -> bool:
    metadata = getattr(part, "metadata", None)
    return isinstance(metadata, dict) and metadata.get(notes.WAITED_KEY) is True


def _text(part: object) -> str:
    return "\n".join(
        p if isinstance(p, str) else str(fingerprints.stable(p)) for p in tokens.pieces(part)
    )


def _describe(outcome: CallOutcome) -> str:
    args = ", ".join(f"{name}={one_line(repr(value), 60)}" for name, value in outcome.args.items())
    return well_formed(f"{outcome.tool}({one_line(args, 120)})")
