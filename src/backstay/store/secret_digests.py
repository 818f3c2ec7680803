"""Lets whoever writes to a run mask its secrets, without being told what they are.

The run leaves the first two characters, length and digest of each, encrypted under its key.
"""

import json
import re
from collections.abc import Collection, Iterator

from backstay.core.codec import digest
from backstay.core.masking import NOTHING, Masker, Rules, Span
from backstay.store import sealed, vault
from backstay.store.database import Transaction

Mark = tuple[str, int, str]


def describe(tx: Transaction, run_id: str, secrets: Collection[str], key: bytes) -> None:
    """Add to what earlier attempts have left."""
    marks = _marks(tx, run_id, key)
    if new := set(map(_mark, secrets)) - marks:
        conversation = tx.value("SELECT conversation FROM backstay_runs WHERE id = ?", run_id)
        vault.keep(tx, key, conversation, {_name(run_id): json.dumps(sorted(marks | new))})


def masker_for(tx: Transaction, run_id: str) -> Masker:
    """Finds the run's secrets where they stand as they are, if this process has the run's key."""
    if not tx.row("SELECT 1 FROM backstay_sealed WHERE placeholder = ?", _name(run_id)):
        return NOTHING  # and no key is made
    return _Recogniser(_marks(tx, run_id, sealed.private_key()))


class _Recogniser(Masker):
    def __init__(self, marks: set[Mark]) -> None:
        self._marks = marks

    def spans(self, text: str) -> list[Span]:
        found = set(self._secrets_in(text))
        rules = Rules(lambda: found, tokens=False, pii=False, private_key=sealed.private_key)
        return rules.spans(text) if found else []

    def _secrets_in(self, text: str) -> Iterator[str]:
        for start, length in {mark[:2] for mark in self._marks}:
            places = (match.start() for match in re.finditer(f"(?={re.escape(start)})", text))
            candidates = {text[at : at + length] for at in places}
            yield from (it for it in candidates if _mark(it) in self._marks)


def _mark(secret: str) -> Mark:
    """Its start spares most of the hashing, which is done while other writers wait."""
    return secret[:2], len(secret), digest(secret)


def _marks(tx: Transaction, run_id: str, key: bytes) -> set[Mark]:
    return set(map(tuple, json.loads(vault.recall(tx, key, _name(run_id)) or "[]")))


def _name(run_id: str) -> str:
    return f"secrets of {run_id}"
