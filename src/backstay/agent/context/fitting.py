"""What the attempts at one request have in common.

pydantic-ai keeps a fold only once its request is answered, so each attempt folds the history anew.
All must come to the same result, and so must a replay, which knows nothing of those that failed.
"""

from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.settings import ModelSettings

from backstay.agent.context.gauge import Reading
from backstay.agent.durable.scope import is_replayed, step_input
from backstay.core.errors import ContextOverflow

_USABLE = 0.9  # of the window; the rest is for the answer, and for errors of the estimate
_LEAST_ROOM = 0.05
_AFTER_OVERFLOW = 0.7


@dataclass
class Fitting:
    window: int
    """The smallest of the models that were tried, or less after an overflow."""
    model: str = ""
    sent: Reading = field(default_factory=lambda: Reading(0, 0, 1.0))
    is_folded: bool = False
    overflows: int = 0
    learned: dict[str, int] = field(default_factory=dict)
    summaries: dict[tuple[str, int], str] = field(default_factory=dict)
    logged: set[int] = field(default_factory=set)

    async def turn_to(self, ctx: RunContext[Any], model: str, window: int) -> None:
        """Begin an attempt, which may be at a fallback model that replay never comes to."""

        async def smaller() -> int:
            return window

        self.model, self.is_folded = model, False
        if window < self.window or is_replayed(ctx):
            recorded = await step_input(ctx, "window", smaller)
            self.window = min(self.window, window, recorded or window)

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

    def narrow(self) -> None:
        """The model has refused what was last sent as too long."""
        self.overflows += 1
        self.window = min(self.window, self.sent.setup + int(_AFTER_OVERFLOW * self.sent.history))
        self.learned[self.model] = self.window
