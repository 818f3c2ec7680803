"""Matching shell commands with patterns such as `pytest *`.

To be allowed, a line must keep to a small part of the shell's syntax, which every shell reads as
we do. To be denied, it may be any bash, so that is parsed in full.
"""

import posixpath
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

_PIECE = r"""'[^']*'|"(?:[^"$`\\]|\\[^\n]|\$[?|)/ ]|\$(?="))*+"|\\[^\n]|\$\?"""
_TOKEN = re.compile(
    rf"""
      (?P<blank>[ \t]++(?:\\\n[ \t]*+)*+ | \#[^\n]*+)
    | (?P<redirect>
          (?<=[ \t])(?:2>&1 | 1?>&2 | (?:[12]?>>?|<)[ ]*/dev/null)(?=[ \t\n;&|]|\Z)
        | &>[ ]*/dev/null(?=[ \t]*(?:[\n;&|]|\Z))  # dash would run any word that follows
      )
    | (?P<separator>&& | \|[|&]? | [;&\n])
    | (?P<word>(?:{_PIECE}|[^ \t\n'"$`\\;&|<>(){{}}\0])++)
    """,
    re.VERBOSE,
)
_QUOTED = re.compile(rf"(?s){_PIECE}")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*\+?=", re.ASCII)
# Bash evaluates a subscript in the arguments of these, even in quotes: `test -v 'a[$(rm x)]'`.
_EVALUATES = re.compile(r"\[|test|printf|read|let|declare|typeset|local|export|unset|wait")

# What each filter may be given. None of it names a file or a program.
_TEXT, _COUNT = r"\0(?!-)[^\0]*", r"\0?[+-]?\d+"
_GREP_OPTIONS = rf"(?:\0-[EFPGivwxcnhoqsa]+|\0-[ABCm]{_COUNT}|\0--color=\w+)*"
_FILTERS = {
    "cat": r"(?:\0-[nAv])*",
    "cut": rf"(?:\0-[cbf]\0?[\d,-]+|\0-d(?:[^\0]|{_TEXT}))+",
    "grep": rf"{_GREP_OPTIONS}(?:{_TEXT}|(?:\0-e\0[^\0]*)+){_GREP_OPTIONS}",
    "head": rf"(?:\0-[nc]{_COUNT}|\0-\d+)?",
    "sed": r"\0-n\0\d+(?:,(?:\d+|\$))?p",
    "sort": r"(?:\0-[nruhfVs]+|\0-k\0?[\d,.nr]+|\0-t\0?[^\0])*",
    "tail": rf"(?:\0-[nc]{_COUNT}|\0-\d+)?",
    "tr": rf"(?:\0-[cds]+)*(?:{_TEXT}){{1,2}}",
    "uniq": r"(?:\0-[cdui]+)*",
    "wc": r"(?:\0-[lwcm]+)*",
}
_JOB_LOG = re.compile(r"/[\w./-]*/backstay-\w+/job-\w+\.log")

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "eval", "su", "watch"}
_RUNNERS = _SHELLS | {
    *("builtin", "bundle", "command", "conda", "doas", "env", "exec", "find", "flock", "nice"),
    *("nohup", "npx", "pipenv", "poetry", "setsid", "stdbuf", "sudo", "time", "timeout", "uv"),
    *("uvx", "xargs", "python", "python3"),
}
_NESTING = 8


@dataclass
class _Simple:
    """One command of a line."""

    before: str
    after: str = ""
    """With `before`, the separators around it."""
    typed: list[str] = field(default_factory=list)

    @property
    def words(self) -> list[str]:
        return [_QUOTED.sub(_unquoted, word) for word in self.typed]

    @property
    def assignments(self) -> int:
        """The number of `NAME=value` words before the program."""
        others = (at for at, word in enumerate(self.typed) if not _ASSIGNMENT.match(word))
        return next(others, len(self.typed))

    def expands(self, words: slice = slice(None), signs: str = "*?[~") -> bool:
        return any(sign in _QUOTED.sub("", word) for word in self.typed[words] for sign in signs)


class _NotPlain(ValueError):
    """A line uses more of the shell than words and separators. The message is where."""


