"""Finding private keys, whatever stands before and after each of their lines.

The text is read as markers, such as `-----BEGIN …`, and pieces of base64. Pieces that are close
together make a block. A block is a key if a marker beside it says so. Without markers, it is one if
it starts as keys do, or if it looks like lines that were cut out of one.
"""

import re
from base64 import b64decode
from collections.abc import Iterator

from backstay.core.credentials import Found, looks_random

_FIRST_CHARACTERS = (
    r"MII[A-Za-z0-9+/]{3}IBA(?:AK[BC]|DA[LN]Bg)"  # RSA, in PKCS #1 and #8
    r"|M[CE][4c]CAQAwBQYDK2V|MI[GH].AgEAMB[AM]G"  # Edwards and NIST curves, in PKCS #8
    r"|MH[Qc]CAQEEI|MI[GH].AgEBB[DE]"  # SEC 1
    r"|b3BlbnNzaC1rZXktdjE"  # OpenSSH
)
_WEB_KEY = r"""kty\\*["']? ?[:=]"""  # JSON Web Keys name their type so
HINT = rf"PRIVATE(?:.|%20)KEY|[A-Za-z0-9+/%\\]{{64}}|{_FIRST_CHARACTERS}|{_WEB_KEY}"

_PRIVATE_MEMBER = re.compile(
    r"""(?<![\w-])(?:[dpqk]|d[pq]|qi)\\{0,3}["']?[ ]?:[ ]?\\{0,3}["']?([\w-]{22,}+)""", re.ASCII
)
_KEY_START = re.compile(rf"\+?(?:{_FIRST_CHARACTERS}).{{20}}")
_ENCODED_PEM = re.compile(r"\+?(LS0tLS1CRUdJTi[A-Za-z0-9]{34})")
_ESCAPE = re.compile(
    r"(?P<line>\\{1,8}(?:[nr]|u000[aAdD])|%0[AD]|&\#(?:1[03]|x[AaDd]);|<br ?/?>)"
    r"|(?P<symbol>\\{1,8}(?:/|u00(?:2[bB]|3[dD]))|%(?:2[BF]|3D)|&\#(?:43|x2[Bb]);)"
    r"|\\{1,8}t|%20|(?:\x1b|\\u001b)\[[\d;]{0,20}[mK]"
)
# Once escapes are replaced, `\v` is an escaped line break and `\1` pads an escaped symbol.
_PART = re.compile(
    r"(?P<marker>(?:BEGIN|END)[ +][A-Z0-9 +]{1,50}-{4}|(?<=-----)END|Private-MAC"
    r"|(?:Private|Public)-Lines:|\0{20,})"
    r"|[A-Za-z0-9+/\x01]{16,}+={0,2}"
)
_PRIVATE = re.compile(r"PRIVATE[ +]{1,3}KEY|Private")
_UP_TO_LAST_BASE64 = re.compile(r".*[A-Za-z0-9+/=]", re.DOTALL)
_SHORT_LAST_LINE = re.compile(
    r"""\s{1,40}+[A-Za-z0-9+/]++(?=["']?[ \t]*$)|.{0,20}[\n\v].{0,200}?\w=+(?![\w"'$])""",
    re.MULTILINE,
)
_LINE_START = re.compile(r"(?:\A|[\n\v]|\d[:\t-])[ \t#>+-]{0,12}\Z")
_LINE_END = re.compile(r"""[ \t$"',+\\]{0,8}(?:[\r\n\v]|\Z)""")
_WIDTHS = (64, 70)  # of PEM and of OpenSSH
_HEADER_LINES, _GAP_LINES = 8, 3
_GAP_CHARS = 1_000

Part = re.Match[str]


def find_private_keys(text: str) -> Iterator[Found]:
    if re.search(_WEB_KEY, text):
        yield from (Found(*member.span(1), "key") for member in _PRIVATE_MEMBER.finditer(text))
    opening: Part | None = None
    block: list[Part] = []
    for part in _PART.finditer(_ESCAPE.sub(_unescaped, text)):
        if part["marker"]:
            yield from _keys_in(block, opening, part)
            opening, block = part, []
        elif _is_base64(part):
            if block and not _are_near(block[-1], part, _GAP_LINES):
                yield from _keys_in(block, opening, None)
                opening, block = None, []
            block.append(part)
    yield from _keys_in(block, opening, None)


