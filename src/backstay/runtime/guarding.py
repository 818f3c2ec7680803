"""What the rest of an agent may ask of `Redact`, which is in `backstay.guards`."""

from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability

from backstay.core.masking import Masker, combined
from backstay.runtime.stack import find


class Masking(AbstractCapability[Any]):
    masker: Masker


def masker_of(ctx: RunContext[Any]) -> Masker:
    """What this run masks. Without `Redact`, that is nothing."""
    return masker_in(ctx.root_capability)


def masker_in(*roots: AbstractCapability[Any] | None) -> Masker:
    return combined(*(found.masker for root in roots for found in find(root, Masking)))
