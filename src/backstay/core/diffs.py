"""Unified diffs, for people and models to read."""

from collections.abc import Callable, Iterator

from backstay.core.hunks import Hunk, Lines, hunks, lines_of
from backstay.core.text import text_in

Mask = Callable[[str], str]

_CONTEXT = 3


def unified(
    old: bytes | None, new: bytes | None, path: str, *, limit: int | None = None, mask: Mask = str
) -> str:
    """The change from `old` to `new`, where None is no file, in about `limit` characters.

    The texts are masked whole, since a diff may show only part of a secret.
    """
    if old == new:
        return ""
    before, after = text_in(old or b""), text_in(new or b"")
    if before is None and new is None:
        return f"Binary content of {path} was removed\n"
    if before is None or after is None:
        return (
            f"Binary content of {path} changed: {len(old or b''):,} to {len(new or b''):,} bytes\n"
        )
    if old and new and before == after:
        return f"The encoding of {path} changed\n"
    source = "/dev/null" if old is None else f"a/{path}"
    target = "/dev/null" if new is None else f"b/{path}"
    body = _body(*_around_changes(mask(before), mask(after)))
    text = f"--- {source}\n+++ {target}\n{b''.join(body).decode()}"
    if limit is None or len(text) <= limit:
        return text
    return f"{text[:limit]}\n[{len(text) - limit:,} more characters of this diff are left out]\n"


def is_removal(diff: str) -> bool:
    first, second, *_ = f"{diff}\n".split("\n", 2)
    return second == "+++ /dev/null" or (not second and first.endswith(" was removed"))


def _around_changes(old: str, new: str) -> tuple[Lines, Lines, int]:
    """The lines from above the first change to below the last, and how many come before them.

    A list of all the lines of a large file would take several times its size.
    """
    from rapidfuzz.distance import Postfix, Prefix

    same_start = start = Prefix.similarity(old, new)
    same_end = min(Postfix.similarity(old, new), min(len(old), len(new)) - same_start)
    end = len(old) - same_end
    for _ in range(_CONTEXT + 1):
        start = max(0, old.rfind("\n", 0, start))
        end = old.find("\n", end) + 1 or len(old)
    start += start > 0
    sides = old[start:end], new[start : end + len(new) - len(old)]
    return lines_of(sides[0].encode()), lines_of(sides[1].encode()), old.count("\n", 0, start)


def _body(old: Lines, new: Lines, skipped: int) -> Iterator[bytes]:
    for group in _sections(hunks(old, new)):
        first, last = group[0], group[-1]
        above, below = min(_CONTEXT, first.start), min(_CONTEXT, len(old) - last.end)
        source = _span(skipped + first.start - above, skipped + last.end + below)
        target = _span(skipped + first.new_start - above, skipped + last.new_end + below)
        yield f"@@ -{source} +{target} @@\n".encode()
        at = first.start - above
        for hunk in group:
            yield from _marked(b" ", old[at : hunk.start])
            yield from _marked(b"-", old[hunk.start : hunk.end])
            yield from _marked(b"+", new[hunk.new_start : hunk.new_end])
            at = hunk.end
        yield from _marked(b" ", old[at : at + below])


def _sections(found: list[Hunk]) -> list[list[Hunk]]:
    sections: list[list[Hunk]] = []
    for hunk in found:
        if sections and hunk.start - sections[-1][-1].end <= 2 * _CONTEXT:
            sections[-1].append(hunk)
        else:
            sections.append([hunk])
    return sections


def _span(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"


def _marked(mark: bytes, lines: Lines) -> Iterator[bytes]:
    for line in lines:
        yield mark + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n")
