"""Three-way merges by line. Where a change could belong in more than one place, it is a clash."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import TypeVar

from backstay.core.hunks import Hunk, Lines, lines_of, readings
from backstay.core.text import TextFile

T = TypeVar("T")

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


class Clash(ValueError):
    """Both sides changed the same thing. The message names it, as in "line 3"."""


@dataclass(frozen=True)
class _Change:
    """A hunk of one side. Among repeated lines, it could lie anywhere from `low` to `high`."""

    ours: bool
    hunk: Hunk
    added: Lines
    low: int
    high: int


def merge(base: bytes, ours: bytes, theirs: bytes) -> bytes:
    """Merge both sides' changes to text in any encoding, keeping other bytes. Raises `Clash`."""
    if ours in (base, theirs):
        return theirs
    if theirs == base:
        return ours
    sides = [_split_form(side) for side in (base, ours, theirs)]
    forms, bodies = [form for form, _ in sides], [body for _, body in sides]
    if len({encoding for _, encoding in forms}) > 1 and not all(map(_is_utf8, bodies)):
        raise Clash("the encoding")
    # An editor that saves with other line endings has changed the form, and not every line.
    endings = list(map(_ending, bodies))
    is_converted = set(endings) == {b"\n", b"\r\n"}
    if is_converted:
        bodies = [body.replace(b"\r\n", b"\n") for body in bodies]
    lines = merge_lines(*map(lines_of, bodies))
    merged = b"".join(lines)
    if merged.count(b"\n", 0, -1) < len(lines) - 1:
        raise Clash("the last line")  # one side took its ending away, and the other added to it
    if not _is_utf8(merged) and any(_is_utf8(side) and not side.isascii() for side in bodies[1:]):
        raise Clash("the encoding")
    if is_converted:
        merged = merged.replace(b"\n", _changed(*endings))
    mark, encoding = _changed(*forms)
    return mark + (merged.decode().encode(encoding) if encoding else merged)


def merge_lines(base: Lines, ours: Lines, theirs: Lines, *, keep_both: bool = False) -> Lines:
    """Merge lines. With `keep_both`, two insertions at one place are kept, theirs first."""
    # Repeated lines can be matched up in several ways, and the result must not depend on which.
    results = []
    for mine, other in product(readings(base, ours), readings(base, theirs)):
        changes = [
            *_changes(base, theirs, other, ours=False),
            *_changes(base, ours, mine, ours=True),
        ]
        chosen = [c for g in _groups(changes) for c in _resolve(base, g, keep_both=keep_both)]
        results.append(_applied(base, chosen, 0, len(base)))
    if any(result != results[0] for result in results[1:]):
        raise Clash("a passage of repeated lines")
    return results[0]


def _changes(base: Lines, side: Lines, found: list[Hunk], *, ours: bool) -> Iterator[_Change]:
    for hunk in found:
        # Lines that were added or removed can slide for as long as the text repeats them.
        up = down = 0
        if step := abs(hunk.growth):
            lines, start, end = (side, *hunk[2:]) if hunk.growth > 0 else (base, *hunk[:2])
            while up < start and lines[start - up - 1] == lines[start - up - 1 + step]:
                up += 1
            while end + down < len(lines) and lines[end + down] == lines[end + down - step]:
                down += 1
        low, high = max(0, hunk.start - up), min(len(base), hunk.end + down)
        yield _Change(ours, hunk, side[hunk.new_start : hunk.new_end], low, high)


def _groups(changes: list[_Change]) -> Iterator[list[_Change]]:
    """Runs of changes that overlap or touch."""
    group: list[_Change] = []
    high = 0
    for change in sorted(changes, key=lambda change: (change.low, change.high)):
        if group and change.low > high:
            yield group
            group = []
        group.append(change)
        high = max(high, change.high)
    if group:
        yield group


def _resolve(base: Lines, group: list[_Change], *, keep_both: bool) -> list[_Change]:
    """The changes to apply from a group that is sorted by `low`. Raises `Clash`."""
    ours, theirs = [c for c in group if c.ours], [c for c in group if not c.ours]
    if not ours or not theirs:
        return group
    low, high = group[0].low, max(change.high for change in group)
    if _applied(base, ours, low, high) == _applied(base, theirs, low, high):
        return theirs
    if keep_both and len(group) == 2 and low == high and _differ(*group):
        return theirs + ours
    near: list[_Change] = []
    for change in group:
        near = [other for other in near if other.high >= change.low]
        if any(other.ours != change.ours and not _neighbours(other, change) for other in near):
            first, last = min(low + 1, len(base)) or 1, high
            raise Clash(f"lines {first} to {last}" if last > first else f"line {first}")
        near.append(change)
    return group


def _neighbours(above: _Change, below: _Change) -> bool:
    """Whether two changes only touch, and there is one way to put them together."""
    if above.high > below.low:
        return False
    growths = above.hunk.growth, below.hunk.growth
    return growths == (0, 0) or ((0 in growths or max(growths) < 0) and _differ(above, below))


def _differ(one: _Change, other: _Change) -> bool:
    return not any(line.strip() for line in set(one.added).intersection(other.added))


def _applied(base: Lines, changes: list[_Change], low: int, high: int) -> Lines:
    lines: Lines = []
    for change in sorted(changes, key=lambda change: change.hunk[:2]):
        lines += base[low : change.hunk.start]
        lines += change.added
        low = change.hunk.end
    return lines + base[low:high]


def _split_form(data: bytes) -> tuple[tuple[bytes, str | None], bytes]:
    """Split off the byte order mark and any wide encoding. A wide body becomes UTF-8."""
    if b"\0" not in data and not data.startswith(_WIDE_MARKS):
        mark = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
        return (mark, None), data[len(mark) :]
    file = TextFile.decode(data)
    if file is None or file.encode() != data:
        raise Clash("binary content")
    return (file.mark, file.encoding), file.text.encode()


def _ending(body: bytes) -> bytes:
    """The ending that all lines have, or nothing if they differ or there is none."""
    lines, crlf = body.count(b"\n"), body.count(b"\r\n")
    if not lines or 0 < crlf < lines:
        return b""
    return b"\r\n" if crlf else b"\n"


def _changed(base: T, ours: T, theirs: T) -> T:
    return theirs if ours == base else ours


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
