"""Lengths of time as people write them: `90s`, `8h`, `1h30m`, `2d`."""

import math
import re
from datetime import timedelta

from backstay.core import limits

Duration = str | float | timedelta
"""Text such as `"1h30m"`, a number of seconds, or a `timedelta`."""

_UNITS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
_NUMBER = r"\d+(?:\.\d+)?"
_PART = rf"({_NUMBER}) *(d(?:ays?)?|h(?:(?:ou)?rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) *"


def parse_duration(value: Duration, name: str) -> float:
    """The seconds in a positive duration. `name` is what an error calls it."""
    seconds = math.nan
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str):
        text = value.strip().lower()
        if re.fullmatch(_NUMBER, text):
            seconds = float(text)
        elif re.fullmatch(f"(?:{_PART})+", text):
            seconds = sum(float(n) * _UNITS[unit[0]] for n, unit in re.findall(_PART, text))
    if not seconds > 0:
        raise ValueError(f"{name} must be a time such as 90s, 45m, 1h30m or 2d, not {value!r}.")
    if seconds > limits.DURATION_DAYS * _UNITS["d"]:
        raise ValueError(f"{name} is over the limit of {limits.DURATION_DAYS:,} days.")
    return float(seconds)


def format_duration(seconds: float) -> str:
    """A duration in its two largest units, such as `1h 30m`."""
    if seconds < 10:
        return f"{round(seconds, 2):g}s"
    left, parts = round(seconds), list[str]()
    for unit, size in _UNITS.items():
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return " ".join(parts[:2]).strip()
