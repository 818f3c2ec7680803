"""Three-way merges by line. Where a change could belong in more than one place, it is a clash."""

import codecs
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import TypeVar

from backstay.core.hunks import Hunk, Lines, hunks, lines_of, readings
from backstay.core.text import TextFile

T = TypeVar("T")

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_PAIRED_LINES = 2_500  # old lines times new lines, which bounds the time to pair them up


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


def both_ways(base: Lines, ours: Lines, theirs: Lines) -> Iterator[tuple[Lines, Lines]]:
    """The merged lines, stretch by stretch, as ours and as theirs. Only a clash has two forms."""
    sides = {True: ours, False: theirs}

    def change(is_ours: bool, hunk: Hunk) -> _Change:
        return _Change(is_ours, hunk, sides[is_ours][hunk.new_start : hunk.new_end], *hunk[:2])

    def forms(group: list[_Change], low: int, high: int) -> tuple[Lines, Lines]:
        owners = ([c for c in group if c.ours is is_ours] or group for is_ours in sides)
        mine, other = (_applied(base, changes, low, high) for changes in owners)
        return mine, other

    def stretches(changes: list[_Change], at: int, end: int) -> Iterator[tuple[Lines, Lines]]:
        for group in _groups(changes, touching=False):
            yield base[at : group[0].low], base[at : group[0].low]
            yield forms(group, group[0].low, at := max(c.high for c in group))
        yield base[at:end], base[at:end]

    at = 0
    for group in _groups([change(s, hunk) for s in sides for hunk in hunks(base, sides[s])]):
        yield base[at : (low := group[0].low)], base[at:low]
        mine, other = forms(group, low, at := max(c.high for c in group))
        with suppress(Clash):
            mine = other = merge_lines(base[low:at], mine, other)
        if mine != other:
            # One line that clashes must not take its neighbours with it.
            parts = [change(c.ours, h) for c in group for h in _split(base, sides[c.ours], c.hunk)]
            finer = list(stretches(parts, low, at))
            if any(a != b for a, b in finer):
                yield from finer
                continue
        yield mine, other
    yield base[at:], base[at:]


def _split(old: Lines, new: Lines, hunk: Hunk) -> list[Hunk]:
    """A hunk in its smallest parts. Each old line goes with the new one that is most like it."""
    from rapidfuzz.fuzz import ratio

    was, now = range(*hunk[:2]), range(*hunk[2:])
    if 0 < len(was) * len(now) <= _PAIRED_LINES:
        a, b = max(product(was, now), key=lambda pair: ratio(old[pair[0]], new[pair[1]]))
        if ratio(old[a], new[b]) > (75 if len(was) == len(now) else 50):
            above, below = Hunk(was.start, a, now.start, b), Hunk(a + 1, was.stop, b + 1, now.stop)
            return [*_split(old, new, above), Hunk(a, a + 1, b, b + 1), *_split(old, new, below)]
    if hunk.growth:
        return [hunk]
    return [Hunk(a, a + 1, b, b + 1) for a, b in zip(was, now, strict=True)]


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


def _groups(changes: list[_Change], *, touching: bool = True) -> Iterator[list[_Change]]:
    """Runs of changes that overlap, or insert at one place. With `touching`, also that touch."""
    group: list[_Change] = []
    high = 0
    for change in sorted(changes, key=lambda change: (change.low, change.high)):
        is_beside = not touching and group and change.hunk[:2] != group[-1].hunk[:2]
        if group and (change.low > high or (change.low == high and is_beside)):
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
