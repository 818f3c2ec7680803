"""What was spent, in words and as JSON."""

from dataclasses import asdict
from typing import Any

from backstay.core.money import Spend, format_usd


def amount(spend: Spend) -> str:
    """What is known to be spent, and what is unconfirmed beside it."""
    if spend.usd is None and not spend.priced_usd:
        return "unknown"
    unconfirmed = f" + {format_usd(spend.unconfirmed_usd)} unconfirmed"
    more = unconfirmed * bool(spend.unconfirmed_usd) + " + unknown" * (spend.usd is None)
    return format_usd(spend.spent_usd) + more


def as_fields(spend: Spend) -> dict[str, Any]:
    fields = {"usd": spend.usd, "spent_usd": spend.spent_usd, **asdict(spend)}
    return {k: float(v) if k.endswith("usd") and v is not None else v for k, v in fields.items()}
