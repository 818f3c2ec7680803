"""What a request cost, and the most that it could."""

import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from decimal import Decimal
from functools import partial

from genai_prices import calc_price
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from backstay.agent import tokens
from backstay.agent.history import last_response, unanswered_from
from backstay.core import limits
from backstay.core.money import parse_usd

Amount = Decimal | float | str
_Tier = tuple[tuple[str, str], ...]

_MILLION = 1_000_000
_TOOL_PROMPT_TOKENS = 800  # what providers add to explain tools
_LEAST_ANSWER, _LEAST_THINKING = 256, 1_024
_SHORT_ANSWER = 4_096
_ROUGH_TOKENS = 4_000
_ROUGH_SECONDS = 1_800  # some prices change with the time of day
_GIVES_SHORT_ANSWERS = re.compile(r"claude-3-(?!7)|gpt-3|gpt-4(?:$|-)|gpt-4o-2024-05")


@dataclass(frozen=True)
class Price:
    """USD per million tokens. Cached input costs as much as other input, unless you say less."""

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
    declared: Mapping[str, Price]
    _rough: dict[object, Quote | None] = field(default_factory=dict, init=False)

    def of_response(self, model: Model, response: ModelResponse) -> Decimal | None:
        named = [
            m for m in members_of(model) if (response.model_name or "").startswith(m.model_name)
        ]
        model = max(named, key=lambda m: len(m.model_name)) if named else members_of(model)[0]
        if price := self._declared_for(model):
            return price.of(response.usage)
        if response.usage.cost is not None:  # the provider's own figure
            return response.usage.cost
        with suppress(LookupError, ValueError, AssertionError):
            return response.cost().total_price
        return self._of_usage(model, response.usage)

    def quote(self, model: Model, input_tokens: int, settings: ModelSettings) -> Quote | None:
        """Caches expire, so the worst case writes all of the input to one."""
        quotes = []
        for member in members_of(model):
            for tier in _tiers(member, settings):
                usage = RequestUsage(input_tokens=input_tokens)
                base = self._of_usage(member, usage, tier)
                usage.output_tokens = _MILLION
                with_output = self._of_usage(member, usage, tier)
                if base is None or with_output is None:
                    return None
                kept = member.resolve_cache_retention(settings)
                usage.output_tokens, usage.cache_write_tokens = 0, input_tokens
                is_long = kept and kept.total_seconds() > 300
                usage.cache_write_1h_tokens = input_tokens if is_long else 0
                written = self._of_usage(member, usage, tier) or base
                quotes.append(Quote(max(base, written), (with_output - base) / _MILLION))
        return Quote(max(q.base for q in quotes), max(q.per_token for q in quotes))

    def rough_quote(self, model: Model, input_tokens: int, settings: ModelSettings) -> Quote | None:
        """A quote for somewhat more input, which later requests can share. Quoting is slow."""
        rounded = input_tokens + -input_tokens % _ROUGH_TOKENS
        terms = [
            (m.model_id, m.resolve_cache_retention(settings), *_tiers(m, settings))
            for m in members_of(model)
        ]
        key = (*terms, rounded, time.time() // _ROUGH_SECONDS)
        if key not in self._rough:
            self._rough[key] = self.quote(model, rounded, settings)
        return self._rough[key]

    def _declared_for(self, model: Model) -> Price | None:
        return self.declared.get(model.model_id) or self.declared.get(model.model_name)

    def _of_usage(self, model: Model, usage: RequestUsage, tier: _Tier = ()) -> Decimal | None:
        if price := self._declared_for(model):
            return price.of(usage)
        priced = partial(calc_price, usage, model.model_name, price_context=dict(tier))
        if model.base_url:
            with suppress(LookupError, ValueError):
                return priced(provider_api_url=model.base_url).total_price
        provider = None if model.system == "function" else model.system
        with suppress(LookupError, ValueError):
            return priced(provider_id=provider).total_price
        return None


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


def most_input(messages: Sequence[ModelMessage], parameters: ModelRequestParameters) -> int:
    """The provider's last count, and a token for each byte that it has not counted yet."""
    setup = sum(map(tokens.size, tokens.setup_texts(parameters)))
    usage, new = last_response(messages).usage, unanswered_from(messages)
    counted = usage.input_tokens
    # A count far below the size is of some other history, such as one built by hand.
    if counted and counted >= sum(map(tokens.of_message, messages[: new - 1])) // 2:
        return counted + usage.output_tokens + setup + _bytes(messages[new:])
    return setup + _bytes(messages) + _TOOL_PROMPT_TOKENS * bool(parameters.function_tools)


def answer_sizes(
    model: Model, settings: ModelSettings, parameters: ModelRequestParameters
) -> tuple[int, int]:
    """The `max_tokens` that a request should have, and the least that is worth sending it with."""
    explicit = dict(settings).get("anthropic_thinking")
    thinking = explicit.get("budget_tokens", 0) if isinstance(explicit, dict) else 0
    thinking = thinking or _LEAST_THINKING * bool(parameters.thinking)
    usual = min(map(_longest_answer, members_of(model))) + thinking * bool(explicit)
    wanted = settings.get("max_tokens") or usual
    return wanted, min(wanted, thinking + _LEAST_ANSWER)


def _longest_answer(model: Model) -> int:
    """Old and small models refuse a `max_tokens` that others take."""
    is_old = _GIVES_SHORT_ANSWERS.search(model.model_name)
    most = _SHORT_ANSWER if is_old else limits.BUDGETED_OUTPUT_TOKENS
    return min(most, model.context_window // 4) if model.context_window else most


def _bytes(messages: Sequence[ModelMessage]) -> int:
    return sum(
        tokens.PART_TOKENS
        + sum(
            tokens.size(p) if isinstance(p, str) else 3 * tokens.of_media(p)
            for p in tokens.pieces(part)
        )
        for message in messages
        for part in message.parts
    )


def members_of(model: Model) -> list[Model]:
    """The models that may serve a request: one, or those of a `FallbackModel`."""
    while isinstance(model, WrapperModel):
        model = model.wrapped
    members: list[Model] | None = getattr(model, "models", None)
    return [inner for member in members for inner in members_of(member)] if members else [model]
