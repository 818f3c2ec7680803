"""What a request cost, and the most that it could."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from datetime import timedelta
from decimal import Decimal
from functools import lru_cache, partial

from genai_prices import calc_price
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from backstay.core.money import parse_usd
from backstay.runtime.models import member_for, members_of

Amount = Decimal | float | str
_Tier = tuple[tuple[str, str], ...]

_BATCH: _Tier = (("processing", "batch"),)
_MILLION = 1_000_000
_ROUND_TOKENS = 4_000
_QUOTE_SECONDS = 1_800  # some prices change with the time of day


@dataclass(frozen=True)
class Price:
    """USD per million tokens. Cached input costs as much as other input, unless you say less.

    A request through a batch API costs half of it.
    """

    input: Amount
    output: Amount
    cache_read: Amount | None = None
    cache_write: Amount | None = None
    cache_write_1h: Amount | None = None

    def __post_init__(self) -> None:
        for rate in fields(self):
            self._rate(rate.name)

    def of(self, usage: RequestUsage) -> Decimal:
        counts = {
            "input": usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens,
            "output": usage.output_tokens,
            "cache_read": usage.cache_read_tokens,
            "cache_write": usage.cache_write_tokens - usage.cache_write_1h_tokens,
            "cache_write_1h": usage.cache_write_1h_tokens,
        }
        return sum((self._rate(name) * n for name, n in counts.items()), Decimal(0)) / _MILLION

    def _rate(self, name: str) -> Decimal:
        if (rate := getattr(self, name)) is None:
            return self._rate("cache_write" if name == "cache_write_1h" else "input")
        return parse_usd(rate, f"The {name} price")


@dataclass(frozen=True)
class Quote:
    """The worst case of a request: `base`, and `per_token` for each token of the answer."""

    base: Decimal
    per_token: Decimal

    def at(self, output_tokens: int) -> Decimal:
        return self.base + self.per_token * output_tokens


@dataclass(frozen=True)
class PriceList:
    """Prices requests, from declared prices or else from list prices."""

    declared: Mapping[str, Price]
    output_limits: dict[str, int] = field(default_factory=dict, init=False)
    """By model, the `max_tokens` that a refusal has shown to be its limit."""
    _cache_prices: dict[object, tuple[Decimal, Decimal] | None] = field(
        default_factory=dict, init=False
    )

    def of_response(self, model: Model, response: ModelResponse) -> Decimal | None:
        model = member_for(model, response)
        if self._declared_for(model):
            is_batched = _BATCH[0] in (response.provider_details or {}).items()
            return self._of_usage(model, response.usage, _BATCH * is_batched)
        if response.usage.cost is not None:  # the provider's own figure
            return response.usage.cost
        with suppress(LookupError, ValueError, AssertionError):
            return response.cost().total_price
        return self._of_usage(model, response.usage)

    def of_usage(self, model: Model, usage: RequestUsage) -> Decimal | None:
        """What the dearest of the models that may serve a request would charge for this."""
        costs = [self._of_usage(member, usage) for member in members_of(model)]
        return max((cost for cost in costs if cost is not None), default=None)

    def cache_prices(self, model: Model, kept: timedelta | None) -> tuple[Decimal, Decimal] | None:
        """What some tokens cost to read from the cache, and to write to one that lasts so long."""
        model, some = members_of(model)[0], _ROUND_TOKENS
        if (key := (model.model_id, kept)) not in self._cache_prices:
            read = self._of_usage(model, RequestUsage(input_tokens=some, cache_read_tokens=some))
            write = self._of_usage(model, _written(some, kept))
            self._cache_prices[key] = None if read is None or write is None else (read, write)
        return self._cache_prices[key]

    def quote(
        self, model: Model, input_tokens: int, settings: ModelSettings, *, is_batched: bool = False
    ) -> Quote | None:
        """The worst case of a request. Pricing is slow, so it is derived from round sizes."""
        members, now = members_of(model), time.time() // _QUOTE_SECONDS
        terms = [
            (m.model_id, m.base_url, self._declared_for(m), m.resolve_cache_retention(settings))
            for m in members
        ]
        tiers = (frozenset(_tiers(member, settings)) for member in members)
        known = _quotes((*terms, *tiers, is_batched, now))
        spare = -input_tokens % _ROUND_TOKENS
        sizes = 0, _ROUND_TOKENS, input_tokens + spare
        for size in {*sizes} - known.keys():
            known[size] = self._quote(model, size, settings, is_batched)
        empty, small, rounded = map(known.get, sizes)
        if not (empty and small and rounded):
            return None
        # A long request's tokens cost no less than a short one's, so this is never too low.
        saved = (small.base - empty.base) * spare / _ROUND_TOKENS
        return Quote(rounded.base - saved, rounded.per_token)

    def _quote(
        self, model: Model, input_tokens: int, settings: ModelSettings, is_batched: bool
    ) -> Quote | None:
        """The worst case at one size: all input is written to the cache, since caches expire."""
        quotes = []
        for member in members_of(model):
            for tier in {_BATCH} if is_batched else _tiers(member, settings):
                usage = RequestUsage(input_tokens=input_tokens)
                base = self._of_usage(member, usage, tier)
                usage.output_tokens = _MILLION
                with_output = self._of_usage(member, usage, tier)
                if base is None or with_output is None:
                    return None
                kept = member.resolve_cache_retention(settings)
                written = self._of_usage(member, _written(input_tokens, kept), tier) or base
                quotes.append(Quote(max(base, written), (with_output - base) / _MILLION))
        return Quote(max(q.base for q in quotes), max(q.per_token for q in quotes))

    def _declared_for(self, model: Model) -> Price | None:
        return self.declared.get(model.model_id) or self.declared.get(model.model_name)

    def _of_usage(self, model: Model, usage: RequestUsage, tier: _Tier = ()) -> Decimal | None:
        if price := self._declared_for(model):
            return price.of(usage) / (2 if tier == _BATCH else 1)
        priced = partial(calc_price, usage, model.model_name, price_context=dict(tier))
        if model.base_url:
            with suppress(LookupError, ValueError):
                return priced(provider_api_url=model.base_url).total_price
        provider = None if model.system == "function" else model.system
        with suppress(LookupError, ValueError):
            return priced(provider_id=provider).total_price
        return None


@lru_cache(maxsize=100)
def _quotes(terms: object) -> dict[int, Quote | None]:
    """The quotes under these terms, by size. All runs share them, since each takes milliseconds."""
    return {}


def _written(count: int, kept: timedelta | None) -> RequestUsage:
    """Input that is all written to the cache."""
    is_long = kept is not None and kept.total_seconds() > 300
    return RequestUsage(
        input_tokens=count, cache_write_tokens=count, cache_write_1h_tokens=count * is_long
    )


def _tiers(model: Model, settings: ModelSettings) -> set[_Tier]:
    """The standard tier, to which any request may fall back, and those that the settings name."""
    given = {**(model.settings or {}), **settings}
    asked = (
        (term, str(value))
        for name, value in given.items()
        for term in ("service_tier", "speed")
        if name.endswith(term)
    )
    return {(), *((pair,) for pair in asked)}
