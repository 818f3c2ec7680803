"""Text files as people save them: decoded to be read, encoded back exactly as they were."""

import codecs
import re
from dataclasses import dataclass, replace

# In order of preference. Latin-1 maps every byte, so other legacy encodings survive an edit.
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252", "latin_1"]
_MARKS = {
    codecs.BOM_UTF8: "utf_8",
    codecs.BOM_UTF32_LE: "utf_32_le",
    codecs.BOM_UTF32_BE: "utf_32_be",
    codecs.BOM_UTF16_LE: "utf_16_le",
    codecs.BOM_UTF16_BE: "utf_16_be",
}
_LINE_END = re.compile(r"\r?\n")
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class TextFile:
    text: str
    encoding: str = "utf_8"
    mark: bytes = b""

    @classmethod
    def decode(cls, data: bytes) -> "TextFile | None":
        """The text in `data`, or None if it is binary."""
        from charset_normalizer import from_bytes

        matches = from_bytes(
            data, cp_isolation=_ENCODINGS, threshold=99, preemptive_behaviour=False
        )
        match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding))
        text = str(match)
        if "\0" in text:
            return None
        mark = next(filter(data.startswith, _MARKS)) if match.bom else b""
        return cls(text, _MARKS.get(mark, match.encoding), mark)

    def encode(self) -> bytes:
        return self.mark + self.text.encode(self.encoding)

    def rewritten(self, text: str) -> "TextFile":
        """New content in this file's encoding and, unless it brings its own, line endings."""
        return replace(self, text=text if "\r" in text else with_ending(text, ending_of(self.text)))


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
    return _LINE_END.sub(ending, text)


def with_newlines(text: str) -> str:
    """For text that is only read: a lone carriage return ends a line too."""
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


def _escape(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]
