"""Measuring a context, and deciding whether folding it would pay."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from pydantic_ai.messages import ModelMessage, ModelResponse, SystemPromptPart, ThinkingPart
from pydantic_ai.models import ModelRequestParameters

from backstay.capabilities.context import outlines
from backstay.capabilities.context.working_set import HistoryStep, WorkingSet
from backstay.runtime import tokens
from backstay.runtime.history import last_response, unanswered_from

_LEAST_SAVING = 10_000
_MOST_OLD_STEPS = 100  # however small they are, pydantic-ai's time per step grows with them
_LEAST_WINDOW = 2_048
_LEAST_GROWTH = 256
_REPEATS = re.compile(r"(.{1,4}?)\1{3,}")


@dataclass(frozen=True)
class TokenCount:
    """The size of a request, in the provider's tokens as far as they are known."""

    setup: int
    """Tokens of instructions and tool definitions."""
    history: int
    scale: float
    """The provider's count over our estimate."""

    @property
    def total(self) -> int:
        return self.setup + self.history


class TokenCounter:
    """Counts a history's tokens. It caches estimates, so each step measures only what is new."""

    def __init__(self) -> None:
        self._sizes: dict[int, tuple[object, int]] = {}
        self._steps: dict[int, HistoryStep] = {}

    def read(
        self, messages: Sequence[ModelMessage], parameters: ModelRequestParameters
    ) -> TokenCount:
        system = sum(self._size(p) for p in messages[0].parts if isinstance(p, SystemPromptPart))
        setup = tokens.of_setup(parameters) + system
        sizes = [sum(map(self._size, message.parts)) for message in messages]
        estimate = sum(sizes) - system
        counted = last_response(messages).usage.input_tokens
        if not counted:
            return TokenCount(setup, estimate, 1.0)
        new = sum(sizes[unanswered_from(messages) - 1 :])
        scale = counted / max(1, setup + estimate - new)
        if scale < 0.5:  # not a count of this history
            return TokenCount(setup, estimate, 1.0)
        scale = min(scale, 4)
        total = counted + int(new * max(1, scale))
        setup = int(setup * min(scale, 1))
        return TokenCount(setup, total - setup, max(scale, (total - setup) / max(1, estimate)))

    def steps(self, messages: Sequence[ModelMessage]) -> list[HistoryStep]:
        starts = [at for at, message in enumerate(messages) if isinstance(message, ModelResponse)]
        steps = []
        for start, end in pairwise([*starts, len(messages)]):
            step = self._steps.get(id(messages[start])) or HistoryStep.of(messages[start:end])
            if end < len(messages):  # the newest can still change
                self._steps[id(step.response)] = step
            steps.append(step)
        return steps

    def truncation(
        self,
        messages: Sequence[ModelMessage],
        parameters: ModelRequestParameters,
        response: ModelResponse,
        *,
        has_grown: bool,
    ) -> int | None:
        """The size that a request had, if the server has silently read only a part of it."""
        counted, before = response.usage.input_tokens, last_response(messages).usage.input_tokens
        if counted < _LEAST_WINDOW - 16 or has_opaque_summary(response):
            return None
        is_round = abs(counted - 2 ** round(math.log2(counted))) <= 16  # as windows are
        setup = tokens.of_setup(parameters)
        estimate = setup + sum(self._size(part) for m in messages for part in m.parts)
        is_flat = has_grown and _is_flat(messages, counted)
        if counted >= (estimate if is_round or is_flat else estimate // 2):
            return None
        start = unanswered_from(messages)
        new = _fewest_tokens(messages[start:])
        least = setup + _fewest_tokens(messages[:start]) + new
        is_credible = before >= (least - new) // 2  # some servers count only what was not cached
        if is_flat and is_credible and counted < least:
            return least
        if is_round:
            expected = max(
                least // 2, before + new // 2 if is_credible and before < estimate else 0
            )
            return least if counted < 0.9 * expected else None
        has_shrunk = is_credible and before != counted and before // 2 <= counted < least // 2
        return least if has_shrunk else None

    def _size(self, part: object) -> int:
        if id(part) not in self._sizes:
            self._sizes[id(part)] = part, tokens.of_part(part)  # kept, so its id is not reused
        return self._sizes[id(part)][1]


def is_worth_folding(working_set: WorkingSet, keep: int, rewrite_price: float) -> bool:
    """Whether carrying the old steps has by now cost as much as rewriting the cache would.

    With no knowledge of how long the run will last, that is the best time to pay for it.
    `rewrite_price` is what a token costs after a fold, in the price of reading it from the cache.
    """
    kept = working_set.survivors(keep)
    old = [step for step in working_set.steps if step not in kept]
    savings = {step: step.size - outlines.LINE_TOKENS for step in old}
    carried = sum(
        saving * min(working_set.ages[step] - keep + 1, working_set.new)
        for step, saving in savings.items()
    )
    rewritten = sum(step.size for step in kept) + outlines.LINE_TOKENS * len(old)
    pays = sum(savings.values()) >= _LEAST_SAVING and carried >= (rewrite_price - 1) * rewritten
    return pays or len(old) >= _MOST_OLD_STEPS


def may_be_worth_folding(steps: Sequence[HistoryStep], keep: int) -> bool:
    """A cheap first test for `is_worth_folding`, which most steps fail."""
    old = steps[:-keep]
    return len(old) >= _MOST_OLD_STEPS or sum(step.size for step in old) >= _LEAST_SAVING


def _is_flat(messages: Sequence[ModelMessage], counted: int) -> bool:
    """Whether the server's count has stood still while the requests grew."""
    start = len(messages)
    for at in reversed(range(len(messages))):
        if isinstance(message := messages[at], ModelResponse):
            if abs(message.usage.input_tokens - counted) > 16:
                break
            start = at
    # It may also count only what was not cached, and the steps be of one size.
    new = sum(map(tokens.of_message, messages[unanswered_from(messages) - 1 :]))
    return _fewest_tokens(messages[start:]) >= _LEAST_GROWTH and not 2 / 3 < new / counted < 1.5


def _fewest_tokens(messages: Sequence[ModelMessage]) -> int:
    """A lower bound on tokens: without repeated text, or thinking that a provider may drop."""
    parts = (p for m in messages for p in m.parts if not isinstance(p, ThinkingPart))
    texts = (piece for part in parts for piece in tokens.pieces(part) if isinstance(piece, str))
    return sum(len(_REPEATS.sub(r"\1", text)) for text in texts) // 4


def has_opaque_summary(message: ModelMessage) -> bool:
    """Whether the message has a provider's encrypted compaction, which a fold would drop."""
    return any(getattr(part, "encrypted_content", None) for part in message.parts)
