"""The values behind placeholders, encrypted, for the tools that may be given them.

A value stays for as long as a conversation that has seen its placeholder.
"""

from collections.abc import Mapping

from backstay.store.database import Transaction
from backstay.store.sealed import seal, unseal


def keep(tx: Transaction, key: bytes, conversation: str, values: Mapping[str, str | None]) -> None:
    """Store values for a conversation. For None, hold the value that the store may have."""
    for name, value in sorted(values.items()):
        if value is not None:
            tx.execute(
                "INSERT INTO backstay_sealed VALUES (?, ?) "
                "ON CONFLICT (placeholder) DO UPDATE SET data = excluded.data",
                *(name, seal(key, name, value.encode(errors="surrogatepass"))),
            )
        if _lock(tx, name):
            holding = "INSERT INTO backstay_holders VALUES (?, ?) ON CONFLICT DO NOTHING"
            tx.execute(holding, name, conversation)


def share(tx: Transaction, holder: str, conversation: str) -> None:
    """Let `conversation` keep every value that `holder` keeps."""
    held = tx.rows("SELECT placeholder FROM backstay_holders WHERE conversation = ?", holder)
    keep(tx, b"", conversation, {name: None for (name,) in held})


def recall(tx: Transaction, key: bytes, name: str) -> str | None:
    data = tx.value("SELECT data FROM backstay_sealed WHERE placeholder = ?", name)
    value = None if data is None else unseal(key, name, bytes(data))
    return None if value is None else value.decode(errors="surrogatepass")


def release(tx: Transaction, conversation: str) -> None:
    """Remove the values that no other conversation holds."""
    held = tx.rows("SELECT placeholder FROM backstay_holders WHERE conversation = ?", conversation)
    tx.execute("DELETE FROM backstay_holders WHERE conversation = ?", conversation)
    for (name,) in sorted(held):
        _lock(tx, name)
        if not tx.row("SELECT 1 FROM backstay_holders WHERE placeholder = ? LIMIT 1", name):
            tx.execute("DELETE FROM backstay_sealed WHERE placeholder = ?", name)


def _lock(tx: Transaction, name: str) -> bool:
    """Whether there is such a value. If so, nobody else holds or releases it until the commit."""
    return bool(tx.row("SELECT 1 FROM backstay_sealed WHERE placeholder = ? {for_update}", name))
