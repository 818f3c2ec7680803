"""Detecting repeated tool calls: when two count as the same, and how repeats are counted."""

import json
import posixpath
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from backstay.core import limits, volatile
from backstay.core.codec import digest
from backstay.core.text import well_formed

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
_EXIT_STATUS = re.compile(
    r"(?:exit(?:ed with)?[ _]?(?:code|status)|return_?code)\W{1,4}(\d+)|^\[(?:Timed out|Killed) ",
    re.IGNORECASE | re.MULTILINE,
)
_EXIT_STATUS_CHARS = 500
_ERROR_WORDS = re.compile(
    r"error|fail|exception|traceback|fatal|panic|denied|refused|forbidden|not found|no such", re.I
)
# A round of a `Streak` has a step for each distinct step, within these bounds.
_SHORTEST_ROUND, _LONGEST_ROUND = 4, 16
_WORD = re.compile(r"\w+")
_COMPARED_CHARS = 20_000
_TREND = 8  # values in a row that chance is unlikely to put in order


@dataclass(frozen=True)
class CallOutcome:
    """A tool call and its result. `signature`, `gist` and `lesson` are ever looser digests."""

    tool: str
    args: Mapping[str, object]
    result: str
    raised: bool = False
    only_looks: bool = False
    """The tool is known to change nothing, and to show nothing but files or the model's plan."""

    @cached_property
    def failed(self) -> bool:
        """Whether the tool raised, or its command was killed or had an exit code other than 0."""
        codes = _EXIT_STATUS.findall(self.result[-_EXIT_STATUS_CHARS:]) if self._is_command else []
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
        """A digest that ignores key order, prose arguments, timestamps and timings."""
        return digest([self.tool, *self._significant(self.args, self._without_times)])

    @cached_property
    def gist(self) -> str:
        """A digest that also ignores volatile output, limits and how a path is spelt."""
        return self._gist_with(self._normalized)

    @property
    def call(self) -> str:
        """The gist without the result."""
        return self._gist_with("")

    def _gist_with(self, result: str) -> str:
        args = {name: value for name, value in self.args.items() if name not in _BOUNDS}
        args |= {name: posixpath.normpath(str(args[name])) for name in _PATHS if name in args}
        return digest([self.tool, *self._significant(args, result)])

    @property
    def lesson(self) -> str:
        """A digest that also ignores the arguments, if the call changed nothing."""
        if self.failed:  # ignore the words with which an error echoes the call
            given = set(_WORD.findall(" ".join(map(str, self.args.values()))))
            words = _WORD.findall(volatile.without_large_numbers(self._normalized))
            return digest([self.tool, " ".join(word for word in words if word not in given)])
        is_thought = bool(self.args) and self.args.keys() <= _PROSE
        return digest([self.tool, self._normalized]) if self.only_looks or is_thought else self.gist

    @cached_property
    def _without_times(self) -> str:
        return volatile.without_times(self.result)

    @cached_property
    def reports_error(self) -> bool:
        if self.only_looks:
            return False
        # A pipe hides a command's exit code, and many tools return their errors as text.
        told = self.result[-_EXIT_STATUS_CHARS * 4 :] if self._is_command else self.result[:12]
        return self.failed or bool(_ERROR_WORDS.search(told))

    @cached_property
    def _normalized(self) -> str:
        if self.only_looks:
            return self._without_times
        if self.reports_error:
            return volatile.failure_gist(self.result)
        return volatile.without_accidents(self._without_times)

    def _significant(self, args: Mapping[str, object], result: str) -> tuple[str, ...]:
        if _WAITING_TOOL.fullmatch(self.tool):
            return ()  # all waits count as the same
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
class _Failure:
    """The latest failure of one call, kept to compare with its next."""

    result: str
    """The text as it is in the history, so that a check for secrets finds them here too."""
    gist: str
    lesson: str
    numbers: dict[int, list[int]] = field(default_factory=dict)
    """The latest values of each number that has changed, by its place among the words."""

    def follow(self, earlier: "_Failure") -> None:
        """Take the digests of the same call's last failure, if this one says nothing more."""
        texts = (volatile.failure_gist(failure.result) for failure in (earlier, self))
        before, after = (re.split(r"(\W)", text) for text in texts)
        if len(before) != len(after):
            return
        self.numbers, changed = earlier.numbers, []
        for place, (old, new) in enumerate(zip(before, after, strict=True)):
            if old == new or volatile.are_random_names(old, new):
                continue
            if not all(re.fullmatch(r"\d{1,20}", word) for word in (old, new)):
                return
            self.numbers[place] = [*self.numbers.get(place, [int(old)]), int(new)][-_TREND:]
            changed.append(self.numbers[place])
        if not changed:
            self.gist = earlier.gist
        # A number that keeps rising or falling is progress. One that wanders is not.
        if not any(sorted(values) in (values, values[::-1]) for values in changed):
            self.lesson = earlier.lesson


@dataclass
class Failures:
    """Compares each failure with the last one of the same call, word by word.

    That shows the volatile output that no pattern knows, such as a temporary name.
    """

    latest: dict[str, _Failure] = field(default_factory=dict)

    def add(self, outcome: CallOutcome) -> tuple[str, str]:
        """The outcome's gist and lesson, or those of the failure that it repeats."""
        if not outcome.reports_error or len(outcome.result) > _COMPARED_CHARS:
            return outcome.gist, outcome.lesson
        call = outcome.call
        failure = _Failure(well_formed(outcome.result), outcome.gist, outcome.lesson)
        if earlier := self.latest.pop(call, None):
            failure.follow(earlier)
        self.latest = dict([*self.latest.items(), (call, failure)][-limits.LOOP_PERIOD :])
        return failure.gist, failure.lesson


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
        """Add a step. Returns the number of rounds of repeats that it completes, or else 1."""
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
