"""What a fold does to the provider's prompt cache."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import CachePoint, ModelMessage, UserPromptPart
from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings

from backstay.capabilities.cost.capability import prices_of
from backstay.runtime import notes
from backstay.runtime.history import last_response

USUAL_REWRITE_PRICE = 12.5
"""The usual price of a cache write (1.25) over a read (0.1), for a model of unknown price."""


def with_cache_on(model: Model, settings: ModelSettings, *, is_folded: bool) -> ModelSettings:
    """The settings with the prompt cache on, unless the user has configured caching."""
    if any("cach" in name for name in (*settings, *(model.settings or ()))):
        return settings
    if is_folded and model.system == "anthropic" and model.profile.get("supports_auto_cache"):
        # Anthropic allows four marks. The outlines need two, so the tools do without their own.
        marks: Any = {"anthropic_cache": True, "anthropic_cache_instructions": True}
        return ModelSettings(**settings, **marks)
    return {**settings, "cache": True}


def rewrite_price(
    ctx: RunContext[Any],
    model: Model,
    settings: ModelSettings | None,
    messages: Sequence[ModelMessage],
) -> float:
    """The price of a token after a fold, over its cached price. At 1, a fold is free."""
    retention, last = model.resolve_cache_retention(settings), last_response(messages)
    if retention and datetime.now(UTC) - last.timestamp.astimezone(UTC) > retention:
        return 1
    prices = prices_of(ctx).cache_prices(model, retention)
    if prices is None or not all(prices):
        return USUAL_REWRITE_PRICE
    read, write = prices
    return round(float(write / read), 1)


def with_cache_points(
    head: list[Any], before: ModelMessage, model: Model, settings: ModelSettings | None
) -> list[Any]:
    """Mark the end of the outlines, so that the next fold finds them still cached.

    The last fold's end is marked again, as Anthropic looks only 20 blocks back from a mark.
    """
    retention = model.resolve_cache_retention(settings)
    if retention is None or model.system != "anthropic":
        return head
    point = CachePoint(ttl="1h" if retention.total_seconds() >= 3600 else "5m")
    ends = [part.content[0] for parts in (before.parts, head) for part in _last_outline(parts)]
    return [
        UserPromptPart([part.content[0], point])
        if notes.kind_of(part) == "outline" and any(part.content[0] is end for end in ends)
        else part
        for part in head
    ]


def _last_outline(parts: Sequence[Any]) -> list[Any]:
    return [part for part in parts if notes.kind_of(part) == "outline"][-1:]
