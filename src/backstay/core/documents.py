"""JSON documents: their one text form, and three-way merges by field."""

import json
from collections import Counter
from contextlib import suppress
from typing import Any

from backstay.core.hunks import Lines, lines_of
from backstay.core.merging import Clash, both_ways, merge, merge_lines
from backstay.core.text import one_line

_ABSENT = object()

Winner = int | None
"""Whose value a clash takes: 0 for ours, 1 for theirs. With None, it raises `Clash`."""


def render(value: object) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n"


def fingerprint(value: object) -> bytes:
    """A comparison key for a JSON value. Python's own `==` takes 1 for True."""
    return b"" if value is _ABSENT else json.dumps(value, sort_keys=True).encode()


def repeated_field(text: str) -> str | None:
    """A name that an object in this JSON has twice. A parser would drop one of its values."""
    repeated: list[str] = []

    def note(fields: list[tuple[str, object]]) -> None:
        repeated.extend(name for name, n in Counter(name for name, _ in fields).items() if n > 1)

    with suppress(ValueError, RecursionError):
        json.loads(text, object_pairs_hook=note)
    return next(iter(repeated), None)


def merge_values(base: Any, ours: Any, theirs: Any, at: str = "", winner: Winner = None) -> Any:
    """Merge both sides' changes to a JSON value. Raises `Clash`, naming the field."""
    was, mine, other = map(fingerprint, (base, ours, theirs))
    if mine in (was, other):
        return theirs
    if other == was:
        return ours
    sides = base, ours, theirs
    if all(isinstance(side, dict) for side in sides):
        return _merge_fields(base, ours, theirs, at, winner)
    if all(isinstance(side, list) for side in sides):
        return _merge_items(base, ours, theirs, at, winner)
    if all(isinstance(side, str) for side in sides):
        try:
            return merge(base.encode(), ours.encode(), theirs.encode()).decode()
        except Clash:
            if winner is not None:
                return b"".join(_won(winner, *(lines_of(s.encode()) for s in sides))).decode()
    if winner is None:
        raise _clash(at)
    return (ours, theirs)[winner]


def _merge_fields(
    base: dict[str, Any], ours: dict[str, Any], theirs: dict[str, Any], at: str, winner: Winner
) -> dict[str, Any]:
    merged = {
        name: merge_values(
            base.get(name, _ABSENT),
            ours.get(name, _ABSENT),
            theirs.get(name, _ABSENT),
            f"{at}.{name}",
            winner,
        )
        for name in theirs | ours
    }
    return {name: value for name, value in merged.items() if value is not _ABSENT}


def _merge_items(
    base: list[Any], ours: list[Any], theirs: list[Any], at: str, winner: Winner
) -> list[Any]:
    """Merge lists. Items are matched by `id`, or else by value, and never by position."""
    was, mine, other = _by_id(base), _by_id(ours), _by_id(theirs)
    if was is None or mine is None or other is None:
        known = {fingerprint(item): item for item in [*base, *ours, *theirs]}
        before, left, right = (list(map(fingerprint, side)) for side in (base, ours, theirs))
        return [known[key] for key in _merge_order(before, left, right, at, winner)]
    items = _merge_fields(was, mine, other, at, winner)
    before, left, right = ([key.encode() for key in side] for side in (was, mine, other))
    order = [key.decode() for key in _merge_order(before, left, right, at, winner)]
    if sorted(order) != sorted(items):
        if winner is None:
            raise _clash(at)
        order = [key for key in (mine, other)[winner] | items if key in items]
    return [items[key] for key in order]


def _by_id(items: list[Any]) -> dict[str, Any] | None:
    if not all(isinstance(item, dict) and item.get("id") is not None for item in items):
        return None
    named = {fingerprint(item["id"]).decode(): item for item in items}
    return named if len(named) == len(items) else None


def _merge_order(base: Lines, ours: Lines, theirs: Lines, at: str, winner: Winner) -> Lines:
    with suppress(Clash):
        merged = merge_lines(base, ours, theirs, keep_both=True)
        # A move is a removal and an insertion, so it could double an item or bring one back.
        was, mine, other, now = map(Counter, (base, ours, theirs, merged))
        unique = (key for key in was if max(was[key], mine[key], other[key]) == 1)
        if all(now[key] == min(mine[key], other[key]) for key in unique):
            return merged
        if winner is not None:
            return (ours, theirs)[winner]
    if winner is None:
        raise _clash(at)
    return _won(winner, base, ours, theirs)


def _won(winner: int, *sides: Lines) -> Lines:
    return [line for forms in both_ways(*sides) for line in forms[winner]]


def _clash(at: str) -> Clash:
    return Clash(f"the field {one_line(at[1:], 200)}" if at else "the document")
