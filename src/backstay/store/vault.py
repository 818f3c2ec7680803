"""The values behind placeholders, encrypted, for the tools that may be given them.

A value stays for as long as a conversation has seen its placeholder. That is noted among what was
seen in both directions, since pruning asks both ways.
"""

from collections.abc import Mapping

from backstay.store import seen
from backstay.store.database import Transaction
from backstay.store.sealed import seal, unseal

_NOTED = "placeholder"
_UNKNOWN = ""
"""Stands for whoever stored a value without noting it. Such a value stays."""


def keep(tx: Transaction, key: bytes, conversation: str, values: Mapping[str, str | None]) -> None:
    """None is for a placeholder whose value the store may have from another conversation."""
    for name, value in sorted(values.items()):
        is_stored = _lock(tx, name)
        if is_stored and not _is_held(tx, name):
            seen.mark(tx, name, _UNKNOWN, "", "")
        if value is not None:
            tx.execute(
                "INSERT INTO backstay_sealed VALUES (?, ?) "
                "ON CONFLICT (placeholder) DO UPDATE SET data = excluded.data",
                *(name, seal(key, name, value.encode(errors="surrogatepass"))),
            )
        if is_stored or value is not None:
            seen.mark(tx, conversation, name, _NOTED, "")
            seen.mark(tx, name, conversation, "", "")


def recall(tx: Transaction, key: bytes, name: str) -> str | None:
    data = tx.value("SELECT data FROM backstay_sealed WHERE placeholder = ?", name)
    value = None if data is None else unseal(key, name, bytes(data))
    return None if value is None else value.decode(errors="surrogatepass")


def release(tx: Transaction, conversation: str) -> None:
    """Remove the values that no other conversation has seen."""
    noted = "SELECT file FROM backstay_seen WHERE conversation = ? AND content = ?"
    for (name,) in sorted(tx.rows(noted, conversation, _NOTED)):
        _lock(tx, name)
        tx.execute(
            "DELETE FROM backstay_seen WHERE conversation = ? AND file = ?", name, conversation
        )
        if not _is_held(tx, name):
            tx.execute("DELETE FROM backstay_sealed WHERE placeholder = ?", name)


def _lock(tx: Transaction, name: str) -> bool:
    return bool(tx.row("SELECT 1 FROM backstay_sealed WHERE placeholder = ? {for_update}", name))


def _is_held(tx: Transaction, name: str) -> bool:
    return bool(tx.row("SELECT 1 FROM backstay_seen WHERE conversation = ? LIMIT 1", name))
