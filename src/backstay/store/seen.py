"""The digest of each file, or other named thing, as a conversation last saw it."""

from backstay.store.database import Transaction


def mark(tx: Transaction, conversation: str, file: str, content: str, read_at: str) -> None:
    """Note the digest of a file's content as the model last saw it, and when it first did."""
    tx.execute(
        "INSERT INTO backstay_seen VALUES (?, ?, ?, ?) ON CONFLICT (conversation, file) DO UPDATE "
        "SET content = excluded.content, read_at = excluded.read_at "
        "WHERE backstay_seen.content <> excluded.content",
        *(conversation, file, content, read_at),
    )


def last(tx: Transaction, conversation: str, file: str) -> tuple[str, str] | None:
    return tx.row(
        "SELECT content, read_at FROM backstay_seen WHERE conversation = ? AND file = ?",
        *(conversation, file),
    )


def drop(tx: Transaction, conversation: str) -> None:
    tx.execute("DELETE FROM backstay_seen WHERE conversation = ?", conversation)


def lock(tx: Transaction, conversation: str, file: str) -> None:
    """Lock a file's row until the commit. A new row has empty content."""
    tx.execute(
        "INSERT INTO backstay_seen VALUES (?, ?, '', '') "
        "ON CONFLICT (conversation, file) DO UPDATE SET read_at = backstay_seen.read_at",
        *(conversation, file),
    )
