"""Replacing one passage of a text, whatever its line endings."""

import re
from bisect import bisect_left
from collections import defaultdict, deque
from difflib import get_close_matches

from backstay.core import limits
from backstay.core.text import ending_of, with_ending

_LINE = re.compile(r"([^\n]*?)(\r?\n|\Z)")
_NAMED_PLACES = 10
_COMPARED_LINES = 20_000


class EditRefused(ValueError):
    """The edit cannot be made. The message tells the model how to correct it."""


def apply_edit(text: str, old: str, new: str, *, replace_all: bool = False) -> tuple[str, int]:
    """Replace `old` by `new`, and count the places. LF and CRLF match each other."""
    if not old:
        raise EditRefused("old_string is empty. To create or replace a file, use write.")
    if old == new:
        raise EditRefused("old_string and new_string are the same, so nothing would change.")

    plain, needle = with_ending(text, "\n"), with_ending(old, "\n")
    if needle not in plain and needle.endswith("\r"):  # copied up to the middle of a CRLF
        needle, new = needle[:-1], new.removesuffix("\r")
    starts = _find(plain, needle, overlapping=not replace_all)
    if not starts:
        raise EditRefused(f"old_string was not found. {_hint(plain, needle)}")
    if len(starts) > 1 and not replace_all:
        lines = ", ".join(str(_line_at(plain, start)) for start in starts[:_NAMED_PLACES])
        raise EditRefused(
            f"old_string matches {len(starts)} places (lines {lines}). "
            "Add neighbouring lines to make it unique, or set replace_all."
        )

    if len(text) + len(starts) * (len(new) - len(old)) > limits.FILE_BYTES:
        raise EditRefused(f"The file would pass the limit of {limits.FILE_BYTES:,} bytes.")
    # Where each CRLF stands in `plain`, to translate positions back.
    returns = [match.start() - count for count, match in enumerate(re.finditer("\r\n", text))]
    only_endings_change = needle == with_ending(new, "\n")
    usual, pieces, done = ending_of(text), [], 0
    for found in starts:
        start, end = (at + bisect_left(returns, at) for at in (found, found + len(needle)))
        passage = new if only_endings_change else _with_endings_of(text[start:end], new, usual)
        pieces += [text[done:start], passage]
        done = end
    return "".join([*pieces, text[done:]]), len(starts)


def _find(text: str, needle: str, *, overlapping: bool) -> list[int]:
    starts, at = [], text.find(needle) if needle else -1
    while at >= 0:
        starts.append(at)
        at = text.find(needle, at + (1 if overlapping and len(starts) == 1 else len(needle)))
    return starts


def _with_endings_of(passage: str, new: str, usual: str) -> str:
    """In a file that mixes endings, lines that stay keep theirs and others follow the passage."""
    old_lines, new_lines = _LINE.findall(passage), _LINE.findall(new)
    endings = [ending for _, ending in old_lines if ending] or [usual]
    kept: dict[str, deque[str]] = defaultdict(deque)
    for line, ending in old_lines:
        kept[line].append(ending)
    result = []
    for place, (line, ending) in enumerate(new_lines):
        own = kept[line].popleft() if kept[line] and len(old_lines) != len(new_lines) else ""
        result.append(line + (ending and (own or endings[min(place, len(endings) - 1)])))
    return "".join(result)


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _hint(text: str, needle: str) -> str:
    lines = [line[:300] for line in text.split("\n", _COMPARED_LINES)]
    wanted = [line[:300] for line in needle.split("\n") if line.strip()]
    present = set(lines)
    missing = next((line for line in wanted if line not in present and line not in text), None)
    if missing is None:
        return "Its lines are there, but not in that order or spacing. Read the file again."
    stripped = [line.strip() for line in lines]
    for close in get_close_matches(missing.strip(), stripped, n=1, cutoff=0.7):
        number = stripped.index(close)
        return f"You gave {missing!r}; the closest is line {number + 1}: {lines[number]!r}"
    return f"No line is like {missing!r}. Read the file again and copy the text exactly."
