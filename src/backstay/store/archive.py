"""What was taken out of a conversation's context. The model finds it under `.backstay/`."""

import json
from collections.abc import Mapping

from backstay.core.codec import Damaged, compress, decompress, parse
from backstay.store import journal
from backstay.store.database import Transaction


def add(
    tx: Transaction, conversation: str, files: Mapping[str, bytes], run: str | None, steps: range
) -> None:
    """Archive files. A path names its content, so adding one again does nothing.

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


def read(tx: Transaction, conversation: str, path: str) -> bytes | None:
    row = tx.row(
        "SELECT data, base_run, base_entries FROM backstay_archive "
        "WHERE conversation = ? AND path = ?",
        *(conversation, path),
    )
    if row is None:
        return None
    return decompress(row[0], like=journal.text(tx, row[1], parse(row[2])))


def sizes(tx: Transaction, conversation: str) -> dict[str, int]:
    rows = tx.rows("SELECT path, size FROM backstay_archive WHERE conversation = ?", conversation)
    return dict(sorted(rows))


def copy(
    tx: Transaction,
    conversations: tuple[str, str],
    run: str,
    began: float,
    step: int,
    copies: Mapping[str, str],
) -> None:
    """Copy what the first conversation had archived after a step of `run` to the second.

    `copies` maps runs to their copies. If it is empty, the rows refer to the original journals.
    """
    rows = tx.rows(
        "SELECT path, base_run, base_entries, r.root, r.created_at FROM backstay_archive "
        "LEFT JOIN backstay_runs r ON r.id = base_run WHERE backstay_archive.conversation = ?",
        conversations[0],
    )
    shared = set(journal.finished(tx, run, range(step + 1)))
    for path, base, entries, root, created_at in rows:
        if base == run:
            is_there = shared.issuperset(parse(entries))
        elif root == run:
            is_there = base in copies or not copies
        else:
            is_there = root is None or created_at <= began
        if is_there:
            tx.execute(
                "INSERT INTO backstay_archive SELECT ?, path, size, ?, base_entries, data "
                "FROM backstay_archive WHERE conversation = ? AND path = ? ON CONFLICT DO NOTHING",
                *(conversations[1], copies.get(base, base), conversations[0], path),
            )


def detach(tx: Transaction, run: str) -> None:
    """Store in full what was stored as a difference from this run's journal."""
    found = "SELECT conversation, path FROM backstay_archive WHERE base_run = ?"
    for conversation, path in tx.rows(found, run):
        try:
            data = read(tx, conversation, path) or b""
        except Damaged:  # it is lost already, and must not keep its run from being pruned
            lost = "DELETE FROM backstay_archive WHERE conversation = ? AND path = ?"
            tx.execute(lost, conversation, path)
            continue
        tx.execute(
            "UPDATE backstay_archive SET base_run = NULL, base_entries = '[]', data = ? "
            "WHERE conversation = ? AND path = ?",
            *(compress(data), conversation, path),
        )


def drop(tx: Transaction, conversation: str) -> None:
    tx.execute("DELETE FROM backstay_archive WHERE conversation = ?", conversation)
