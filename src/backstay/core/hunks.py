"""Where two sequences of lines differ."""

from collections.abc import Iterator
from io import BytesIO
from typing import NamedTuple

Lines = list[bytes]

# Limits on old lines times new lines. The first bounds memory, the second time.
_FULL_SEARCH = 400_000_000
_BANDED_SEARCH = 10_000_000_000


class Hunk(NamedTuple):
    """`old[start:end]` became `new[new_start:new_end]`."""

    start: int
    end: int
    new_start: int
    new_end: int

    @property
    def growth(self) -> int:
        return (self.new_end - self.new_start) - (self.end - self.start)


def lines_of(data: bytes) -> Lines:
    """Split at LF only, and keep the line endings."""
    return BytesIO(data).readlines()


def hunks(old: Lines, new: Lines) -> list[Hunk]:
    found, at, new_at = [], 0, 0
    for start, new_start, size in [*_kept(old, new), (len(old), len(new), 0)]:
        if (start, new_start) != (at, new_at):
            found.append(Hunk(at, start, new_at, new_start))
        at, new_at = start + size, new_start + size
    return found


def readings(old: Lines, new: Lines) -> list[list[Hunk]]:
    """The possible diffs: the hunks found from the top and, if they differ, from the bottom."""
    down = hunks(old, new)
    if not any(hunk.growth for hunk in down):
        return [down]
    size, new_size = len(old), len(new)
    up = [
        Hunk(size - end, size - start, new_size - new_end, new_size - new_start)
        for start, end, new_start, new_end in reversed(hunks(old[::-1], new[::-1]))
    ]
    return [down] if up == down else [down, up]


def _kept(old: Lines, new: Lines) -> Iterator[tuple[int, int, int]]:
    for start, new_start, size in _alignment(old, new):
        # rapidfuzz compares only hashes, so check that the lines are equal.
        if size and old[start : start + size] == new[new_start : new_start + size]:
            yield start, new_start, size


def _alignment(old: Lines, new: Lines) -> list[tuple[int, int, int]]:
    from rapidfuzz.distance import Indel, Levenshtein

    large = len(old) * len(new) > _FULL_SEARCH
    if large:
        most = _BANDED_SEARCH // max(len(old), len(new))
        if Levenshtein.distance(old, new, score_cutoff=most, score_hint=32) > most:
            return []
    # Levenshtein sees an edit among equal lines as made in place, where Indel sees an insertion
    # and a distant deletion. But it may give up lines that both have, which Indel never does.
    blocks = Levenshtein.opcodes(old, new, score_hint=32).as_matching_blocks()
    changed = len(old) + len(new) - 2 * sum(block.size for block in blocks)
    if not large and changed > 2 and Indel.distance(old, new, score_cutoff=changed) < changed:
        blocks = Indel.opcodes(old, new).as_matching_blocks()
    return [(block.a, block.b, block.size) for block in blocks]
