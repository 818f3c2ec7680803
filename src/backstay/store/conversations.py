"""What a conversation keeps between turns, beside its messages."""

from collections.abc import Mapping

from backstay.core.packing import compress, decompress
from backstay.store.database import Transaction


def mark_seen(tx: Transaction, conversation: str, file: str, content: str, read_at: str) -> None:
    """Note the digest of a file's content as the model last saw it, and when it first did."""
    tx.execute(
        "INSERT INTO backstay_seen VALUES (?, ?, ?, ?) ON CONFLICT (conversation, file) DO UPDATE "
        "SET content = excluded.content, read_at = excluded.read_at "
        "WHERE backstay_seen.content <> excluded.content",
        *(conversation, file, content, read_at),
    )


def last_seen(tx: Transaction, conversation: str, file: str) -> tuple[str, str] | None:
    return tx.row(
        "SELECT content, read_at FROM backstay_seen WHERE conversation = ? AND file = ?",
        *(conversation, file),
    )


def archive(tx: Transaction, conversation: str, files: Mapping[str, bytes]) -> None:
    """Keep what was taken out of the context. Paths name their content, so a repeat is a no-op."""
    for path, data in files.items():
        tx.execute(
            "INSERT INTO backstay_archive VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING",
            *(conversation, path, len(data), compress(data)),
        )


def archived(tx: Transaction, conversation: str, path: str) -> bytes | None:
    data = tx.value(
        "SELECT data FROM backstay_archive WHERE conversation = ? AND path = ?", conversation, path
    )
    return None if data is None else decompress(data)


def archived_sizes(tx: Transaction, conversation: str) -> dict[str, int]:
    rows = tx.rows("SELECT path, size FROM backstay_archive WHERE conversation = ?", conversation)
    return dict(sorted(rows))
