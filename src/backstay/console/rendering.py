"""From text to HTML. Whatever a model, tool or artifact says is escaped here or by Jinja."""

import json
import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlencode

from fastapi import Response
from jinja2 import Environment, PackageLoader, StrictUndefined
from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup, escape
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_all_lexers, get_lexer_by_name

from backstay.console import charts
from backstay.core import limits
from backstay.core.codec import digest
from backstay.core.diffs import is_removal
from backstay.core.money import format_usd
from backstay.core.text import printable
from backstay.store.sent import describe_part
from backstay.store.timeline import describe_call, parsed

STATIC = {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}

# Part of each static file's address, so that a browser can keep the file until it changes.
_EDITION = digest(b"".join(data for _, data in sorted(STATIC.items())))
# By file pattern, and then by name. Several lexers claim some patterns, such as *.sql.
_LEXERS = [(names, globs) for _, names, globs, _ in get_all_lexers(plugins=False) if names]
_LANGUAGES = {glob.lower(): names[0] for names, globs in _LEXERS for glob in globs} | {
    key: names[0] for names, _ in _LEXERS for name in names for key in (name, f"*.{name}")
}
# SVG is left out, since it can hold scripts.
_IMAGES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".gif": "gif", ".webp": "webp"}
_HUNK = re.compile(r"@@ -(\d+)(?:,\d+)? \+(\d+)")
_INVISIBLE = re.compile(
    "[\x7f-\x9f\xad\u200b\u2028-\u202e\u2060-\u206f\u3164\ufeff\U000e0000-\U000e0fff]"
    # Emoji and some scripts need these, but only one or two after a character of their own.
    "|(?:^|(?<=[\0-\x7f]))[\u200c-\u200f\ufe00-\ufe0f]+(?!\u20e3)|[\u200c-\u200f\ufe00-\ufe0f]{3,}"
)
_ELSEWHERE = re.compile(r"[a-z][a-z0-9+.-]*:|//", re.IGNORECASE)

Place = tuple[str, str]
"""A workspace, and the path of an artifact in it."""


class DiffLine(NamedTuple):
    kind: str
    old: int | str
    new: int | str
    text: str


def page(template: str, **values: Any) -> Response:
    return Response(_templates.get_template(template).render(values), media_type="text/html")


@lru_cache(maxsize=64)
def code(text: str, name: str = "") -> Markup:
    """Highlight `text` as the language, or the type of file, that `name` gives."""
    text = _spelled_out(printable(text))
    language = _LANGUAGES.get(name.lower()) or _LANGUAGES.get(f"*{posixpath.splitext(name)[1]}")
    # Some lexers take time that grows with the square of a line's length.
    widest = max(map(len, text.split("\n")))
    if not language or len(text) > limits.RENDERED_CHARS or widest > limits.HIGHLIGHTED_LINE_CHARS:
        return escape(text)
    lexer = get_lexer_by_name(language, stripnl=False)
    return Markup(highlight(text, lexer, HtmlFormatter(nowrap=True)))


@lru_cache(maxsize=128)
def markdown(text: str, place: Place | None = None) -> Markup:
    """Render Markdown, with raw HTML as text and images as links. Links start from `place`."""
    if len(text) > limits.RENDERED_CHARS:
        return Markup("<pre>{}</pre>").format(printable(text))
    tokens = _markdown.parse(printable(text.removeprefix("\ufeff")))
    for token in tokens:
        if align := token.attrs.pop("style", None):  # the content policy allows no inline style
            token.attrs["class"] = str(align).removeprefix("text-align:")
        token.children = token.children and list(_sanitized(token.children, place))
    return Markup(_markdown.renderer.render(tokens, _markdown.options, {}))


