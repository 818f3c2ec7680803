"""Rows as valid JSON, within a number of rows and of bytes."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from typing import Any

from backstay.core.text import well_formed
from backstay.toolsets.sql.statements import Refused

_NOTE_BYTES = 250  # kept free for the counts and the note of a cut
_CUT = "…[cut]"


@dataclass
class Rows:
    columns: Sequence[str]
    rows: Iterable[Sequence[Any]]
    """The rows, which are fetched lazily."""
    affected: int | None = None


def to_json(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return well_formed(text)


def render(result: Rows, max_rows: int, max_bytes: int) -> dict[str, Any]:
    kept: list[list[Any]] = []
    room = max_bytes - _size(list(result.columns)) - _NOTE_BYTES
    cut = None
    for fetched in result.rows:
        if len(kept) == max_rows:
            cut = f"There are more rows than these {max_rows}. Filter, aggregate or use OFFSET."
            break
        row = [_plain(value, max_bytes) for value in fetched]
        if (size := _size(row) + 1) > room:
            cut = f"The result was cut at {max_bytes} bytes. Select fewer rows or shorter values."
            kept = kept or _shortened(row, room)
            break
        kept.append(row)
        room -= size
    answer: dict[str, Any] = {"columns": list(result.columns), "rows": kept, "row_count": len(kept)}
    if result.affected is not None:
        answer["rows_affected"] = result.affected
    answer |= {"truncated": True, "note": cut} if cut else {}
    if _size(answer) > max_bytes:
        raise Refused(f"The column names alone are over {max_bytes} bytes. Select fewer columns.")
    return answer


def listing(
    head: Mapping[str, Any], key: str, items: Sequence[Any], most: int, max_bytes: int
) -> str:
    """Return the JSON of `head`, with as many of `items` under `key` as fit."""
    room, kept = max_bytes - _size(head) - _NOTE_BYTES, []
    for item in items[:most]:
        if (room := room - _size(item) - 1) < 0:
            break
        kept.append(item)
    note = f"These are {len(kept)} of {len(items)} {key}. Find others with name_contains."
    cut = {"truncated": True, "note": note} if len(kept) < len(items) else {}
    return to_json({**head, key: kept, **cut})


def _plain(value: Any, most: int) -> Any:
    """Convert a value to JSON data. Text and bytes are cut at `most`, as no more can be shown."""
    match value:
        case None | bool() | int():
            return value
        case str():
            return value[:most]
        case float():
            return value if math.isfinite(value) else json.dumps(value)
        case Decimal():
            return format(value, "f")
        case bytes() | bytearray() | memoryview():
            return "\\x" + value[:most].hex()
        case date() | time():
            return value.isoformat()
        case Mapping():
            return {str(key): _plain(item, most) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item, most) for item in value]
    return str(value)


def _shortened(row: list[Any], room: int) -> list[list[Any]]:
    """Cut a row's long values to fit `room`. Return no row if that is not enough."""
    texts = [value if isinstance(value, str) else to_json(value) for value in row]
    width = room
    while (width := width * 3 // 4) >= 32:  # so that no number or date is cut
        short = [
            text[:width] + _CUT if len(text) > width else value
            for value, text in zip(row, texts, strict=True)
        ]
        if _size(short) <= room:
            return [short]
    return []


def _size(value: object) -> int:
    return len(to_json(value).encode())
