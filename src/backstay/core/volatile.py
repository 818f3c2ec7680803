"""Removing what differs between two runs of one command though nothing has changed.

Counts, percentages and countdowns are progress, and stay.
"""

import re
from collections.abc import Callable
from functools import cache

from backstay.core.credentials import prefilter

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
# Every match of `_TIMES` has one of these in ASCII text, which RE2 rules out much sooner.
_TIMES_HINT = (
    r"(?i)\d:\d|\b(?:eta|ts)|remaining|left|time|elapsed|duration|took|latency"
    r"|\d ?(?:[num]?s|milli)"
)
_NO_COUNT = r"(?!\d|\ ?(?:%|/|of\b|fail|pass|left|remain|[a-z]{1,20}s\b))"
# Values that differ in every process, and never make a result new.
_PROCESS_NOISE = re.compile(
    r"""
    \b(?=[0cgnprt])
    (?: 0x[0-9a-f]{6,16}\b
      | (?:p?pid|tid|process[ _]?id|goroutine|node(?=:))\W{1,4}\d{1,10}
      | (?:request|req|trace|correlation)[-_ ]?id\W{1,5}[\w=/+.:-]{1,128}
      | tmp\.?\w{6,32} | pytest-\d{1,10}
    )
    """,
    re.VERBOSE | re.IGNORECASE,
)
# In a success, a new id or path may be the very thing that was asked for. In a failure it is not.
_IDS = re.compile(
    rf"""
      (?:/tmp|/var/folders|/dev/shm|\\Temp)[/\\][^\s'":,)]{{1,300}} | /proc/\d+
    | (?<![a-z0-9])
      (?: [0-9a-f]{{8}}(?:-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}
        | \d{{1,9}}(?:[-_.T]\d{{1,9}}){{3,9}}  # IP addresses, and times in the names of files
        | [0-9a-f]{{1,4}}(?::[0-9a-f]{{0,4}}){{3,7}}(?<!:)(?!\w)
        | (?:process|thread|worker|child|core|port|seed)\W{{1,3}}\d{{2,20}}{_NO_COUNT}
        | (?:req_|0x)[a-z0-9]{{4,64}}
        | [0-9a-f]{{8,128}}(?![a-z0-9]|\ bytes)
        | (?=[a-z0-9]{{10}})(?:[a-z]{{0,20}}+\d{{1,20}}+){{2}}[a-z0-9]{{0,128}}
        | \d{{2,7}}\ +(?:Killed|Aborted|Segmentation|Terminated)
      )
    | (?<=[\w$])@[0-9a-f]{{5,8}}\b  # addresses in Java
    | \.\.\.[\w/-]{{1,100}}['">]  # the end of a value that pytest has cut short
    | \[\d{{3,7}}\] | \(\d{{4,7}}\) | ==\d{{1,7}}==  # process ids in logs, shells and sanitizers
    | (?<=[\w\]]):[3-6]\d{{4}}\b | ',\ [3-6]\d{{4}}\b  # ports that the system chose
    | (?<==)=+ | (?<=\ )\ +  # padding, which follows the width of the rest
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LARGE_NUMBERS = re.compile(rf"(?<!\d)\d{{4,}}+{_NO_COUNT}", re.VERBOSE)

_SHORTEST_NAME, _SHORTEST_ID = 5, 8
_SCANNED_CHARS = 20_000
_SCANNED_FAILURE_CHARS = 250_000


def without_times(text: str) -> str:
    return _at_the_ends(text, _SCANNED_CHARS, _no_times)


def without_accidents(text: str) -> str:
    """Remove memory addresses, process ids, request ids and temporary names."""
    return _at_the_ends(text, _SCANNED_CHARS, lambda end: _PROCESS_NOISE.sub("", end))


def failure_gist(text: str) -> str:
    """Remove also times and all ids, and sort the lines, which parallel work reorders."""

    def gist(end: str) -> str:
        end = _IDS.sub("", _PROCESS_NOISE.sub("", _no_times(end)))
        return "\n".join(sorted(end.splitlines()))

    return _at_the_ends(text, _SCANNED_FAILURE_CHARS, gist)


def without_large_numbers(text: str) -> str:
    """Remove large numbers that do not read as counts, since they may be ids."""
    return _at_the_ends(text, _SCANNED_FAILURE_CHARS, lambda end: _LARGE_NUMBERS.sub("", end))


def are_random_names(one: str, other: str) -> bool:
    """Whether two words look made from one template, as by `mktemp`: as long, but unalike."""
    if not (one and other):  # `failure_gist` knew one of them for an id
        return len(one + other) >= _SHORTEST_ID
    changes = [(a, b) for a, b in zip(one, other, strict=False) if a != b]
    has_letters = not all(a.isdigit() and b.isdigit() for a, b in changes)
    return len(one) == len(other) >= _SHORTEST_NAME and len(changes) >= 3 and has_letters


@cache
def _times_prefilter() -> Callable[[bytes], bool]:
    return prefilter(_TIMES_HINT)


def _no_times(text: str) -> str:
    if text.isascii() and not _times_prefilter()(text.encode()):
        return text
    return _TIMES.sub(lambda match: match["countdown"] or "", text)


def _at_the_ends(text: str, chars: int, clean: Callable[[str], str]) -> str:
    """Clean the start and the end of a long text, which bounds the time that a step takes."""
    if len(text) <= 2 * chars:
        return clean(text)
    start = text.rfind("\n", chars // 2, chars) + 1 or chars
    end = text.find("\n", -chars, -chars // 2) + 1 or -chars
    return clean(text[:start]) + text[start:end] + clean(text[end:])