def check_pattern(pattern: str) -> None:
    """Raise `ValueError` if no command can match the pattern."""
    _rules(pattern)


def unallowed(
    command: str,
    patterns: Sequence[str],
    folder: str = "/",
    resolve: Callable[[str], str] = posixpath.normpath,
) -> str | None:
    """The first part of a line that no pattern covers, or None if all of it is allowed.

    Args:
        folder: Where the line starts. It may `cd` within this.
        resolve: Follows the links in a path.
    """
    try:
        commands = _simple_commands(command)
    except _NotPlain as error:
        return str(error)
    rules = _usable(patterns)
    # A `cd` may fail or be skipped, so the shell can be in any of several places.
    anywhere, here = {folder}, {folder}
    for each in commands:
        words = each.words
        if words[0] == "cd" and len(words) == 2 and words[1][:1] != "-" and not each.expands():
            there = {posixpath.normpath(posixpath.join(place, words[1])) for place in here}
            is_inside = all(f"{resolve(p)}/".startswith(posixpath.join(folder, "")) for p in there)
            if is_inside and len(anywhere := anywhere | there) < 2**_NESTING:
                is_certain = each.after == "&&" and not each.before.startswith("|")
                here = there if is_certain else anywhere
                continue
        if not (_is_harmless(each) or any(_allows(rule, each) for rule in rules)):
            return " ".join(each.typed)
        here = here if each.after in ("&&", "|") else anywhere
    return None if commands else command


def denied(command: str, patterns: Sequence[str]) -> str | None:
    """The first command in a script, at any depth, that begins as one of the patterns does."""
    rules = [rule.words[rule.assignments :] for rule in _usable(patterns)]
    found = _commands_in(command, _NESTING) if rules else ()
    return next((" ".join(w) for w in found if any(_denies(rule, w) for rule in rules)), None)


def _simple_commands(line: str) -> list[_Simple]:
    commands, at = [_Simple("")], 0
    while at < len(line):
        if not (token := _TOKEN.match(line, at)):
            raise _NotPlain(re.split(r"\n|\s(?:&&|\|)", line[at:], maxsplit=1)[0])
        if token["separator"] and commands[-1].typed:
            commands[-1].after = token[0]
            commands.append(_Simple(token[0]))
        elif token["word"]:
            commands[-1].typed.append(token[0])
        at = token.end()
    return [each for each in commands if each.typed]


def _unquoted(piece: re.Match[str]) -> str:
    text = piece[0]
    if text[0] == '"':
        return re.sub(r'\\([$`"\\])', r"\1", text[1:-1])
    return text[1:-1] if text[0] == "'" else text.removeprefix("\\")


def _rules(pattern: str) -> list[_Simple]:
    try:
        found = _simple_commands(pattern)
    except _NotPlain as error:
        raise ValueError(f"A pattern is plain words with wildcards, so `{error}` is not.") from None
    if len(found) > 1:
        raise ValueError("Each command of a line is matched by itself. Give a pattern for each.")
    if not found or found[0].assignments == len(found[0].typed):
        raise ValueError("It names no command.")
    *first, last = found[0].typed
    if last.endswith(":*") and last != ":*":  # as Claude Code writes `git diff *`
        found.append(_Simple("", typed=[*first, last.removesuffix(":*"), "*"]))
    return found


def _usable(patterns: Sequence[str]) -> list[_Simple]:
    rules: list[_Simple] = []
    for pattern in patterns:
        with suppress(ValueError):  # an earlier release stored it, and it never matched
            rules += _rules(pattern)
    return rules


def _allows(rule: _Simple, command: _Simple) -> bool:
    words, wanted, at = command.words, rule.words, command.assignments
    if at != rule.assignments or at == len(words) or "=" in words[at]:
        return False
    if words[at] != "[" and command.expands(slice(at, at + 1), "*?["):
        return False
    if _EVALUATES.fullmatch(words[at]):
        if any(re.search(r"(?s)^-v|\[.*[$`]", word) for word in words[at + 1 :]):
            return False
    if wanted[-1] == "*":
        wanted = wanted[:-1]
        words = words[: len(wanted)]
    return len(words) == len(wanted) and all(map(_word_matches, words, wanted))


