"""A run's latest checkpoint: its state, and its transcript in segments that later ones extend."""

import json
from dataclasses import dataclass
from typing import Any

from backstay.core.codec import Damaged, compress, decompress, pack, parse, unpack
from backstay.store import journal
from backstay.store.database import Transaction


@dataclass(frozen=True)
class Segment:
    """Messages as JSON. They take the place of all that the transcript had from `start` on."""

    start: int
    messages: bytes


def save(
    tx: Transaction, run: str, key: str, state: object, segment: Segment, steps: range
) -> None:
    """Save a checkpoint. The segment is stored as its difference from the journal at `steps`."""
    entries = journal.finished(tx, run, steps)
    messages = compress(segment.messages, like=journal.text(tx, run, entries))
    tx.execute("DELETE FROM backstay_transcripts WHERE run = ? AND start >= ?", run, segment.start)
    tx.execute(
        "INSERT INTO backstay_transcripts VALUES (?, ?, ?, ?)",
        *(run, segment.start, json.dumps(entries), messages),
    )
    tx.execute(
        "INSERT INTO backstay_checkpoints VALUES (?, ?, ?) "
        "ON CONFLICT (run) DO UPDATE SET key = excluded.key, state = excluded.state",
        *(run, key, pack(state)),
    )


def load(tx: Transaction, run: str, key: str) -> tuple[Any, list[Segment]] | None:
    """The state and the segments, in order, if they were saved under this key."""
    state = tx.value("SELECT state FROM backstay_checkpoints WHERE run = ? AND key = ?", run, key)
    if state is None:
        return None
    rows = tx.rows(
        "SELECT start, base_entries, messages FROM backstay_transcripts "
        "WHERE run = ? ORDER BY start",
        run,
    )
    try:
        return unpack(state), [
            Segment(start, decompress(messages, like=journal.text(tx, run, parse(entries))))
            for start, entries, messages in rows
        ]
    except Damaged:  # the run is replayed in full instead
        return None
