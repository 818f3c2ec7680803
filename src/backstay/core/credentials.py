"""Finding credentials in a text: given ones in any usual encoding, and others by their format.

Every pattern starts with a literal, which `re` searches for quickly, and none can fail after
reading without bound from many places. That keeps the time linear. Each also has a hint, in RE2's
syntax, which matches wherever the pattern might: one pass over all hints clears most texts.
"""

import re
from base64 import b64encode
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Found(NamedTuple):
    start: int
    end: int
    kind: str


_SHORT = 6
_HINT_CHARS = 12
_JSON_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_BACKSLASHES = r"\\{1,4}"  # JSON inside JSON doubles them
_LINE_BREAK = r"(?:\r?\n {0,12}|(?:\\r)?\\n)?"
_BASE64_VARIANTS = {"+": r"(?:[+-]|%2[Bb])", "/": r"(?:\\?/|_|%2[Ff])"}


class Secret:
    """Finds one known value: as it is, percent-encoded, JSON-escaped, or inside base64."""

    def __init__(self, value: str) -> None:
        written = [_spellings(piece) for piece in re.findall(r"\\+|.", value, re.DOTALL)]
        data = value.encode(errors="surrogatepass")
        if len(value) < _SHORT:  # it would turn up inside harmless words, and in any base64
            self.hint = f"{''.join(written)}|{re.escape(b64encode(data).decode())}"
            self._forms = [(re.compile(rf"(?<![^\W_])(?:{self.hint})(?![^\W_])"), 0)]
        else:
            encoded = [_base64(data, offset) for offset in range(3)]
            self.hint = "|".join("".join(form[:_HINT_CHARS]) for form in (written, *encoded))
            self._forms = [
                (re.compile("".join(form)), shared)
                for form, shared in zip((written, *encoded), (0, 0, 1, 1), strict=True)
            ]
        self.reach = 2 * len(value) + 10 * sum(not _is_plain(character) for character in value)
        """No form of the value is longer than this."""

    def find(self, text: str) -> Iterator[Found]:
        for pattern, shared in self._forms:  # in base64 it may share the character before it
            for match in pattern.finditer(text):
                start = match.start()
                start -= shared if text[start - 1 : start].isalnum() else 0
                yield Found(start, match.end(), "secret")


def _is_plain(character: str) -> bool:
    return character.isascii() and character.isalnum()


def _spellings(character: str) -> str:
    if _is_plain(character):
        return character
    if character[0] == "\\":  # match the whole run at once, or backtracking would multiply
        return rf"(?:\\|%(?:25)?5[Cc]){{{len(character)},{4 * len(character)}}}"
    utf8, utf16 = (character.encode(name, "surrogatepass") for name in ("utf-8", "utf-16-be"))
    percent = "".join(f"%(?:25)?{byte:02x}" for byte in utf8)
    escaped = "".join(f"{_BACKSLASHES}u{unit}" for unit in utf16.hex(" ", 2).split())
    forms = [f"(?i:{percent}|{escaped})"]
    if character in "\"'/" or character in _JSON_ESCAPES:
        forms.append(_BACKSLASHES + re.escape(_JSON_ESCAPES.get(character, character)))
    forms += {" ": [r"\+"], "\n": [r"\r\n", r"\\r\\n"]}.get(character, [])
    return f"(?:{'|'.join([*forms, re.escape(character)])})"


