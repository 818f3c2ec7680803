"""The geometry of charts, in a box of 100 by 100 that the page stretches to fit."""

import math
from collections.abc import Sequence

from backstay.store.overview import Point


def ceiling(values: Sequence[float]) -> float:
    """A round number that no value passes."""
    most = max(values, default=0) or 1
    unit = 10 ** math.floor(math.log10(most))
    return float(next(n * unit for n in (1, 2, 3, 4, 5, 6, 8, 10) if n * unit >= most * 0.999999))


def share(part: float, whole: float) -> float:
    return round(100 * min(part / whole, 1), 2) if whole else 0


def hits(usage: Sequence[Point]) -> list[float]:
    return [share(point.cache_read_tokens, point.input_tokens) for point in usage]


def line(values: Sequence[float], top: float) -> str:
    """The points of a polyline across the whole box."""
    values = [*values, *values] if len(values) == 1 else values
    return " ".join(
        f"{100 * place / (len(values) - 1):.2f},{100 - share(value, top):.2f}"
        for place, value in enumerate(values)
    )
