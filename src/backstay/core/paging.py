"""Cutting a text into pages that join up exactly."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from backstay.core import limits
from backstay.core.hunks import hunks, lines_of

Position = tuple[int, int]
"""A line and a column, each from 1."""
Stretch = tuple[Position, Position]

_END: Position = (2**53, 1)
WHOLE: Stretch = ((1, 1), _END)
UNREAD = (
    "has parts that you have not read, and was left as it is. Use edit, or read all of it. "
    "If a page comes back with text left out, read it again alone, or with a smaller limit."
)


class Page(NamedTuple):
    text: str
    stretch: Stretch


class PastTheEnd(ValueError):
    pass


def page(text: str, offset: int, limit: int, column: int, size: int = limits.PAGE_BYTES) -> Page:
    """The text from a line and column on. If more follows, one last line says how to get it."""
    total = text.count("\n") + (not text.endswith("\n"))
    if offset > total:
        raise PastTheEnd(f"offset {offset} is past the last line, {total}.")
    line_start = _after_lines(text, 0, offset - 1)
    start = line_start + column - 1
    if column > 1 and start >= _after_lines(text, line_start, 1):
        raise PastTheEnd(f"column {column} is past the end of line {offset}.")

    wanted = text[start : start + size]
    wanted = wanted[: _after_lines(wanted, 0, limit)]
    body = head(wanted, size)
    if start + len(body) == len(text):
        return Page(body, ((offset, column), _END))
    if "\n" not in body:
        end = column + len(body)
        note = f"[Line {offset} of {total} goes on. Continue with offset={offset}, column={end}.]"
        return Page(f"{body}\n{note}", ((offset, column), (offset, end)))
    body = body[: body.rindex("\n") + 1]
    last = offset + body.count("\n") - 1
    note = f"[Lines {offset}-{last} of {total}. Continue with offset={last + 1}.]"
    return Page(f"{body}\n{note}", ((offset, column), (last + 1, 1)))


def joined(stretches: Iterable[Stretch]) -> list[Stretch]:
    found: list[Stretch] = []
    for start, end in sorted(stretches):
        if found and start <= found[-1][1]:
            found[-1] = found[-1][0], max(end, found[-1][1])
        else:
            found.append((start, end))
    return found


def show_changes(shown: list[Stretch], old: str, new: str) -> bool:
    """Whether the `shown` parts of `new` hold each added line, and both sides of each removal."""

    def is_shown(first: int, last: int) -> bool:
        return any(start <= (first, 1) and (last + 1, 1) <= end for start, end in shown)

    return all(
        is_shown(start + 1, end) if end > start else is_shown(max(start, 1), start + 1)
        for _, _, start, end in hunks(lines_of(old.encode()), lines_of(new.encode()))
    )


def fitting(lines: Sequence[str], most: int, size: int) -> list[str]:
    """The first lines that fit in `size` bytes: at most `most`, and at least one."""
    ends = accumulate(len(line.encode()) + 1 for line in lines[:most])
    return list(lines[: max(1, sum(end <= size for end in ends))])


def head(text: str, size: int) -> str:
    """As much of the start of `text` as fits in `size` bytes."""
    return text[:size].encode()[:size].decode(errors="ignore")


def _after_lines(text: str, at: int, lines: int) -> int:
    for _ in range(lines):
        at = text.find("\n", at) + 1
        if not at:
            return len(text)
    return at
