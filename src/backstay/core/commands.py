"""Deciding whether a shell command is covered by patterns such as `pytest *`."""

import re
import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase

# The only shell syntax that is allowed: literal words, quotes without expansion, and separators.
_TOKEN = re.compile(
    r"""
      (?P<redirect>(?<=[ \t])(?:2>&1|2>/dev/null|>/dev/null)(?=[\s;&|]|$))
    | (?P<separator>&&|\|\||[;|\n])
    | (?P<word>(?:'[^']*'|"[^"$`\\]*"|[^\s'"$`\\;&|<>(){}\#\x00])++)
    | [ \t]+
    """,
    re.VERBOSE | re.ASCII,
)


def is_allowed(command: str, patterns: Sequence[str]) -> bool:
    """Whether every command in a line or pipeline matches one of the patterns."""
    commands = _simple_commands(command)
    rules = [shlex.split(pattern) for pattern in patterns]
    return bool(commands) and all(
        any(_matches(words, rule) for rule in rules) for words in commands
    )


def _simple_commands(command: str) -> list[list[str]]:
    """The words of each command, or nothing if the line uses any other shell feature."""
    commands: list[list[str]] = [[]]
    at = 0
    while at < len(command):
        token = _TOKEN.match(command, at)
        if token is None:
            return []
        if token["separator"]:
            commands.append([])
        elif token["word"]:
            commands[-1] += shlex.split(token["word"])
        at = token.end()
    commands = [words for words in commands if words]
    # After NAME=value, it is the next word that the shell runs.
    return [] if any("=" in words[0] for words in commands) else commands


def _matches(words: list[str], rule: list[str]) -> bool:
    if rule[-1:] == ["*"]:
        rule = rule[:-1]
        words = words[: len(rule)]
    return len(words) == len(rule) and all(map(_word_matches, words, rule))


def _word_matches(word: str, pattern: str) -> bool:
    """Match one word. A wildcard never matches `..`, which would leave the named folder."""
    return fnmatchcase(word, pattern) and (".." in pattern or ".." not in word.split("/"))
