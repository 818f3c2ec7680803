"""What a conversation keeps between turns, beside its messages."""

import json
from collections.abc import Mapping

from backstay.core.packing import compress, decompress
from backstay.store import journal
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


def archive(
    tx: Transaction, conversation: str, files: Mapping[str, bytes], run: str | None, steps: range
) -> None:
    """Keep what was taken out of the context. Paths name their content, so a repeat is a no-op.

    The journal of `run` holds the same text at `steps`, so only the difference is stored. Call
    `detach` before those entries are deleted.
    """
    known = "SELECT 1 FROM backstay_archive WHERE conversation = ? AND path = ?"
    new = {path: data for path, data in files.items() if not tx.row(known, conversation, path)}
    entries = journal.finished(tx, run, steps) if new else []
    base = journal.text(tx, run, entries)
    for path, data in new.items():
        tx.execute(
            "INSERT INTO backstay_archive VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            *(conversation, path, len(data), run, json.dumps(entries), compress(data, like=base)),
        )


def archived(tx: Transaction, conversation: str, path: str) -> bytes | None:
    row = tx.row(
        "SELECT data, base_run, base_entries FROM backstay_archive "
        "WHERE conversation = ? AND path = ?",
        *(conversation, path),
    )
    if row is None:
        return None
    return decompress(row[0], like=journal.text(tx, row[1], json.loads(row[2])))


def archived_sizes(tx: Transaction, conversation: str) -> dict[str, int]:
    rows = tx.rows("SELECT path, size FROM backstay_archive WHERE conversation = ?", conversation)
    return dict(sorted(rows))


def detach(tx: Transaction, run: str) -> None:
    """Store in full what was stored as a difference from this run's journal."""
    found = "SELECT conversation, path FROM backstay_archive WHERE base_run = ?"
    for conversation, path in tx.rows(found, run):
        tx.execute(
            "UPDATE backstay_archive SET base_run = NULL, base_entries = '[]', data = ? "
            "WHERE conversation = ? AND path = ?",
            *(compress(archived(tx, conversation, path) or b""), conversation, path),
        )


def forget(tx: Transaction, conversation: str | None) -> None:
    for table in ("backstay_seen", "backstay_archive"):
        tx.execute(f"DELETE FROM {table} WHERE conversation = ?", conversation)
    tx.execute("DELETE FROM backstay_terminal_chats WHERE id = ?", conversation)