def unfinished_key(text: str) -> int:
    """Where a key begins that may go on after this text. If there is none, the text's length."""
    start = text.rfind("-----BEGIN")
    if start < 0 or "-----END" in text[start:] or "PRIVATE KEY" not in text[start : start + 60]:
        return len(text)
    end = max((found.end for found in find_private_keys(text[start:])), default=0)
    return start if len(text) - start - end <= _GAP_CHARS else len(text)


def _unescaped(escape: Part) -> str:
    """Replace an escape by text of the same length, so that positions stay true."""
    if escape.lastgroup == "symbol":
        return "/".rjust(len(escape[0]), "\x01")
    return ("\v" if escape.lastgroup == "line" else " ") * len(escape[0])


def _is_base64(part: Part) -> bool:
    """Whether a piece is base64, rather than a path or a long name."""
    text, piece = part.string, part[0]
    if len(piece) >= 40 and piece.count("/") <= len(piece) // 10:
        return True
    is_whole_line = text[part.start() - 1] in "\n\v" and _LINE_END.match(text, part.end())
    return bool(is_whole_line) or _is_noise(part)


def _is_noise(piece: Part) -> bool:
    """Whether a piece looks like random base64. A hexadecimal digest does not."""
    characters = piece[0].replace("\x01", "")
    return not (characters.islower() or characters.isupper()) and looks_random(characters)


def _is_full_line(piece: Part) -> bool:
    width = len(piece[0]) - piece[0].count("\x01")
    is_added = piece[0][0] == "+" and width - 1 in _WIDTHS  # in a diff
    return (width in _WIDTHS or is_added) and piece[0][-1] != "="


def _are_near(first: Part, second: Part, lines: int) -> bool:
    start, end = first.end(), second.start()
    return end - start <= _GAP_CHARS and first.string.count("\n", start, end) <= lines


def _keys_in(block: list[Part], opening: Part | None, closing: Part | None) -> Iterator[Found]:
    if not block:
        return
    first, last = block[0], block[-1]
    if not (opening and opening[0][0] in "BP" and _are_near(opening, first, _HEADER_LINES)):
        opening = None
    if not (closing and closing[0][0] in "EP" and _are_near(last, closing, _GAP_LINES + 2)):
        closing = None
    marker = opening or closing
    if marker is None or marker[0] == "END":
        yield from _unmarked(block)
    elif _PRIVATE.search(marker[0]):
        yield Found(first.start(), _end(last, closing), "key")


def _end(last: Part, closing: Part | None) -> int:
    """Where a key ends. Its last line may be too short to be known as base64."""
    text = last.string
    if closing is None:
        short = _SHORT_LAST_LINE.match(text, last.end()) if _is_full_line(last) else None
        return (short or last).end()
    line = max(text.rfind(each, last.end(), closing.start()) for each in "\n\v")
    rest = _UP_TO_LAST_BASE64.match(text, last.end(), closing.start() if line < 0 else line)
    return (rest or last).end()


def _unmarked(block: list[Part]) -> Iterator[Found]:
    """Find keys without markers, line by line, since other settings may stand between lines."""
    is_key = is_certificate = False
    for above, piece, below in zip([None, *block], block, [*block[1:], None], strict=False):
        if not (above and _is_full_line(above) and _are_near(above, piece, 1)):
            is_key = _starts_key(piece[0])
            is_certificate = piece[0].lstrip("+").startswith(("MII", "LS0t"))
        is_key = is_key or (not is_certificate and _is_cut_out(piece, below))
        if is_key:
            yield Found(*piece.span(), "key")


def _starts_key(piece: str) -> bool:
    if pem := _ENCODED_PEM.match(piece):
        return b"PRIVATE KEY" in b64decode(pem[1])
    return bool(_KEY_START.match(piece))


def _is_cut_out(piece: Part, below: Part | None) -> bool:
    """Whether it looks like a line from the middle of a key. A certificate's looks the same."""
    text, start = piece.string, piece.start()
    if not (_is_full_line(piece) and _is_noise(piece)) or text.endswith("sha384-", 0, start):
        return False
    if below and _is_full_line(below) and _are_near(piece, below, 1):
        return True
    is_alone = _LINE_START.search(text, max(0, start - 16), start)
    return bool(is_alone and _LINE_END.match(text, piece.end()))
