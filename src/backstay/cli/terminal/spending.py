"""What was spent, in words and as JSON."""

from dataclasses import asdict
from typing import Any

from backstay.core.money import Spend, format_usd


def amount(spend: Spend) -> str:
    if spend.usd is None and spend.priced_usd:
        return f"{format_usd(spend.priced_usd)} + unknown"
    return format_usd(spend.usd)


def describe(spend: Spend) -> str:
    if not spend.unconfirmed_usd:
        return amount(spend)
    unsure = format_usd(spend.unconfirmed_usd)
    return f"{amount(spend)}, of which {unsure} is the worst case of unanswered requests"


def as_fields(spend: Spend) -> dict[str, Any]:
    fields = {"usd": spend.usd, **asdict(spend)}
    return {k: float(v) if k.endswith("usd") and v is not None else v for k, v in fields.items()}
