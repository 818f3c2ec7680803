"""Fitting one request into the window, over all the attempts at it.

pydantic-ai keeps a fold only once its request is answered, so each attempt folds the history anew.
Replay skips the attempts that failed, so the window they ended with is recorded with the answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic_ai import RunContext
from pydantic_ai.messages import CompactionPart, ModelMessage
from pydantic_ai.settings import ModelSettings

from backstay.capabilities.context.token_counter import TokenCount
from backstay.core import limits
from backstay.core.errors import ContextOverflow
from backstay.runtime import model_errors
from backstay.runtime.journal import Journal
from backstay.runtime.run import Run
from backstay.runtime.window import usable

_LEAST_ROOM = 0.05
_AFTER_OVERFLOW, _AFTER_GUESS = 0.7, 0.4
_LEAST_TO_SHORTEN = 1_000
_SUSPECTED = "?"
_INPUT = "fitting"


class Summary(NamedTuple):
    """A summary that an attempt asked for, and what it was made from."""

    record: str
    size: int
    model: str
    text: str


class Fold(NamedTuple):
    """The folded history that an attempt sent."""

    preface: CompactionPart
    messages: list[ModelMessage]
    size: TokenCount


@dataclass
class WindowFit:
    """The window of one step's request, which shrinks after each overflow."""

    step: int
    window: int
    """The smallest window of the models that were tried, or less after an overflow."""
    model: str = ""
    sent: TokenCount = field(default_factory=lambda: TokenCount(0, 0, 1.0))
    is_changed: bool = False
    """Whether this attempt differs from the one that was refused."""
    overflows: int = 0
    learned: dict[str, int] = field(default_factory=dict)
    """By model, the windows that this and earlier overflows have shown."""
    summaries: list[Summary] = field(default_factory=list)
    folds: list[Fold] = field(default_factory=list)
    _was_suspected: bool = False
    _unguessed: tuple[int, dict[str, int]] | None = None
    """`window` and `learned` as they were before the first guess."""
    _recorded: dict[str, Any] | None = None
    """On replay, the window that the attempts at this request ended with, if there were several."""
    _journal: Journal | None = None
    """Set on a retry, whose window is recorded with the answer."""

    def begin_attempt(self, ctx: RunContext[Any], model: str, window: int, attempt: int) -> None:
        """Begin an attempt. It may be at a fallback model, which replay never reaches."""
        journal = Run.of(ctx).journal
        self.model = model
        self._recorded = recorded = journal.replayed_input(_INPUT)
        if recorded:
            self.window, self.overflows = recorded["window"], recorded["overflows"]
            self.learned = recorded["learned"]
        else:
            self.window = min(self.window, window)
        self._journal = journal if attempt > 1 else None
        self._record()

    def fold_in(self, history: Sequence[ModelMessage]) -> Fold | None:
        """The fold of an earlier attempt that `history` starts with. A stream keeps its fold."""
        found = (f for f in self.folds if any(part is f.preface for part in history[0].parts))
        return next(found, None)

    def room(self, settings: ModelSettings | None) -> int:
        """How many tokens the history may take."""
        window, setup = self.window, self.sent.setup
        answer = min((settings or {}).get("max_tokens", 0), window // 4)
        room = min(usable(window), window - answer) - setup
        if room < _LEAST_ROOM * window and not self.overflows:
            raise ContextOverflow(
                f"Instructions and tool definitions take about {setup:,} tokens, which "
                f"leaves no room in a window of {window:,}. Shorten them, or use a larger window."
            )
        return room

    def answer_room(self) -> int:
        """The `max_tokens` that the window has left, with a margin for the estimate."""
        left = self.window - self.sent.total - self.window // 20
        return max(left, limits.LEAST_ANSWER_TOKENS)

    def narrow(self, error: Exception, accepted: int, *, is_final: bool) -> bool:
        """Shrink the window if that may cure this error. Returns whether to try again.

        `accepted` is the size of the last request that the provider took. An error that does not
        name the size as its cause is taken for an overflow only if it `is_final`.
        """
        is_sure = model_errors.is_overflow(error)
        if self._recorded or not (is_sure or is_final):
            return is_sure
        may_last = model_errors.may_be_window(error)
        guesses = limits.GUESSED_OVERFLOWS if may_last else accepted < self.sent.total
        can_shrink = self.is_changed or not self.overflows
        if can_shrink and is_sure and self.overflows < limits.OVERFLOW_FOLDS:
            self._learn(model_errors.stated_window(error))
        elif (
            can_shrink
            and model_errors.may_be_size(error)
            and self.overflows < guesses
            and self.sent.history > _LEAST_TO_SHORTEN
        ):
            self._guess(accepted, may_last=may_last)
        else:  # the guesses were wrong, so a fallback model gets the whole history
            self.window, self.learned = self._unguessed or (self.window, self.learned)
            return False
        self.overflows += 1
        self._record()
        return True

    def shorten(self) -> None:
        """Make this one request smaller, since the last one left no room for an answer."""
        if not self._recorded and self.sent.history > _LEAST_TO_SHORTEN:
            self._guess(0, may_last=False)
            self.overflows += 1

    def _learn(self, stated: int | None) -> None:
        # A window that the server names may be news, even with nothing to fold: for `max_tokens`.
        self.is_changed = stated is not None and stated < self.window
        smaller = self.sent.setup + int(_AFTER_OVERFLOW * self.sent.history)
        self.window = min(self.window, stated if stated and self.is_changed else smaller)
        is_near = stated is not None and (self.is_changed or stated <= 2 * self.sent.total)
        self.learned[self.model] = stated if stated and is_near else self.window

    def _guess(self, accepted: int, *, may_last: bool) -> None:
        """Shrink the window on suspicion. Only a second guess is remembered as a limit."""
        self._unguessed = self._unguessed or (self.window, dict(self.learned))
        has_grown = not self.overflows and accepted < self.sent.total
        smaller = self.sent.setup + int(_AFTER_GUESS * self.sent.history)
        self.window = min(self.window, max(smaller, accepted * has_grown))
        self.is_changed = False
        if not self.overflows:
            self._was_suspected = _SUSPECTED + self.model in self.learned
        if may_last:
            key = self.model if self._was_suspected else _SUSPECTED + self.model
            self.learned[key] = self.window

    def lacks_summary(self, record: str, size: int, model: str) -> bool:
        """Whether to ask for a summary. Replay asks as often as the run did, and uses the last."""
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
        if self._journal:
            reached = {"window": self.window, "overflows": self.overflows, "learned": self.learned}
            self._journal.set_input(_INPUT, {**reached, "summaries": len(self.summaries)})
