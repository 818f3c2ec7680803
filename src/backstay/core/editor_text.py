"""Text from an editor: restoring its file's encoding and line endings."""

import re
from dataclasses import replace

from backstay.core.hunks import Hunk, Lines, hunks, lines_of
from backstay.core.names import utf8
from backstay.core.rejections import InvalidInput
from backstay.core.text import as_text, ending_of

_BOM = "\ufeff"
_ENDING = re.compile(r"\r\n?")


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
        text = _applied(old, typed, hunks(lines_of(editable(file.text).encode()), new))
    try:
        return replace(file, text=mark + text).encode()
    except UnicodeEncodeError as error:
        raise InvalidInput(
            f"The artifact is in {file.encoding}, which cannot hold {error.object[error.start]!a}."
        ) from None


def _applied(old: Lines, new: Lines, changes: list[Hunk]) -> str:
    lines, start = list[bytes](), 0
    for hunk in changes:
        lines += [*old[start : hunk.start], *new[hunk.new_start : hunk.new_end]]
        start = hunk.end
    return b"".join([*lines, *old[start:]]).decode()