def _base64(data: bytes, offset: int) -> list[str]:
    """A pattern for each character that `data` alone decides, and one for what may follow them."""
    encoded = b64encode(bytes(offset) + data).decode()
    bits = 8 * (offset + len(data))
    first, *rest = (_BASE64_VARIANTS.get(c, c) for c in encoded[(8 * offset + 5) // 6 : bits // 6])
    tail = r"[A-Za-z0-9+/_-]?(?:=|%3[Dd]){0,2}" if bits % 6 else ""
    return [first, *(_LINE_BREAK + character for character in rest), tail]


@dataclass(frozen=True)
class _Format:
    """A regular expression for a kind of credential, with its RE2 hint."""

    source: str
    hint: str

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(self.source, re.ASCII)


def _token(prefix: str, rest: str, *, not_after: str = "A-Za-z0-9", hint: str = "") -> _Format:
    """The format of a word that starts with `prefix`, which may follow `\\n` or `%3D`."""
    start = re.escape(prefix)
    edge = rf"(?<![{not_after}]{start})|(?<=\\[nrt]{start})|(?<=%[0-9A-F]{{2}}{start})"
    return _Format(f"{start}(?:{edge}){rest}", start + (hint or rest))


_TOKENS = [
    _token("sk-", r"(?:(?:ant|proj|or|svcacct|admin)-[\w-]{20,}|[A-Za-z0-9][\w-]{19,})"),
    _token("sk_", r"(?:live|test)_[A-Za-z0-9]{16,}"),  # Stripe
    _token("rk_", r"(?:live|test)_[A-Za-z0-9]{16,}"),
    _token("whsec_", r"[A-Za-z0-9]{24,}"),
    _token("gh", r"[pousr]_[A-Za-z0-9]{30,}"),  # GitHub
    _token("github_pat_", r"\w{30,}"),
    _token("glpat-", r"[\w-]{20,}"),  # GitLab
    _token("xox", r"[abeprs]-[A-Za-z0-9-]{10,}"),  # Slack
    _token("xapp-", r"\d-[A-Za-z0-9-]{10,}"),
    _token("hooks.slack.com/services/", r"(?P<value>[\w/]{20,})"),
    _token("AKIA", r"[A-Z0-9]{16}\b"),  # AWS
    _token("ASIA", r"[A-Z0-9]{16}\b"),
    _token("AIza", r"[\w-]{35,}"),  # Google
    _token("ya29.", r"[\w-]{20,}"),
    _token("GOCSPX-", r"[\w-]{20,}"),
    _token("hf_", r"[A-Za-z0-9]{30,}"),  # Hugging Face
    _token("gsk_", r"[A-Za-z0-9]{40,}"),  # Groq
    _token("xai-", r"[A-Za-z0-9]{40,}"),
    _token("npm_", r"[A-Za-z0-9]{36,}"),
    _token("pypi-", r"AgE[\w-]{40,}"),
    _token("SG.", r"[\w-]{16,64}\.[\w-]{16,}"),  # SendGrid
    _token("AccountKey=", r"(?P<value>[A-Za-z0-9+/]{40,}={0,2})"),  # Azure
    _token("AGE-SECRET-KEY-1", r"[A-Z0-9]{50,}"),
    _token("eyJ", r"[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*", not_after=r"\w-", hint=r"[\w-]+\."),  # JWT
]
_AWS_SECRET = r"""["']?[ \t\r\n]{0,3}[:=][ \t\r\n]{0,3}["']?(?P<value>[A-Za-z0-9+/]{40})"""
_BY_CONTEXT = [
    _token("Bearer ", r"(?=[\w.~+/-]{0,40}\d)(?P<value>[\w.~+/-]{19,}[\w=]=*)", hint=r"\S{20}"),
    _token("uthorization", r"""["']?: ["']?Basic (?P<value>[A-Za-z0-9+/]{8,}=*)""", not_after="_"),
    _token("secret_access_key", _AWS_SECRET),
    _token("SECRET_ACCESS_KEY", _AWS_SECRET),
    _token("SecretAccessKey", _AWS_SECRET),
    # A key in the place of a URL's user, as in a Sentry DSN or a git remote.
    _Format(r"://(?P<value>[A-Za-z0-9]{32,128}):?@(?=\w)", r"://[A-Za-z0-9]{32}"),
]
_WORDS = re.compile(r"(?:[a-z]{1,15}\d{0,4}[-_])+[a-z]{0,15}\d{0,4}")  # sk-learn-pipeline-example
_SAMPLE = re.compile(r"example|[-_]your[-_]|x{8}", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"""://([^\s/:@"'\0]{0,128}):([^\s/"'\0]{1,256})@(?=[\w\[])""")
_ARGUMENT = (
    r"""["']?(?P<password>(?<=')[^'\n\0]{1,256}|(?<=")[^"\n\0]{1,256}"""
    r"""|[^\s"'`;\0-][^\s"'`;\0]{0,256})"""
)
_ARGUMENTS = r"(?:[ ][^\s|;&]{1,100}){0,12}?[ ]"
_ORACLE_LOGIN = r"""[\w$#]{1,128}/"?(?P<password>[^\s"@\0]{1,256})"?@"""
# Passwords that are known only by their position. A base64 password in a URL may hold a slash.
_BY_POSITION = [
    _Format(source, hint)
    for source, hint in [
        (rf"mysql(?:dump|admin)?{_ARGUMENTS}-p{_ARGUMENT}", "mysql.* -p"),
        (rf"sshpass -p ?{_ARGUMENT}", "sshpass -p"),
        (rf" login{_ARGUMENTS}-p {_ARGUMENT}", " login.* -p "),
        (rf"redis-cli{_ARGUMENTS}-a {_ARGUMENT}", "redis-cli.* -a "),
        (rf"""curl{_ARGUMENTS}(?:-u|--user) ["']?[\w.@-]{{1,100}}:{_ARGUMENT}""", "curl.* --?u"),
        (rf"IDENTIFIED (?:WITH \w{{1,40}} )?BY (?=['\"]){_ARGUMENT}", "IDENTIFIED "),
        (rf"identified (?:with \w{{1,40}} )?by (?='){_ARGUMENT}", "identified .*by '"),
        (rf"jdbc:oracle:\w{{1,8}}:{_ORACLE_LOGIN}", "jdbc:oracle:"),
        (rf"sqlplus(?: -\w{{1,8}}){{0,4}} {_ORACLE_LOGIN}", "sqlplus "),
        (r":5432:[\w*-]{1,64}:[\w*.@-]{1,64}:(?P<password>[^\s\0]{1,256})", ":5432:"),  # .pgpass
        (r""":(?P<password>[^\s:"'\0]{1,256})@tcp\(""", r"@tcp\("),  # MySQL, in Go
        (
            r"://(?<!http://)(?<!https://)[\w.-]{0,128}:(?!\d+/)(?P<password>[\w+=-]{0,128}/[\w+/=-]{0,128})@(?=\w)",
            r"://[\w.-]*:[\w+/=-]+@",
        ),
    ]
]
_TEMPLATE = re.compile(
    r"[$#\\]?[<{(\[].*[>})\]]|%(?:\(\w+\))?[sv]|%[A-Z_]+%|\*+|[xX]+|\.+"
    r"|\$(?:[A-Z0-9_]+|[a-z0-9]+_[a-z0-9_]+|[A-Za-z_]+\d?)"  # a password may begin with $ too
)
# Passwords from manuals and development set-ups. They are too easy to guess to be secrets.
_SAMPLE_PASSWORDS = (
    "password|passwd|pass|pwd|pw|secret|changeme|example|dummy|test|dev|local|my|your|db|tiger"
)
_KINDS_OF_CHARACTER = re.compile(r"[A-Z]+|[a-z]+|[0-9]+")
_LONG_WORD = re.compile(r"[A-Z]?[a-z]{3,}")


def looks_random(text: str) -> bool:
    """Whether capitals, small letters and digits alternate as often as chance makes them."""
    text = text[:100]
    if len(text) < 16 or len(_KINDS_OF_CHARACTER.findall(text)) < 0.35 * len(text):
        return False
    return sum(map(len, _LONG_WORD.findall(text))) < 0.7 * len(text)


def find_tokens(text: str) -> Iterator[Found]:
    """Keys and tokens of well-known formats, and passwords in URLs and commands."""
    for each in (*_TOKENS, *_BY_CONTEXT):
        for match in each.pattern.finditer(text):
            if not (_WORDS.fullmatch(match[0]) or _SAMPLE.search(match[0])):
                yield Found(*match.span(match.lastgroup or 0), "token")
    for match in _URL_PASSWORD.finditer(text):
        if not _is_sample_password(match[2], user=match[1]):
            yield Found(*match.span(2), "password")
    for each in _BY_POSITION:
        for match in each.pattern.finditer(text):
            if not _is_sample_password(match["password"], user="root"):
                yield Found(*match.span("password"), "password")


def _is_sample_password(password: str, *, user: str) -> bool:
    """Whether it is a sample: `$(DB_PASSWORD)`, `changeme`, or `app_pass` for the user `app`."""
    rest = re.sub(_SAMPLE_PASSWORDS, "", password.lower().removeprefix(user.lower()))
    return bool(_TEMPLATE.fullmatch(password)) or not rest.strip("-_")


TOKENS_HINT = "|".join(
    [*(each.hint for each in (*_TOKENS, *_BY_CONTEXT, *_BY_POSITION)), r"://[^\s/:@]*:[^\s/]+@"]
)


def prefilter(*hints: str) -> Callable[[bytes], bool]:
    """A quick test of whether any of these hints is in a text, given as UTF-8."""
    import re2

    if not hints:
        return lambda data: False
    options = re2.Options()
    options.encoding, options.never_capture = re2.Options.Encoding.LATIN1, True
    options.log_errors = False
    try:
        search = re2.compile("|".join(hints).encode(errors="surrogatepass"), options).search
    except re2.error:  # too large
        return lambda data: True
    return lambda data: search(data) is not None
