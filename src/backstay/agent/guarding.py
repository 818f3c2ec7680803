"""What the rest of an agent may ask of its guards, which are in `backstay.guards`."""

from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability

from backstay.agent.stack import find
from backstay.core.masking import Masker, Several


class Guard(AbstractCapability[Any]):
    """A capability that sub-agents inherit."""

    def for_child(self) -> "Guard | None":
        return self

    def get_masker(self) -> Masker | None:
        return None


def inherited(ctx: RunContext[Any]) -> list[AbstractCapability[Any]]:
    """The guards to give to a sub-agent of this run."""
    guards = (guard.for_child() for guard in find(ctx.root_capability, Guard))
    return [guard for guard in guards if guard is not None]


def masker_of(ctx: RunContext[Any]) -> Masker:
    """What this run masks. Without `Redact`, that is nothing."""
    return masker_in(ctx.root_capability)


def masker_in(*roots: AbstractCapability[Any] | None) -> Masker:
    guards = (guard for root in roots for guard in find(root, Guard))
    maskers = [masker for guard in guards if (masker := guard.get_masker())]
    return Several(maskers) if len(maskers) > 1 else maskers[0] if maskers else Masker()
