"""Splitting a clash into passages for a person to settle: merged ones, and those that clash."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from secrets import token_hex
from typing import Any

from backstay.core.documents import fingerprint, merge_values, render
from backstay.core.hunks import lines_of
from backstay.core.merging import both_ways


@dataclass(frozen=True)
class Passage:
    """A stretch of text as each side would have it. They differ only where the two clash."""

    yours: str
    theirs: str
    field: str | None = None
    """The field that clashes, in a typed document. It cannot hold both sides."""


def in_text(base: str, yours: str, theirs: str) -> list[Passage]:
    # Each last line gets an ending for the merge, or a line could be joined on to it.
    texts = base, yours, theirs
    was, mine, other = added = ["\n" * (text[-1:] not in ("", "\n")) for text in texts]
    sides = (lines_of((text + end).encode()) for text, end in zip(texts, added, strict=True))
    pairs = [[b"".join(form).decode() for form in pair] for pair in both_ways(*sides) if any(pair)]
    pairs[-1:] = [[t.removesuffix(other if mine == was else mine) for t in p] for p in pairs[-1:]]
    return [Passage(*pair) for pair in pairs]


def in_document(base: Any, yours: Any, theirs: Any) -> list[Passage]:
    """The passages of a JSON document. Any choice of sides joins to valid JSON."""
    mark, clashes = token_hex(16), list[tuple[str, Any, Any]]()

    def marked(mine: Any, other: Any, at: str) -> Any:
        if fingerprint(mine) == fingerprint(other):
            return mine
        if isinstance(mine, dict) and isinstance(other, dict) and mine.keys() == other.keys():
            return {name: marked(mine[name], other[name], f"{at}.{name}") for name in mine}
        if (ids := _ids(mine)) and ids == _ids(other):
            return [marked(a, b, f"{at}.{a['id']}") for a, b in zip(mine, other, strict=True)]
        clashes.append((at[1:] or "the document", mine, other))
        return mark

    mine, other = (merge_values(base, yours, theirs, winner=side) for side in (0, 1))
    *between, rest = render(marked(mine, other, "")).decode().split(f'"{mark}"')
    passages = []
    for text, (field, *values) in zip(between, clashes, strict=True):
        indent = re.split("[^ ]", text.rpartition("\n")[2])[0]
        shown = (render(v).decode().rstrip().replace("\n", f"\n{indent}") for v in values)
        passages += [Passage(text, text), *_narrowed(field, *shown)]
    return [each for each in (*passages, Passage(rest, rest)) if each.yours or each.theirs]


def _ids(value: Any) -> str | None:
    has_ids = isinstance(value, list) and all(isinstance(v, dict) and "id" in v for v in value)
    return json.dumps([item["id"] for item in value]) if has_ids else None


def _narrowed(field: str, yours: str, theirs: str) -> Iterator[Passage]:
    """Set apart the lines that both values begin and end with."""
    from rapidfuzz.distance import Postfix, Prefix

    mine, other = re.split("(?<=\n)", yours), re.split("(?<=\n)", theirs)
    start = Prefix.similarity(mine, other)
    end = Postfix.similarity(mine[start:], other[start:])
    above, below = "".join(mine[:start]), "".join(mine[len(mine) - end :])
    yield Passage(above, above)
    yield Passage("".join(mine[start : -end or None]), "".join(other[start : -end or None]), field)
    yield Passage(below, below)
