"""Amounts of money, and what was spent."""

from collections.abc import Iterable
from dataclasses import dataclass
from decimal import ROUND_CEILING, Decimal, InvalidOperation

from backstay.core import limits

UNITS_PER_USD = 10**10


def parse_usd(value: object, name: str) -> Decimal:
    try:
        amount = Decimal(str(value).removeprefix("$"))
        if amount > limits.AMOUNT_USD:
            raise ValueError(f"{name} is over the limit of ${limits.AMOUNT_USD:,}.")
        if amount >= 0:
            return amount
    except InvalidOperation:
        pass
    raise ValueError(f"{name} must be an amount in USD, such as 2.50, not {value!r}.")


def to_units(usd: Decimal) -> int:
    return int((usd * UNITS_PER_USD).to_integral_value(ROUND_CEILING))


def to_usd(units: int) -> Decimal:
    return Decimal(units) / UNITS_PER_USD


def format_usd(usd: Decimal | None) -> str:
    if usd is None:
        return "unknown"
    return f"${usd:,.4f}" if 0 < abs(usd) < 1 else f"${usd:,.2f}"


@dataclass(frozen=True)
class Spend:
    """The cost of one request or of many. Input tokens include the cached ones."""

    requests: int = 0
    unpriced_requests: int = 0
    priced_usd: Decimal = Decimal(0)
    unconfirmed_usd: Decimal = Decimal(0)
    """The part that is held for requests that are in flight, or that never came back."""
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def usd(self) -> Decimal | None:
        """The cost, or None if any request was to a model with no known price."""
        return None if self.unpriced_requests else self.priced_usd

    @property
    def spent_usd(self) -> Decimal:
        """What is known to be spent: without what is unconfirmed or has no known price."""
        return self.priced_usd - self.unconfirmed_usd

    @classmethod
    def total(cls, spends: Iterable["Spend"]) -> "Spend":
        rows = [tuple(vars(spend).values()) for spend in (cls(), *spends)]
        return cls(*(sum(column[1:], column[0]) for column in zip(*rows, strict=True)))
