"""Lets whoever writes to a run mask its secrets, without being told what they are.

The run leaves the first character, length and digest of each, encrypted under its key.
"""

import json
import re
from collections.abc import Collection, Iterator

from backstay.core.masking import NOTHING, Masker, Rules, Span
from backstay.core.packing import digest
from backstay.store import sealed, vault
from backstay.store.database import Transaction


def describe(tx: Transaction, run_id: str, secrets: Collection[str], key: bytes) -> None:
    """Add to what earlier attempts have left."""
    marks = _marks(tx, run_id, key)
    if new := {(secret[0], len(secret), digest(secret)) for secret in secrets} - marks:
        conversation = tx.value("SELECT conversation FROM backstay_runs WHERE id = ?", run_id)
        vault.keep(tx, key, conversation, {_name(run_id): json.dumps(sorted(marks | new))})


def masker_for(tx: Transaction, run_id: str) -> Masker:
    """Finds the run's secrets where they stand as they are, if this process has the run's key."""
    if not tx.row("SELECT 1 FROM backstay_sealed WHERE placeholder = ?", _name(run_id)):
        return NOTHING  # and no key is made
    return _Recogniser(_marks(tx, run_id, sealed.private_key()))


class _Recogniser(Masker):
    def __init__(self, marks: set[tuple[str, int, str]]) -> None:
        self._marks = marks

    def spans(self, text: str) -> list[Span]:
        found = set(self._secrets_in(text))
        rules = Rules(lambda: found, tokens=False, pii=False, private_key=sealed.private_key)
        return rules.spans(text) if found else []

    def _secrets_in(self, text: str) -> Iterator[str]:
        for first, length in {mark[:2] for mark in self._marks}:
            candidates = (
                text[m.start() : m.start() + length] for m in re.finditer(re.escape(first), text)
            )
            yield from (it for it in candidates if (first, length, digest(it)) in self._marks)


def _marks(tx: Transaction, run_id: str, key: bytes) -> set[tuple[str, int, str]]:
    return set(map(tuple, json.loads(vault.recall(tx, key, _name(run_id)) or "[]")))


def _name(run_id: str) -> str:
    return f"secrets of {run_id}"
