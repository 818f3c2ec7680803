"""Lets whoever writes to a run mask its secrets, without being told what they are.

The run leaves the first two characters, length and digest of each, encrypted under its key.

Storing the secrets would put every provider key in the store, and sealing whole messages would hide
them from people.
"""

import json
import re
from collections.abc import Collection, Iterator

from backstay.core.codec import digest
from backstay.core.masking import NOTHING, Masker, Rules, Span, combined
from backstay.store import sealed, vault
from backstay.store.database import Transaction

Fingerprint = tuple[str, int, str]


def describe(tx: Transaction, run_id: str, secrets: Collection[str], key: bytes) -> None:
    """Store the fingerprints of a run's secrets, beside those of earlier attempts."""
    fingerprints = _fingerprints(tx, run_id, key)
    if new := set(map(_fingerprint, secrets)) - fingerprints:
        conversation = tx.value("SELECT conversation FROM backstay_runs WHERE id = ?", run_id)
        vault.keep(tx, key, conversation, {_name(run_id): json.dumps(sorted(fingerprints | new))})


def masker_for(tx: Transaction, run_id: str) -> Masker:
    """A masker for the run's secrets in their literal form, if this process has the run's key."""
    if not tx.row("SELECT 1 FROM backstay_sealed WHERE placeholder = ?", _name(run_id)):
        return NOTHING  # and no key is made
    return _DigestMasker(_fingerprints(tx, run_id, sealed.private_key()))


def mask_for(tx: Transaction, run_id: str, text: str) -> str:
    """A person's text without the run's secrets, or any of a well-known format."""
    return combined(masker_for(tx, run_id), sealed.FORMATS).mask(text)


class _DigestMasker(Masker):
    """Masks the substrings that match the fingerprints of secrets."""

    def __init__(self, fingerprints: set[Fingerprint]) -> None:
        self._fingerprints = fingerprints

    def spans(self, text: str) -> list[Span]:
        found = set(self._secrets_in(text))
        rules = Rules(lambda: found, tokens=False, pii=False, private_key=sealed.private_key)
        return rules.spans(text) if found else []

    def _secrets_in(self, text: str) -> Iterator[str]:
        for start, length in {known[:2] for known in self._fingerprints}:
            places = (match.start() for match in re.finditer(f"(?={re.escape(start)})", text))
            candidates = {text[at : at + length] for at in places}
            yield from (it for it in candidates if _fingerprint(it) in self._fingerprints)


def _fingerprint(secret: str) -> Fingerprint:
    """A secret's start, length and digest. The start saves hashing while writers wait."""
    return secret[:2], len(secret), digest(secret)


def _fingerprints(tx: Transaction, run_id: str, key: bytes) -> set[Fingerprint]:
    return set(map(tuple, json.loads(vault.recall(tx, key, _name(run_id)) or "[]")))


def _name(run_id: str) -> str:
    return f"secrets of {run_id}"
