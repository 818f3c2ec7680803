"""Text files as people save them: decoded to be read, encoded back exactly as they were."""

import codecs
import re
from contextlib import suppress
from dataclasses import dataclass, replace

# In order of preference. Latin-1 maps every byte, so other legacy encodings survive an edit.
_ENCODINGS = ["utf_32", "utf_16", "cp1252", "latin_1"]
_MARKS = {
    codecs.BOM_UTF8: "utf_8",
    codecs.BOM_UTF32_LE: "utf_32_le",
    codecs.BOM_UTF32_BE: "utf_32_be",
    codecs.BOM_UTF16_LE: "utf_16_le",
    codecs.BOM_UTF16_BE: "utf_16_be",
}
_STAND_INS = 0x10FE00  # plus the value of a stray byte
_STAND_IN = re.compile(rb"\xf4\x8f[\xba\xbb][\x80-\xbf]")
# Windows-1252 that is also valid UTF-8: ß or É before punctuation, and à or é before " »".
_BY_CHANCE = re.compile(rb"[\xdf\xc9][\x85\x91-\x94\xa0\xab\xae\xbb]|[\xe0\xe9]\xa0\xbb")
_CUT_SHORT = re.compile(rb"[\xe0-\xf4][\x80-\xbf]{1,2}")  # the start of a character in UTF-8
# A letter with an accent, in a word. Â, Ã, â and ð are left out: UTF-8 often begins with them.
_ACCENT = re.compile(rb"(?![\xc2\xc3\xe2\xf0])[\xc0-\xff](?:(?<=[A-Za-z].)|(?=[A-Za-z]))")
_DECLARATION = re.compile(
    rb"""(?: \A(?:.*\n)?[ \t]*(?:\#|//|/\*|--|;|%).*?coding[:=] | <\?xml[^>]*encoding=
           | <meta[^>]*charset= | \A@charset )[ ]*["']?([\w-]+)""",
    re.VERBOSE | re.IGNORECASE,
)
_DECLARATION_BYTES = 1024
_FOREIGN_WORD = re.compile(rb"[\x80-\xff]{4,}")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Unencodable(ValueError):
    """New text cannot be saved in a file's encoding. The message follows the file's name."""


@dataclass(frozen=True)
class TextFile:
    """Decoded text, with what is needed to encode it back to the same bytes."""

    text: str
    encoding: str = "utf_8"
    mark: bytes = b""
    strays: int = 0
    """How many bytes of a UTF-8 file are not UTF-8. In `text`, each is a private-use character."""
    is_garbled: bool = False
    """Whether `encoding` only keeps the bytes, and the true encoding is unknown."""
    is_ambiguous: bool = False
    """Whether it is read as Windows-1252 but may as well be UTF-8 with a stray byte."""

    @classmethod
    def decode(cls, data: bytes) -> "TextFile | None":
        """The text in `data`, or None if it is binary."""
        if file := _as_utf8(data):
            return None if "\0" in file.text else file
        from charset_normalizer import from_bytes

        matches = from_bytes(
            data, cp_isolation=_ENCODINGS, threshold=99, preemptive_behaviour=False
        )
        match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding))
        text = str(match)
        if "\0" in text:
            return None
        if match.bom:
            mark = next(filter(data.startswith, _MARKS))
            return cls(text, _MARKS[mark], mark)
        is_garbled = match.encoding != "cp1252" or _is_foreign(data)
        return cls(text, match.encoding, is_garbled=is_garbled, is_ambiguous=_is_ambiguous(data))

    def encode(self) -> bytes:
        data = self.text.encode(self.encoding)
        if self.strays:
            data = _STAND_IN.sub(lambda found: bytes([ord(found[0].decode()) & 0xFF]), data)
        return self.mark + data

    def edited(self, text: str) -> bytes:
        """The file with `text` in place of its own. Raises `Unencodable`."""
        if self.is_garbled or self.is_ambiguous:
            if added := set(_NOT_ASCII.findall(text)) - set(_NOT_ASCII.findall(self.text)):
                cause = "is in an unknown encoding, or in several"
                if not self.is_garbled:
                    stray = min(_NOT_ASCII.findall(self.text))[:20]
                    cause = f"may be Windows-1252, or UTF-8 with stray bytes (shown as {stray!r})"
                raise Unencodable(
                    f"{cause}, so {min(added)[:20]!r} cannot be added. "
                    "Keep to ASCII, or have the file converted to UTF-8."
                )
        try:
            return replace(self, text=text).encode()
        except UnicodeEncodeError as error:
            character = error.object[error.start]
            raise Unencodable(f"is saved as {self.encoding}, which has no {character!a}.") from None

    def rewritten(self, text: str) -> bytes:
        """As `edited`, and with this file's line endings unless `text` brings its own."""
        return self.edited(text if "\r" in text else with_ending(text, ending_of(self.text)))


