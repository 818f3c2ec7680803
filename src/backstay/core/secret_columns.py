"""Finding the values in a CSV table's columns whose headings say that they are secrets."""

import re
from collections.abc import Iterator

from backstay.core.credentials import Found
from backstay.core.secret_names import STEMS, Needs, is_secret, needs

HINT = rf'(?i:(?:{STEMS})\w*"?,[\w"]|,"?(?:\w[\w ]*)?(?:{STEMS})\w*"?\r?\n)'

_LINE = re.compile(r"[^\r\n]+")
_CELL = re.compile(r'(?:^|,)(?:"((?:[^"]|"")*+)"|([^,]*))')
# A space after a comma marks code or prose. The first heading may have any prefix.
_LATER_HEADINGS = re.compile(r'(?:,"?[A-Za-z][\w .-]{0,60}+"?)++')
_LAST_WORDS = re.compile(r'[A-Za-z][\w ]*(?="?\Z)')
_HEADING_CHARS = 60


def find_columns(text: str) -> Iterator[Found]:
    headings: list[tuple[str, Needs | None]] = []
    for line in _LINE.finditer(text):
        cells = list(_CELL.finditer(line[0])) if headings else []
        if not headings or len(cells) != len(headings):
            headings = _headings(line[0])
            continue
        for (name, needed), cell in zip(headings, cells, strict=True):
            start, end = cell.span(cell.lastindex or 0)
            start = max(start, line[0].rfind("\t", start, end) + 1)  # after a line's number
            if needed and is_secret(name, line[0][start:end], needed):
                yield Found(line.start() + start, line.start() + end, "secret")


def _headings(line: str) -> list[tuple[str, Needs | None]]:
    """Each heading and what makes a value under it a secret. Empty if there is no such column."""
    comma = line.find(",")
    if comma < 0 or not _LATER_HEADINGS.fullmatch(line, comma):
        return []
    first = _LAST_WORDS.search(line, max(0, comma - _HEADING_CHARS), comma)
    names = [first[0] if first else "", *line[comma + 1 :].replace('"', "").split(",")]
    headings = [(name, needs(name)) for name in names]
    return headings if any(needed for _, needed in headings) else []
