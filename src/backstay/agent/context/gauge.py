"""Measuring a context, and deciding whether folding it would pay."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from pydantic_ai.messages import ModelMessage, ModelResponse, SystemPromptPart
from pydantic_ai.models import ModelRequestParameters

from backstay.agent import tokens
from backstay.agent.context import outlines
from backstay.agent.history import last_response, unanswered_from

# Writing a token to the cache costs 1.25 times its price, and reading it 0.1 times.
_REWRITE_IN_READS = (1.25 - 0.1) / 0.1
_LEAST_SAVING = 12_000
_MOST_OLD_STEPS = 100  # however small they are, pydantic-ai's time per step grows with them


@dataclass(frozen=True)
class Reading:
    setup: int
    """Tokens of instructions and tool definitions."""
    history: int
    scale: float
    """The provider's count over our estimate."""

    @property
    def total(self) -> int:
        return self.setup + self.history


class Gauge:
    """Remembers its estimates, so that each step costs only what is new."""

    def __init__(self) -> None:
        self._sizes: dict[int, tuple[object, int]] = {}

    def read(self, messages: Sequence[ModelMessage], parameters: ModelRequestParameters) -> Reading:
        system = sum(self._size(p) for p in messages[0].parts if isinstance(p, SystemPromptPart))
        setup = tokens.of_setup(parameters) + system
        sizes = [sum(map(self._size, message.parts)) for message in messages]
        estimate = sum(sizes) - system
        counted = last_response(messages).usage.input_tokens
        if not counted:
            return Reading(setup, estimate, 1.0)
        new = sum(sizes[unanswered_from(messages) - 1 :])
        scale = counted / max(1, setup + estimate - new)
        if scale < 0.5:  # not a count of this history
            return Reading(setup, estimate, 1.0)
        scale = min(scale, 4)
        total = counted + int(new * max(1, scale))
        setup = int(setup * min(scale, 1))
        return Reading(setup, total - setup, max(scale, (total - setup) / max(1, estimate)))

    def is_worth_folding(self, messages: Sequence[ModelMessage], keep: int) -> bool:
        """Whether carrying the old steps has by now cost as much as rewriting the cache would.

        With no knowledge of how long the run will last, that is the best time to pay for it.
        """
        starts = [at for at, message in enumerate(messages) if isinstance(message, ModelResponse)]
        if len(starts) <= keep or _has_opaque_summary(messages[0]):
            return False
        steps = [
            sum(
                self._size(p)
                for m in messages[start:end]
                for p in m.parts
                if not outlines.stays(p, m)
            )
            for start, end in pairwise([*starts, len(messages)])
        ]
        savings = [size - outlines.LINE_TOKENS for size in steps[:-keep]]
        carried = sum(saving * age for age, saving in enumerate(reversed(savings), start=1))
        rewritten = sum(steps[-keep:]) + outlines.LINE_TOKENS * len(savings)
        pays = sum(savings) >= _LEAST_SAVING and carried >= _REWRITE_IN_READS * rewritten
        return pays or len(savings) >= _MOST_OLD_STEPS

    def _size(self, part: object) -> int:
        if id(part) not in self._sizes:
            self._sizes[id(part)] = part, tokens.of_part(part)  # held, so that its id stays its own
        return self._sizes[id(part)][1]


def _has_opaque_summary(message: ModelMessage) -> bool:
    """A provider's encrypted compaction, which a rewrite of ours would drop."""
    return any(getattr(part, "encrypted_content", None) for part in message.parts)