def _word_matches(word: str, pattern: str) -> bool:
    """Match one word. A wildcard never matches `..`, which would leave the named folder."""
    matches = word == pattern or fnmatchcase(word, pattern)
    return matches and (".." in pattern or ".." not in word.split("/"))


def _is_harmless(command: _Simple) -> bool:
    """Whether it is `true`, or a filter that reads only its pipe or the log of a job."""
    program, *arguments = command.words
    if arguments and _JOB_LOG.fullmatch(arguments[-1]):
        arguments.pop()
    elif command.before not in ("|", "|&"):
        return command.words == ["true"]
    given = "".join(f"\0{word}" for word in arguments)
    return not command.expands() and bool(re.fullmatch(_FILTERS.get(program, "(?!)"), given))


def _commands_in(script: str, depth: int) -> Iterator[list[str]]:
    """The words of each command, also of those that `sudo`, `xargs` or `sh -c` would run."""
    from tree_sitter import Language, Parser
    from tree_sitter_bash import language

    script = script.replace("\\\n", "")
    tree = Parser(Language(language())).parse(script.encode(errors="replace"))
    if tree.root_node.has_error or not depth:  # then any word may begin a command
        for line in re.split(r"[\n;&|]", re.sub(r"""['"\\]""", "", script)):
            yield from _tails(re.findall(r"[^\s()`$<>]+", line))
        return
    nodes, documents, has_shell = [tree.root_node], [], False
    while nodes:
        node = nodes.pop()
        nodes += reversed(node.children)
        if node.type in ("heredoc_body", "herestring_redirect"):
            documents.append((node.text or b"").decode().removeprefix("<<<").strip(" '\""))
        if node.type not in ("command", "declaration_command", "unset_command"):
            continue
        parts = [part for part in node.children if not part.type.endswith("redirect")]
        if (outer := node.parent) and outer.type == "redirected_statement":
            # The parser takes the words after `>file` for more files.
            targets = (each.children_by_field_name("destination") for each in outer.children)
            parts += [part for each in targets for part in each[1:]]
        words = [_literal((part.text or b"").decode()) for part in parts]
        while words and _ASSIGNMENT.match(words[0]):
            del words[0]
        is_runner = bool(words) and posixpath.basename(words[0]) in _RUNNERS
        yield from _tails(words) if is_runner else [words]
        if is_runner and not _SHELLS.isdisjoint(map(posixpath.basename, words)):
            has_shell = True
            for word in (word for word in words if re.search(r"[\s;&|]", word)):
                yield from _commands_in(word, depth - 1)
    for document in documents if has_shell else ():
        yield from _commands_in(document, depth - 1)


def _tails(words: list[str]) -> Iterator[list[str]]:
    return (words[at : at + 100] for at in range(len(words)))


def _literal(word: str) -> str:
    with suppress(ValueError):
        return " ".join(shlex.split(word.replace("$'", "'")))
    return word


def _denies(rule: list[str], words: list[str]) -> bool:
    """Whether the words are the rule's, with its options anywhere and any others among them."""
    if not words or not any(fnmatchcase(w, rule[0]) for w in (words[0], words[0].split("/")[-1])):
        return False
    wanted, given = [word for word in rule[1:] if word != "*"], words[1:]
    if wanted and re.fullmatch(r"[a-z][a-z-]*", wanted[0]):  # a subcommand comes first
        # A word after an option may be its value, as in `git -C app push`.
        ends = (at for at, pair in enumerate(zip(words, given, strict=False)) if _is_first(*pair))
        if wanted[0] not in given[: next(ends, len(given)) + 1]:
            return False
    given = given + _letters(given)
    return all(
        any(fnmatchcase(word, each) for word in given)
        for pattern in wanted
        for each in _letters([pattern]) or [pattern]
    )


def _is_first(before: str, word: str) -> bool:
    return not (before.startswith("-") or word.startswith("-"))


def _letters(words: list[str]) -> list[str]:
    """`-r` and `-f`, for `-rf`."""
    return [f"-{c}" for word in words if re.fullmatch(r"-[A-Za-z]+", word) for c in word[1:]]