def as_text(data: bytes) -> TextFile | None:
    """UTF-8 exactly as it is, other text decoded, or None for binary data."""
    try:
        return TextFile(data.decode())
    except UnicodeDecodeError:
        file = TextFile.decode(data)
        return file if file and file.encode() == data else None


def text_in(data: bytes | None) -> str | None:
    """The text to show someone, or None if there is none: a NUL marks data as binary."""
    file = None if data is None else as_text(data)
    return file.text if file and "\0" not in file.text else None


def ending_of(text: str) -> str:
    """The line ending that most lines of `text` have."""
    return "\r\n" if 2 * text.count("\r\n") > text.count("\n") else "\n"


def with_ending(text: str, ending: str) -> str:
    return text.replace("\r\n", "\n").replace("\n", ending)


def with_newlines(text: str) -> str:
    """Turn CRLF and lone CR into LF. Use it only for text that is not written back."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def well_formed(text: str) -> str:
    """`text` with lone surrogates, which no provider accepts, spelled out as escapes."""
    return text if text.isascii() else _SURROGATE.sub(_escape, text)


def printable(text: str) -> str:
    """`text` with everything that a terminal would act on spelled out as escapes."""
    return _CONTROL.sub(_escape, text.replace("\r\n", "\n"))


def one_line(text: str, width: int) -> str:
    line = " ".join(text[: width * 8].split())
    return line if len(line) <= width and len(text) <= width * 8 else f"{line[: width - 1]}…"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _as_utf8(data: bytes) -> TextFile | None:
    """The text, if it is marked or declared as UTF-8, or most of what is not ASCII is UTF-8."""
    mark = codecs.BOM_UTF8 * data.startswith(codecs.BOM_UTF8)
    with suppress(UnicodeDecodeError):
        return TextFile(data.decode("utf_8_sig"), mark=mark)
    multibyte, strays = _utf8_counts(data)
    is_marked = data.startswith(tuple(_MARKS))
    is_likely = multibyte >= strays or _declared(data) in (b"utf-8", b"utf8", b"utf_8")
    if not (mark if is_marked else is_likely) or _STAND_IN.search(data):
        return None
    text = data.decode("utf_8_sig", "surrogateescape")
    text = _SURROGATE.sub(lambda stray: chr(_STAND_INS + (ord(stray[0]) & 0xFF)), text)
    return TextFile(text, mark=mark, strays=strays)


def _declared(data: bytes) -> bytes | None:
    """The encoding that a source file, XML, HTML or CSS names at its top."""
    declaration = _DECLARATION.search(data, 0, _DECLARATION_BYTES)
    return declaration[1].lower() if declaration else None


def _is_ambiguous(data: bytes) -> bool:
    """Whether it is ASCII but for one byte that is no accent, or for UTF-8 that was cut short."""
    rest = _CUT_SHORT.sub(b"", data)
    beyond_ascii = len(rest) - len(rest.decode("ascii", "ignore"))
    return beyond_ascii <= 1 and not (data.isascii() or _ACCENT.search(rest) or _declared(data))


def _is_foreign(data: bytes) -> bool:
    """Whether some of it is UTF-8, or it is mostly whole words of non-ASCII, unlike accents."""
    multibyte, strays = _utf8_counts(data)
    return multibyte > 0 or 2 * (len(data) - len(_FOREIGN_WORD.sub(b"", data))) > strays


def _utf8_counts(data: bytes) -> tuple[int, int]:
    """How many characters beyond ASCII are in UTF-8, and how many bytes are not."""
    valid = data.decode(errors="ignore")
    multibyte = len(valid) - len(valid.encode("ascii", "ignore")) - len(_BY_CHANCE.findall(data))
    return multibyte, len(data) - len(valid.encode())


def _escape(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]
