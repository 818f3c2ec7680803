"""JSON documents: their one text form, and three-way merges by field."""

import json
from collections import Counter
from typing import Any

from backstay.core.hunks import Lines
from backstay.core.merging import Clash, merge, merge_lines
from backstay.core.text import one_line

_ABSENT = object()


def render(value: object) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n"


def fingerprint(value: object) -> bytes:
    """A comparison key for a JSON value. Python's own `==` takes 1 for True."""
    return b"" if value is _ABSENT else json.dumps(value, sort_keys=True).encode()


def merge_values(base: Any, ours: Any, theirs: Any, at: str = "") -> Any:
    """Merge both sides' changes to a JSON value. Raises `Clash`, naming the field."""
    was, mine, other = map(fingerprint, (base, ours, theirs))
    if mine in (was, other):
        return theirs
    if other == was:
        return ours
    sides = base, ours, theirs
    if all(isinstance(side, dict) for side in sides):
        return _merge_fields(base, ours, theirs, at)
    if all(isinstance(side, list) for side in sides):
        return _merge_items(base, ours, theirs, at)
    if all(isinstance(side, str) for side in sides):
        try:
            return merge(base.encode(), ours.encode(), theirs.encode()).decode()
        except Clash:
            pass
    raise _clash(at)


def _merge_fields(
    base: dict[str, Any], ours: dict[str, Any], theirs: dict[str, Any], at: str
) -> dict[str, Any]:
    merged = {
        name: merge_values(
            base.get(name, _ABSENT),
            ours.get(name, _ABSENT),
            theirs.get(name, _ABSENT),
            f"{at}.{name}",
        )
        for name in theirs | ours
    }
    return {name: value for name, value in merged.items() if value is not _ABSENT}


def _merge_items(base: list[Any], ours: list[Any], theirs: list[Any], at: str) -> list[Any]:
    """Merge lists. Items are matched by `id`, or else by value, and never by position."""
    was, mine, other = _by_id(base), _by_id(ours), _by_id(theirs)
    if was is None or mine is None or other is None:
        known = {fingerprint(item): item for item in [*base, *ours, *theirs]}
        before, left, right = (list(map(fingerprint, side)) for side in (base, ours, theirs))
        return [known[key] for key in _merge_order(before, left, right, at)]
    items = _merge_fields(was, mine, other, at)
    before, left, right = ([key.encode() for key in side] for side in (was, mine, other))
    order = [key.decode() for key in _merge_order(before, left, right, at)]
    if sorted(order) != sorted(items):
        raise _clash(at)
    return [items[key] for key in order]


def _by_id(items: list[Any]) -> dict[str, Any] | None:
    if not all(isinstance(item, dict) and item.get("id") is not None for item in items):
        return None
    named = {fingerprint(item["id"]).decode(): item for item in items}
    return named if len(named) == len(items) else None


def _merge_order(base: Lines, ours: Lines, theirs: Lines, at: str) -> Lines:
    try:
        merged = merge_lines(base, ours, theirs, keep_both=True)
    except Clash:
        raise _clash(at) from None
    # A move is a removal and an insertion, so it could double an item or bring a removed one back.
    was, mine, other, now = map(Counter, (base, ours, theirs, merged))
    for key in was:
        if max(was[key], mine[key], other[key]) == 1 and now[key] != min(mine[key], other[key]):
            raise _clash(at)
    return merged


def _clash(at: str) -> Clash:
    return Clash(f"the field {one_line(at[1:], 200)}" if at else "the document")
