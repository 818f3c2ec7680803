"""What the attempts at one request have in common.

pydantic-ai keeps a fold only once its request is answered, so each attempt folds the history anew.
A replay knows nothing of the attempts that failed, so where they led is recorded with the answer.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic_ai import RunContext
from pydantic_ai.settings import ModelSettings

from backstay.agent.context.gauge import Reading
from backstay.agent.durable.recorder import Recorder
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
    logged: set[int] = field(default_factory=set)
    _recorder: Recorder | None = None
    _recorded: dict[str, Any] | None = None
    _is_retried: bool = False

    @classmethod
    def begin(cls, ctx: RunContext[Any], window: int) -> "Fitting":
        recorder = recorder_of(ctx)
        recorded = recorder.step_inputs.get(_INPUT) if recorder else None
        fitting = cls(ctx.run_step, window, _recorder=recorder, _recorded=recorded)
        if recorded:
            fitting.window, fitting.overflows = recorded["window"], recorded["overflows"]
            fitting.learned = recorded["learned"]
        return fitting

    @property
    def _is_settled(self) -> bool:
        """Whether the journal is about to answer, and has told us how the request was folded."""
        return bool(self._recorded and self._recorder and not self._recorder.has_answered())

    def turn_to(self, model: str, window: int, attempt: int) -> None:
        self.model, self.is_folded, self._is_retried = model, False, attempt > 1
        if not self._is_settled:
            self.window = min(self.window, window)
        self._record()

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
        return self._is_settled or (may_help and self.overflows < limits.OVERFLOW_FOLDS)

    def narrow(self) -> None:
        """The model has refused what was last sent as too long."""
        if self._is_settled:
            return
        self.overflows += 1
        self.window = min(self.window, self.sent.setup + int(_AFTER_OVERFLOW * self.sent.history))
        self.learned[self.model] = self.window
        self._record()

    def lacks_summary(self, record: str, size: int, model: str) -> bool:
        """Whether to ask for one. Only the last is used, also when the journal gives them."""
        if not self.summaries:
            return True
        if self._recorded and self._is_settled:
            return bool(len(self.summaries) < self._recorded["summaries"])
        last = self.summaries[-1]
        return (last.record, last.size) != (record, size) or (not last.text and last.model != model)

    def add_summary(self, summary: Summary) -> None:
        self.summaries.append(summary)
        self._record()

    def _record(self) -> None:
        if self._recorder and self._is_retried:
            self._recorder.step_inputs[_INPUT] = {
                "window": self.window,
                "overflows": self.overflows,
                "learned": self.learned,
                "summaries": len(self.summaries),
            }
