"""Telling when calls repeat: what makes two of them the same, and how repeats are counted."""

import json
import posixpath
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from backstay.core import limits, volatile
from backstay.core.codec import digest

_PROSE = {"explanation", "justification", "rationale", "reason", "reasoning", "thought", "thoughts"}
_CLOCK = {"timestamp", "ts"}
_BOUNDS = {"limit", "timeout"}  # if they matter, the result shows it
_PATHS = ("file_path", "path")
_BEFORE_AND_AFTER = [("old_string", "new_string"), ("oldText", "newText"), ("old_str", "new_str")]
_WAITING_TOOL = re.compile(r"sleep|wait|pause", re.IGNORECASE)
_WAITING_COMMAND = re.compile(r"""\bsleep(?: -[a-z]+)?[ (',"]+(?!0(?![.\d]))[\d$]""", re.IGNORECASE)
_COMMANDS = ("command", "cmd", "code", "script")
_NOTHING_DONE = re.compile(
    r"no changes?\b|nothing (?:to|changed)|unchanged|up.to.date|no-?op", re.I
)
_ENDING = re.compile(
    r"(?:exit(?:ed with)?[ _]?(?:code|status)|return_?code)\W{1,4}(\d+)|^\[(?:Timed out|Killed) ",
    re.IGNORECASE | re.MULTILINE,
)
_ENDING_CHARS = 500
_BAD_NEWS = re.compile(
    r"error|fail|exception|traceback|fatal|panic|denied|refused|forbidden|not found|no such", re.I
)
# The steps that make a round of a `Streak`, at least and at most.
_SHORTEST_ROUND, _LONGEST_ROUND = 4, 16


@dataclass(frozen=True)
class Outcome:
    """A tool call and what came of it. Its three digests ignore more and more."""

    tool: str
    args: Mapping[str, object]
    result: str
    raised: bool = False
    only_looks: bool = False
    """The tool is known to change nothing, and to show nothing but files or the model's plan."""

    @cached_property
    def failed(self) -> bool:
        """Whether the tool raised, or its command was killed or had an exit code other than 0."""
        codes = _ENDING.findall(self.result[-_ENDING_CHARS:]) if self._is_command else []
        return self.raised or (bool(codes) and codes[-1] != "0")

    @property
    def _is_command(self) -> bool:
        return any(name in self.args for name in _COMMANDS)

    @property
    def waits(self) -> bool:
        commands = (str(self.args[name]) for name in _COMMANDS if name in self.args)
        return bool(
            _WAITING_TOOL.search(self.tool)
            or any(map(_WAITING_COMMAND.search, commands))
            or any(value and _WAITING_TOOL.search(name) for name, value in self.args.items())
        )

    @property
    def signature(self) -> str:
        """Equal for calls that differ only in key order, prose, timestamps or timings."""
        return digest([self.tool, *self._essence(self.args, self._timeless)])

    @cached_property
    def gist(self) -> str:
        """Also equal if they differ in volatile output, in bounds or in how a path is spelt."""
        args = {name: value for name, value in self.args.items() if name not in _BOUNDS}
        args |= {name: posixpath.normpath(str(args[name])) for name in _PATHS if name in args}
        return digest([self.tool, *self._essence(args, self._steady)])

    @property
    def lesson(self) -> str:
        """For a call that changed nothing, only its result counts, whatever it was given."""
        if self.failed:
            return digest([self.tool, volatile.without_large_numbers(self._steady)])
        is_thought = bool(self.args) and self.args.keys() <= _PROSE
        return digest([self.tool, self._steady]) if self.only_looks or is_thought else self.gist

    @cached_property
    def _timeless(self) -> str:
        return volatile.without_times(self.result)

    @cached_property
    def _steady(self) -> str:
        if self.only_looks:
            return self._timeless
        # A pipe hides a command's exit code, and many tools return their errors as text.
        told = self.result[-_ENDING_CHARS * 4 :] if self._is_command else self.result[:12]
        if self.failed or _BAD_NEWS.search(told):
            return volatile.failure_gist(self.result)
        return volatile.without_accidents(self._timeless)

    def _essence(self, args: Mapping[str, object], result: str) -> tuple[str, ...]:
        if _WAITING_TOOL.fullmatch(self.tool):
            return ()  # however long
        if any(old in args and args[old] == args.get(new) for old, new in _BEFORE_AND_AFTER):
            return ("changes nothing",)
        target = args.get("file_path", args.get("path"))
        if target is not None and len(result) < 200 and _NOTHING_DONE.search(result):
            return str(target), result
        ignored = _PROSE | _CLOCK | ({"description"} if {"command", "cmd"} & args.keys() else set())
        essential = {name: value for name, value in args.items() if name not in ignored}
        if not essential:
            essential = {name: value for name, value in args.items() if name not in _CLOCK}
        return json.dumps(essential, sort_keys=True, default=str), result


@dataclass
class Cycles:
    """Counts how often the newest items have come round, for each period at once."""

    recent: list[str] = field(default_factory=list)
    matched: dict[int, int] = field(default_factory=dict)

    def add(self, item: str) -> tuple[int, int]:
        """The period and the rounds of the cycle that this item completes."""
        for period in range(1, limits.LOOP_PERIOD + 1):
            same = period <= len(self.recent) and self.recent[-period] == item
            self.matched[period] = self.matched[period] + 1 if same else 0
        self.recent = [*self.recent, item][-limits.LOOP_PERIOD :]
        period = max(self.matched, key=lambda period: self.matched[period] // period)
        rounds, rest = divmod(self.matched[period], period)
        return period, 1 if rest else rounds + 1


@dataclass
class Streak:
    """Counts the steps in a row that bring nothing new, in whatever order they come.

    Each call may be made once more without counting as a repeat, since a model has to read again
    what has been folded away, and to check again after a change.
    """

    shortest_round: int = _SHORTEST_ROUND
    last_seen: dict[str, int] = field(default_factory=dict)
    step: int = 0
    start: int = 0
    """The last step that brought something new."""
    repeats: int = 0
    """The steps since `start` whose items had all come since `start` already."""
    waits: bool = False

    @property
    def length(self) -> int:
        return self.step - self.start

    def add(self, items: Collection[str], *, waits: bool, is_new: bool = False) -> int:
        """The rounds that this step completes, or 1. A round has a step for each distinct one."""
        self.step += 1
        oldest = min(self.last_seen.get(item, 0) for item in items)
        self.last_seen |= dict.fromkeys(items, self.step)
        if len(self.last_seen) > 2 * limits.REMEMBERED_CALLS:
            newest = sorted(self.last_seen.items(), key=lambda pair: pair[::-1])
            self.last_seen = dict(newest[-limits.REMEMBERED_CALLS :])
        if is_new or not oldest:
            self.start, self.repeats, self.waits = self.step, 0, False
        self.waits |= waits and self.length > 0
        if oldest <= self.start:
            return 1
        self.repeats += 1
        steps = min(max(self.length - self.repeats, self.shortest_round), _LONGEST_ROUND)
        rounds, rest = divmod(self.repeats, steps)
        return 1 if rest else rounds + 2
