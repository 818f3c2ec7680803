"""Plain output. Text is made printable here, as most of it comes from models and tools."""

import json
import sys
from datetime import UTC, datetime

from backstay.core.text import printable

DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def say(text: str) -> None:
    print(printable(text), flush=True)


def complain(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def local_time(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment):%F %T}"


def iso_time(moment: float | None) -> str | None:
    return None if moment is None else datetime.fromtimestamp(moment, UTC).isoformat("T", "seconds")