def sentence(text: str) -> Markup:
    """A sentence of ours, in which backticks mark code. Nothing else in it is markup."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(_shown(text)))))


def _sanitized(tokens: Sequence[Token], place: Place | None) -> Iterator[Token]:
    for token in tokens:
        if token.type == "image":
            yield _linked(Token("link_open", "a", 1, {"href": token.attrs["src"]}), place)
            yield Token("text", "", 0, content=f"Image: {token.content or token.attrs['src']}")
            yield Token("link_close", "a", -1)
        else:
            yield _linked(token, place) if token.type == "link_open" else token


def _linked(link: Token, place: Place | None) -> Token:
    target = str(link.attrs.pop("href"))
    if target.lower().startswith(("http://", "https://", "mailto:")):
        link.attrs |= {"href": target, "rel": "noopener noreferrer", "target": "_blank"}
    elif place and not _ELSEWHERE.match(target) and (file := unquote(target.partition("#")[0])):
        other = posixpath.normpath(posixpath.join(posixpath.dirname(place[1]), file))
        link.attrs["href"] = query(name=place[0], path=other.lstrip("/"))
    return link


def is_long(diff: str) -> bool:
    return diff.count("\n") > limits.SHOWN_DIFF_LINES


def diff_lines(diff: str, is_cut: bool) -> list[DiffLine]:
    """The numbered lines of a diff: all of them, or those at its start and its end."""
    lines, half = list(_numbered(diff)), limits.SHOWN_DIFF_LINES // 2
    if is_cut and len(lines) > 2 * half:
        left_out = f"{len(lines) - 2 * half:,} lines are left out here."
        lines[half:-half] = [DiffLine("note", "", "", left_out)]
    return lines


def _numbered(diff: str) -> Iterator[DiffLine]:
    old, new, has_begun = 0, 0, False
    for line in diff.removesuffix("\n").split("\n"):
        mark, text = line[:1], line[1:].removesuffix("\r")
        if found := _HUNK.match(line):
            old, new, has_begun = int(found[1]), int(found[2]), True
            yield DiffLine("note", "", "", line)
        elif has_begun and mark in ("+", "-", " "):
            kind = {"+": "added", "-": "removed", " ": "same"}[mark]
            yield DiffLine(kind, "" if mark == "+" else old, "" if mark == "-" else new, text)
            old, new = old + (mark != "+"), new + (mark != "-")
        elif not line.startswith(("--- ", "+++ ")):
            yield DiffLine("note", "", "", line)


def image_type(path: str) -> str | None:
    kind = _IMAGES.get(posixpath.splitext(path)[1].lower())
    return kind and f"image/{kind}"


def query(**values: object) -> str:
    return "?" + urlencode({name: v for name, v in values.items() if v not in (None, "")})


def usd(amount: float | None) -> str:
    return format_usd(None if amount is None else Decimal(amount))


def round_usd(amount: float) -> str:
    return usd(amount).removesuffix("00") if 0 < amount < 1 else usd(amount)


def count(number: float) -> str:
    for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{unit}"
    return f"{number:.0f}"


def duration(seconds: float) -> str:
    for size, unit, part, subunit in (
        (86_400, "d", 3_600, "h"),
        (3_600, "h", 60, "m"),
        (60, "m", 1, "s"),
    ):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit} {seconds % size // part:.0f}{subunit}"
    return f"{seconds:.1f}s" if seconds < 10 else f"{seconds:.0f}s"


def moment(at: float, exact: bool = False) -> Markup:
    """A `<time>` element. The page's script makes it local and, unless `exact`, relative."""
    when = datetime.fromtimestamp(at, UTC)
    html = Markup(f'<time datetime="{{}}"{" data-exact" * exact}>{{}}</time>')
    return html.format(when.isoformat(timespec="seconds"), f"{when:%Y-%m-%d %H:%M} UTC")


def pretty(value: object) -> str:
    """JSON that reads back as `value`, even once its invisible characters are spelled out."""
    return _spelled_out(json.dumps(value, indent=2, ensure_ascii=False))


def shortened(text: str, most: int) -> str:
    """The start and the end of a long text. The end often matters most, as with a traceback."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters are left out …]\n{text[-half:]}"


def arguments(args: object, whole: bool) -> dict[str, Any]:
    """A call's arguments by name. Unless they are to be `whole`, a long one is shortened."""
    args, most = parsed(args), limits.SHOWN_ARGUMENT_CHARS
    fields = args if isinstance(args, dict) else {"arguments": args}
    texts = {name: v if isinstance(v, str) else pretty(v) for name, v in fields.items()}
    return fields | {n: shortened(t, most) for n, t in texts.items() if len(t) > most and not whole}


def _shown(value: object) -> object:
    return _spelled_out(printable(value)) if type(value) is str else value


def _spelled_out(text: str) -> str:
    """Escape invisible and direction-changing characters, so that a reviewer sees them."""
    return _INVISIBLE.sub(lambda it: json.dumps(it[0])[1:-1], text)


_markdown = MarkdownIt(
    "js-default",
    {"maxNesting": limits.MARKDOWN_DEPTH, "highlight": lambda text, name, _: str(code(text, name))},
)
_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=_shown,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals |= {"edition": _EDITION, "query": query, "charts": charts, "limits": limits}
_templates.filters |= {
    **{f.__name__: f for f in (code, markdown, diff_lines, usd, count, duration, moment)},
    **{f.__name__: f for f in (sentence, round_usd, pretty, arguments, describe_call)},
    **{f.__name__: f for f in (image_type, is_removal, is_long, shortened, describe_part)},
    "segment": lambda name: quote(name, safe=""),
    "shell_word": shlex.quote,
    "grouped": "{:,}".format,
    "share": charts.share,
}
