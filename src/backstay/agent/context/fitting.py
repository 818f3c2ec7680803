"""What the attempts at one request have in common.

pydantic-ai keeps a fold only once its request is answered, so each attempt folds the history anew.
A replay knows nothing of the attempts that failed, so where they led is recorded with the answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic_ai import RunContext
from pydantic_ai.messages import CompactionPart, ModelMessage
from pydantic_ai.settings import ModelSettings

from backstay.agent.context.gauge import Reading
from backstay.agent.durable.scope import recorder_of
from backstay.core import limits
from backstay.core.errors import ContextOverflow

_USABLE = 0.9  # of the window; the rest is for the answer, and for errors of the estimate
_LEAST_ROOM = 0.05
_AFTER_OVERFLOW = 0.7
_INPUT = "fitting"


class Summary(NamedTuple):
    record: str
    size: int
    model: str
    text: str


class Fold(NamedTuple):
    preface: CompactionPart
    messages: list[ModelMessage]
    size: Reading


@dataclass
class Fitting:
    step: int
    window: int
    """The smallest of the models that were tried, or less after an overflow."""
    model: str = ""
    sent: Reading = field(default_factory=lambda: Reading(0, 0, 1.0))
    is_folded: bool = False
    overflows: int = 0
    learned: dict[str, int] = field(default_factory=dict)
    summaries: list[Summary] = field(default_factory=list)
    folds: list[Fold] = field(default_factory=list)
    _recorded: dict[str, Any] | None = None
    """Where the attempts led, if the journal is about to answer and there were several."""
    _inputs: dict[str, Any] | None = None
    """What will be recorded with the answer, if this is a retry."""

    def turn_to(self, ctx: RunContext[Any], model: str, window: int, attempt: int) -> None:
        """Begin an attempt, which may be at a fallback model that replay never comes to."""
        recorder = recorder_of(ctx)
        self.model, self.is_folded = model, False
        self._recorded = recorded = recorder.next_inputs().get(_INPUT) if recorder else None
        if recorded:
            self.window, self.overflows = recorded["window"], recorded["overflows"]
            self.learned = recorded["learned"]
        else:
            self.window = min(self.window, window)
        self._inputs = recorder.step_inputs if recorder and attempt > 1 else None
        self._record()

    def fold_in(self, history: Sequence[ModelMessage]) -> Fold | None:
        """The fold of an earlier attempt that `history` starts with. A stream keeps its fold."""
        found = (f for f in self.folds if any(part is f.preface for part in history[0].parts))
        return next(found, None)

    def room(self, settings: ModelSettings | None) -> int:
        """How many tokens the history may take."""
        window, setup = self.window, self.sent.setup
        answer = min((settings or {}).get("max_tokens", 0), window // 4)
        room = min(int(_USABLE * window), window - answer) - setup
        if room < _LEAST_ROOM * window and not self.overflows:
            raise ContextOverflow(
                f"Instructions and tool definitions take about {setup:,} tokens, which "
                f"leaves no room in a window of {window:,}. Shorten them, or use a larger model."
            )
        return room

    @property
    def can_narrow(self) -> bool:
        may_help = self.is_folded or not self.overflows
        return bool(self._recorded) or (may_help and self.overflows < limits.OVERFLOW_FOLDS)

    def narrow(self) -> None:
        """The model has refused what was last sent as too long."""
        if self._recorded:
            return
        self.overflows += 1
        self.window = min(self.window, self.sent.setup + int(_AFTER_OVERFLOW * self.sent.history))
        self.learned[self.model] = self.window
        self._record()

    def lacks_summary(self, record: str, size: int, model: str) -> bool:
        """Whether to ask for one. Only the last is used, also when the journal gives them."""
        if not self.summaries:
            return True
        if self._recorded:
            return bool(len(self.summaries) < self._recorded["summaries"])
        last = self.summaries[-1]
        return (last.record, last.size) != (record, size) or (not last.text and last.model != model)

    def add_summary(self, summary: Summary) -> None:
        self.summaries.append(summary)
        self._record()

    def _record(self) -> None:
        if self._inputs is not None:
            self._inputs[_INPUT] = {
                "window": self.window,
                "overflows": self.overflows,
                "learned": self.learned,
                "summaries": len(self.summaries),
            }
