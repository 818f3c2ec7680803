"""The ways in which a path that was typed can differ from the path that was meant."""

import codecs
import re
import unicodedata
from urllib.parse import unquote

_PLAIN = {
    **dict.fromkeys([0xA0, 0x1680, *range(0x2000, 0x200B), 0x202F, 0x205F, 0x3000], " "),
    **dict.fromkeys([0x2018, 0x2019, 0x201B, 0x2032, 0x2BC], "'"),
    **dict.fromkeys([0x201C, 0x201D, 0x201E, 0x2033], '"'),
    **dict.fromkeys([*range(0x2010, 0x2016), 0x2212], "-"),
    # Soft hyphens, zero-width characters, marks of direction, and variation selectors.
    **dict.fromkeys([0xAD, *range(0x200B, 0x2010), *range(0x202A, 0x202F), 0x2060], ""),
    **dict.fromkeys([*range(0x2066, 0x206A), 0xFE0E, 0xFE0F, 0xFEFF], ""),
    # A name that is not UTF-8 is most often Latin-1.
    **{0xDC00 + byte: chr(byte) for byte in range(0x80, 0x100)},
}
_UNICODE_ESCAPE = re.compile(r"\\u(?!00[0-7])([0-9a-fA-F]{4})")
_GIT_ESCAPES = re.compile(r'(?:\\(?:[0-3][0-7]{2}|[tnr"\\]))+')


def appearance(name: str) -> str:
    """A key that is equal for names that look alike on a screen. Models confuse those."""
    return name if name.isascii() else unicodedata.normalize("NFC", name.translate(_PLAIN))


def likeness(name: str) -> str:
    """A looser key than `appearance`: it also ignores case, width, spacing and %-escapes."""
    return " ".join(unicodedata.normalize("NFKC", appearance(unquote(name))).casefold().split())


def unaccented(name: str) -> str:
    """Strip accents from Latin letters only. In other scripts, such marks make other letters."""
    plain = re.sub("(?<=[A-Za-z])[\u0300-\u036f]+", "", unicodedata.normalize("NFD", name))
    return unicodedata.normalize("NFC", plain)


def escaped(name: str) -> str:
    return re.sub("[\x80-\uffff]", lambda found: f"\\u{ord(found[0]):04x}", name)


def unescaped(name: str) -> str:
    r"""Decode escapes such as `\u202f`, in which some names are shown."""
    return _UNICODE_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), name)


def spellings(path: str) -> list[str]:
    """The path, and what it stands for if it came from git, a shell, Windows or a link."""
    bare = path.strip()
    if len(bare) > 2 and bare[0] == bare[-1] and bare[0] in "\"'`":
        bare = bare[1:-1]
    from_git = _GIT_ESCAPES.sub(_from_octal, bare)
    from_shell = re.sub(r"\\(\W)", r"\1", bare)
    from_windows = re.sub(r"\\+", "/", bare)
    from_link = unquote(bare.removeprefix("file://"))
    found = [path, bare, unescaped(bare), from_git, from_shell, from_windows, from_link]
    return list(dict.fromkeys(found))


def _from_octal(escapes: re.Match[str]) -> str:
    data = codecs.decode(escapes[0], "unicode_escape").encode("latin_1")
    return data.decode(errors="surrogateescape")
