"""Plain output. Text is made printable here, as most of it comes from models and tools."""

import json
import logging
import sys
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from backstay.core.money import Spend, format_usd
from backstay.core.text import printable

DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def say(text: str) -> None:
    print(printable(text), flush=True)


def complain(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=float))  # amounts of money are `Decimal`s


def print_table(header: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def local_time(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment):%F %T}"


def iso_time(moment: float | None) -> str | None:
    return None if moment is None else datetime.fromtimestamp(moment, UTC).isoformat("T", "seconds")


def format_spend(spend: Spend) -> str:
    """What is known to be spent, and what is unconfirmed beside it."""
    if spend.usd is None and not spend.priced_usd:
        return "unknown"
    unconfirmed = f" + {format_usd(spend.unconfirmed_usd)} unconfirmed"
    more = unconfirmed * bool(spend.unconfirmed_usd) + " + unknown" * (spend.usd is None)
    return format_usd(spend.spent_usd) + more


def spend_fields(spend: Spend) -> dict[str, Any]:
    return {"usd": spend.usd, "spent_usd": spend.spent_usd, **asdict(spend)}


def log_to_terminal(level: int = logging.INFO) -> None:
    """Show a line for each attempt, unless the user's code has set up logging."""

    class Printable(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return printable(super().format(record))

    if not (logger := logging.getLogger("backstay")).hasHandlers():
        logger.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(Printable("%(asctime)s %(message)s", "%F %T"))
        logger.setLevel(level)
