"""Text from an editor: restoring its file's encoding and line endings, and showing conflicts."""

import re
from dataclasses import dataclass, replace

from backstay.core.hunks import Hunk, Lines, hunks, lines_of
from backstay.core.names import utf8
from backstay.core.rejections import InvalidInput
from backstay.core.text import as_text, ending_of

_BOM = "\ufeff"
_ENDING = re.compile(r"\r\n?")


@dataclass(frozen=True)
class Passage:
    """A stretch of text as each side would have it. They differ only where the two clash."""

    yours: str
    theirs: str


def editable(text: str) -> str:
    """The text as a browser's editor holds it: with LF endings and no byte order mark."""
    return _ENDING.sub("\n", text.removeprefix(_BOM))


def retyped(base: bytes, text: str) -> bytes:
    """`text` in the encoding of `base`. Lines that it shares with `base` keep their endings."""
    data, file = utf8(text, "text"), as_text(base)
    if file is None:
        return data
    mark = _BOM if file.text.startswith(_BOM) else ""
    text = text.removeprefix(mark)
    if "\r" in file.text and "\r" not in text:
        old = file.text.removeprefix(mark).encode().splitlines(keepends=True)
        new, ending = lines_of(text.encode()), ending_of(file.text).encode()
        typed = [line.replace(b"\n", ending) for line in new]
        text = _applied(old, typed, hunks(_lines(file.text), new), 0, len(old))
    try:
        return replace(file, text=mark + text).encode()
    except UnicodeEncodeError as error:
        raise InvalidInput(
            f"The artifact is in {file.encoding}, which cannot hold {error.object[error.start]!a}."
        ) from None


def side_by_side(base: str, yours: str, theirs: str) -> list[Passage]:
    """Merge both changes to `base`. Where they touch, a passage holds both versions."""
    old, sides = _lines(base), (_lines(yours), _lines(theirs))
    changes = [(hunk, side) for side in (0, 1) for hunk in hunks(old, sides[side])]
    groups: list[tuple[int, int, tuple[list[Hunk], list[Hunk]]]] = []
    for hunk, side in sorted(changes, key=lambda change: change[0].start):
        touches = groups and hunk.start <= groups[-1][1]
        start, end, members = groups.pop() if touches else (hunk.start, hunk.end, ([], []))
        members[side].append(hunk)
        groups.append((start, max(end, hunk.end), members))

    passages, at = [], 0
    for start, end, members in groups:
        between = b"".join(old[at:start]).decode()
        texts = [_applied(old, sides[n], members[n], start, end) for n in (0, 1) if members[n]]
        passages += [Passage(between, between), Passage(texts[0], texts[-1])]
        at = end
    rest = b"".join(old[at:]).decode()
    return [each for each in (*passages, Passage(rest, rest)) if each.yours or each.theirs]


def _lines(text: str) -> Lines:
    return lines_of(editable(text).encode())


def _applied(old: Lines, new: Lines, changes: list[Hunk], start: int, end: int) -> str:
    lines: list[bytes] = []
    for hunk in changes:
        lines += [*old[start : hunk.start], *new[hunk.new_start : hunk.new_end]]
        start = hunk.end
    return b"".join([*lines, *old[start:end]]).decode()
