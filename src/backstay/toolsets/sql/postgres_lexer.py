"""A lexer for PostgreSQL. sqlglot may disagree with the server on where a string ends."""

import re
import string
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from backstay.toolsets.sql.statements import Refused

_LETTER = r"A-Za-z_\x80-\U0010ffff"
_TOKEN = re.compile(
    rf"""
      (?P<gap>     [ \t\n\r\f\v]+ | --[^\n\r]* )
    | (?P<comment> /\* )
    | (?P<string>  [eE]'(?:[^'\\]|\\.|'')*+' | (?:[uU]&|[bBxXnN])?'(?:[^']|'')*+'
                 | (?P<tag>\$(?:[{_LETTER}][{_LETTER}0-9]*)?\$) .*? (?P=tag) )
    | (?P<bad>     [eE]?' | [uU]&" | \$ )
    | (?P<name>    "(?:[^"]|"")++" | [{_LETTER}][{_LETTER}0-9$]* )
    | (?P<number>  [0-9][0-9_.]* (?:[eE][-+]?[0-9]+)? )
    | (?P<mark>    . )
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_OPERATOR = re.compile(r"[-+*/<>=~!@#%^&|`?]{2,}")
_BEFORE_QUERY = (";", "(", ")", "union", "intersect", "except", "all", "distinct")
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_UNCLOSED = 'The SQL has an unclosed quote or comment, a parameter such as $1, or a U&"name".'


class Mention(NamedTuple):
    """A name in a statement. It may as well be a keyword."""

    name: str
    qualifier: str | None
    """The name before its dot, if it has one."""
    is_called: bool
    start: int
    end: int


def split(sql: str) -> list[str]:
    """Split `sql` into one-line statements without comments, with `TABLE t` spelled out."""
    statements: list[list[str]] = [[]]
    last, depth = ";", 0
    for kind, text in _tokens(sql):
        depth += (text == "(") - (text == ")")
        if depth < 0 or (depth and text == ";"):  # either could break out of what we wrap it in
            raise Refused("The SQL's parentheses do not match.")
        if kind == "gap":
            statements[-1].append(" ")
            continue
        begins_query, last = last in _BEFORE_QUERY, text.lower()
        if text == ";":
            statements.append([])
        else:
            statements[-1].append("SELECT * FROM" if last == "table" and begins_query else text)
    return [text for pieces in statements if (text := "".join(pieces).strip(" "))]


def mentions(sql: str) -> list[Mention]:
    tokens, end = [], 0
    for kind, text in _tokens(sql):
        end += len(text)
        if kind != "gap":
            tokens.append((kind, _name(text) if kind == "name" else text, end - len(text), end))
    edge = ("gap", "", 0, 0)
    tokens = [edge, edge, *tokens, edge]
    found = []
    for place, (kind, name, start, end) in enumerate(tokens):
        if kind == "name":
            qualifier = tokens[place - 2][1] if tokens[place - 1][:2] == ("mark", ".") else None
            found.append(
                Mention(name, qualifier, tokens[place + 1][:2] == ("mark", "("), start, end)
            )
    return found


def marks(sql: str) -> str:
    """Return the statement's punctuation and operators, with a space for every other token."""
    return "".join(text if kind == "mark" else " " for kind, text in _tokens(sql))


def with_plain_operators(sql: str) -> str:
    """Replace each long operator by `+`. Extensions add their own, which no parser can know."""

    def plain(match: re.Match[str]) -> str:
        return match[0] if match[0] in ("=>", "<=", ">=", "<>", "!=") else " + "

    runs = groupby(_tokens(sql), key=lambda token: token[0] == "mark")
    texts = ((is_marks, "".join(text for _, text in run)) for is_marks, run in runs)
    return "".join(_OPERATOR.sub(plain, text) if is_marks else text for is_marks, text in texts)


def _name(text: str) -> str:
    return text[1:-1].replace('""', '"') if text[0] == '"' else text.translate(_LOWER)


def _tokens(sql: str) -> Iterator[tuple[str, str]]:
    place = 0
    while match := _TOKEN.match(sql, place):
        kind, place = str(match.lastgroup), match.end()
        if kind == "bad" or match[0] == '"':
            raise Refused(_UNCLOSED)
        if kind == "comment":
            kind, place = "gap", _end_of_comment(sql, place)
        yield kind, sql[match.start() : place]


def _end_of_comment(sql: str, start: int) -> int:
    depth = 1
    for edge in _COMMENT_EDGE.finditer(sql, start):
        if not (depth := depth + (1 if edge[0] == "/*" else -1)):
            return edge.end()
    raise Refused(_UNCLOSED)
