"""Telling which deleted file a new one was renamed from, although its text has changed too."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

from backstay.core import limits

K = TypeVar("K")

_LAYOUT = b" \t\r\"'"  # what a formatter changes


def similar(
    deleted: Mapping[K, tuple[str, bytes]], created: Mapping[K, tuple[str, bytes]]
) -> dict[K, K]:
    """For each created file, the deleted one that it shares most lines with, if half or more.

    Each is given as its path and its content. Files with the same name are paired first.
    """
    files = {**deleted, **created}
    lines = {key: set(data.translate(None, _LAYOUT).split()) for key, (_, data) in files.items()}
    found: dict[K, K] = {}

    def pair(sources: list[K], targets: list[K]) -> None:
        if len(sources) * len(targets) > limits.RENAME_PAIRS:
            return
        shares = {
            (new, old): len(lines[old] & lines[new]) / max(len(lines[old]), len(lines[new]), 1)
            for new in targets
            for old in sources
            if files[old][0] != files[new][0]
        }
        taken = set()
        for new, old in sorted(shares, key=lambda it: -shares[it]):
            if shares[new, old] >= 0.5 and new not in found and old not in taken:
                found[new] = old
                taken.add(old)

    by_name: dict[str, tuple[list[K], list[K]]] = defaultdict(lambda: ([], []))
    for key, (path, _) in files.items():
        by_name[path.rpartition("/")[2]][key in created].append(key)
    for sources, targets in by_name.values():
        pair(sources, targets)
    paired = {*found, *found.values()}
    pair(*([key for key in side if key not in paired] for side in (deleted, created)))
    return found
