"""Telling when calls repeat: what makes two of them the same, and how cycles are counted."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from backstay.core import limits
from backstay.core.packing import digest

_PROSE = {"explanation", "justification", "rationale", "reason", "reasoning", "thought", "thoughts"}
_CLOCK = {"timestamp", "ts"}
_BEFORE_AND_AFTER = [("old_string", "new_string"), ("oldText", "newText"), ("old_str", "new_str")]
_NUMBER = r"\d{1,20}(?:\.\d{1,20})?"
_DURATION = rf"{_NUMBER} ?(?:[nµum]?s|secs?|(?:milli)?seconds?)\b"
_TIMES = re.compile(
    rf"""
    (?=[\d:.deltr])  # how all of these begin; it halves the time of a scan
    (?:
      (?P<countdown> (?:\beta|remaining|\bleft)\W{{1,4}}[\d:.]{{1,20}}\ ?[a-z]{{0,8}}
                   | [\d:.]{{1,20}}+\ ?[a-z]{{0,8}}+\ (?:left|remaining) )
    | (?:\d{{4}}-\d\d-\d\d[T\ ])?(?<!\d)\d\d?:\d\d:\d\d(?:[.,]\d{{1,9}})?
    | \b(?:timestamp|ts|time|elapsed|duration|took|latency)(?:_[a-z]{{1,8}})?\W{{1,4}}{_NUMBER}
    | \b(?:\d{{1,3}}m)?{_DURATION.replace(" ", "[ ]")}
    )
    """,
    re.VERBOSE | re.IGNORECASE,
)
_SCANNED_CHARS = 20_000
_WAITING_TOOL = re.compile(r"sleep|wait|pause", re.IGNORECASE)
_WAITING_COMMAND = re.compile(r"""\bsleep(?: -[a-z]+)?[ (',"]+(?!0(?![.\d]))[\d$]""", re.IGNORECASE)
_COMMANDS = ("command", "cmd", "code", "script")
_NOTHING_DONE = re.compile(
    r"no changes?\b|nothing (?:to|changed)|unchanged|up.to.date|no-?op", re.I
)


@dataclass(frozen=True)
class Outcome:
    """A tool call and what came of it."""

    tool: str
    args: Mapping[str, object]
    result: str
    failed: bool = False

    @property
    def waits(self) -> bool:
        commands = (str(self.args[name]) for name in _COMMANDS if name in self.args)
        return bool(
            _WAITING_TOOL.search(self.tool)
            or any(map(_WAITING_COMMAND.search, commands))
            or any(value and _WAITING_TOOL.search(name) for name, value in self.args.items())
        )

    def signature(self) -> str:
        """Equal for calls that differ only in key order, prose, timestamps or timings."""
        return digest([self.tool, *self._essence()])

    def _essence(self) -> tuple[str, ...]:
        args = self.args
        if _WAITING_TOOL.fullmatch(self.tool):
            return ()  # however long
        if any(old in args and args[old] == args.get(new) for old, new in _BEFORE_AND_AFTER):
            return ("changes nothing",)
        result = without_times(self.result)
        target = args.get("file_path", args.get("path"))
        if target is not None and len(result) < 200 and _NOTHING_DONE.search(result):
            return str(target), result
        ignored = _PROSE | _CLOCK | ({"description"} if {"command", "cmd"} & args.keys() else set())
        essential = {name: value for name, value in args.items() if name not in ignored}
        if not essential:
            essential = {name: value for name, value in args.items() if name not in _CLOCK}
        return json.dumps(essential, sort_keys=True, default=str), result


def without_times(text: str) -> str:
    """A countdown is progress, and stays. In a long text, times stand at the start or the end."""
    if len(text) > 2 * _SCANNED_CHARS:
        ends = without_times(text[:_SCANNED_CHARS]), without_times(text[-_SCANNED_CHARS:])
        return text[_SCANNED_CHARS:-_SCANNED_CHARS].join(ends)
    return _TIMES.sub(lambda match: match["countdown"] or "", text)


@dataclass
class Cycles:
    """Counts how often the newest items have come round, for each period at once."""

    recent: list[str | None] = field(default_factory=list)
    matched: dict[int, int] = field(default_factory=dict)

    def add(self, item: str | None) -> tuple[int, int]:
        """The period and the rounds of the cycle that this item completes. None matches nothing."""
        for period in range(1, limits.LOOP_PERIOD + 1):
            same = item and period <= len(self.recent) and self.recent[-period] == item
            self.matched[period] = self.matched[period] + 1 if same else 0
        self.recent = [*self.recent, item][-limits.LOOP_PERIOD :]
        period = max(self.matched, key=lambda period: self.matched[period] // period)
        rounds, rest = divmod(self.matched[period], period)
        return period, 1 if rest else rounds + 1
