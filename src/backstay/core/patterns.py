"""Matching a model's patterns. RE2 takes time linear in the text, whatever the pattern."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from backstay.core import limits
from backstay.core.lookalikes import appearance, likeness, spellings

_GLOB_TOKEN = re.compile(
    r"\*\*[/\\]|\*+|\?|\[[\[\]]\]|\[!?[^\[\]]+(?<!\\)\]|\{[^{}]*\}|\\[\[\](){} ]|.", re.DOTALL
)
_GLOB_WILDCARDS = {"**/": "(?:.*/)?", "**\\": "(?:.*/)?", "**": ".*", "?": "[^/]"}
_NEAR_PATHS = 5


class BadPattern(ValueError):
    pass


def glob_matcher(pattern: str) -> Callable[[str], bool]:
    """Compile a glob. `*` and `?` stay within a name, `**` crosses folders, `{a,b}` is a choice.

    Brackets and braces also match themselves, as in `app/[id]/` and `{{name}}/`. A backslash
    escapes one of them, or is a slash.
    """
    expression = _compile(f"(?s){_translate(pattern)}")
    return lambda path: expression.fullmatch(path.encode(errors="replace")) is not None


class PathSearch:
    """A model's glob pattern. It also finds names that only look like what it spells out."""

    def __init__(self, pattern: str) -> None:
        self.near: list[str] = []
        """While no path matches, the first few that would but for case, spacing or escapes."""
        self._matches = glob_matcher(appearance(pattern))
        self._nearly: list[Callable[[str], bool]] = []
        for loose in dict.fromkeys(map(_loosely, spellings(pattern))):
            with suppress(BadPattern):
                self._nearly.append(glob_matcher(loose))

    def matches(self, path: str) -> bool:
        if self._matches(appearance(path)):
            self._nearly, self.near = [], []
            return True
        if len(self.near) < _NEAR_PATHS and any(near(_loosely(path)) for near in self._nearly):
            self.near.append(path)
        return False


class LineSearch:
    """A model's regular expression, searched for line by line."""

    def __init__(self, pattern: str) -> None:
        self._expression = _compile(f"(?m){pattern}", within_lines=True)

    def excerpts(self, data: bytes) -> Iterator[str]:
        """`line: text` for each matching line of UTF-8 `data`; around the match, if it is long."""
        data = data.replace(b"\r\n", b"\n")
        reach, at, line, counted = limits.GREP_CONTEXT_BYTES, 0, 1, 0
        while at < len(data) and (match := self._expression.search(data, at)):
            found = match.start()
            start = data.rfind(b"\n", 0, found) + 1
            if start == len(data):
                return
            end = data.find(b"\n", found) % (len(data) + 1)
            line, counted = line + data.count(b"\n", counted, start), start
            if end - start <= 3 * reach:
                yield f"{line}: {data[start:end].decode()}"
                at = end + 1
                continue
            left, right = (
                max(start, found - reach),
                min(end, match.end() + reach, found + 2 * reach),
            )
            column = len(data[start:found].decode(errors="ignore")) + 1
            text = data[left:right].decode(errors="ignore")
            yield f"{line}: [column {column}] {'…' * (left > start)}{text}{'…' * (right < end)}"
            at = end + 1 if right == end or match.end() >= end else max(right - reach, match.end())


def _loosely(path: str) -> str:
    return "/".join(map(likeness, path.split("/")))


def _translate(pattern: str) -> str:
    import re2

    def translate(match: re.Match[str]) -> str:
        token = match[0]
        if token[0] in "*?":
            return _GLOB_WILDCARDS.get(token, "[^/]*")
        if token[0] == "\\":
            return rf"[\\/]?{re2.escape(token[1])}" if token[1:] else r"[\\/]"
        if len(token) == 1:
            return str(re2.escape(token))
        if token[0] == "{":
            choices = list(map(_translate, token[1:-1].split(",")))
            return f"(?:{'|'.join(choices)}|[{{]{','.join(choices)}[}}])"
        literal = re2.escape(token)
        if any(low > high for low, high in re.findall("(.)-(.)", token[1:-1])):
            return str(literal)  # no set of characters, as in [user-id]
        members = token[1:-1].replace("\\", "\\\\").replace("[", r"\[").replace("]", r"\]")
        return f"(?:[{re.sub('^!', '^/', members)}]|{literal})"

    return _GLOB_TOKEN.sub(translate, pattern)


def _compile(pattern: str, *, within_lines: bool = False) -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    options.never_nl = within_lines
    options.never_capture = True
    try:
        return re2.compile(pattern.encode(errors="replace"), options)
    except re2.error as error:
        reason = error.args[0]
        raise BadPattern(
            reason.decode(errors="replace") if isinstance(reason, bytes) else reason
        ) from None
