"""A run's latest checkpoint: its state, and its transcript in segments that later ones extend.

One checkpoint in every `CHECKPOINT_STEPS` steps is kept for good, for forks to start from.
"""

import json
from dataclasses import dataclass
from typing import Any

from backstay.core import deltas, limits
from backstay.core.codec import (
    Damaged,
    ZstdError,
    compress,
    decompress,
    digest,
    pack,
    parse,
    unpack,
)
from backstay.store import journal
from backstay.store.database import Transaction

_KEPT = "FROM backstay_kept_checkpoints WHERE run = ?"


@dataclass(frozen=True)
class Segment:
    """Messages as JSON, which replace the transcript from `start` on."""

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
        *(run, key, packed := pack(state)),
    )
    # A kept one needs the segments before its own, and those from here on were just replaced.
    tx.execute(f"DELETE {_KEPT} AND start > ?", run, segment.start)
    [(version, last)] = tx.rows(f"SELECT count(*) + 1, coalesce(max(step), 0) {_KEPT}", run)
    if steps[-1] // limits.CHECKPOINT_STEPS > last // limits.CHECKPOINT_STEPS:
        delta = deltas.encode(decompress(packed), _kept_state(tx, run, deltas.parent(version)))
        tx.execute(
            "INSERT INTO backstay_kept_checkpoints VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            *(run, version, steps[-1], key, delta, segment.start, json.dumps(entries), messages),
        )


def copy(tx: Transaction, source: str, run: str, step: int) -> None:
    """Copy the last kept checkpoint up to `step` to a fork, which may use it with any model."""
    newest = f"{_KEPT} AND step <= ? ORDER BY version DESC LIMIT 1"
    if not (row := tx.row(f"SELECT version, key, start {newest}", source, step)):
        return
    version, key, start = row
    try:
        state = compress(_kept_state(tx, source, version))
    except ZstdError:  # the fork is replayed in full instead
        return
    tx.execute("INSERT INTO backstay_checkpoints VALUES (?, ?, ?)", run, _any_model(key), state)
    segment = "start, base_entries, messages"
    tx.execute(
        f"INSERT INTO backstay_kept_checkpoints SELECT ?, version, step, key, state, {segment} "
        f"{_KEPT} AND version <= ?",
        *(run, source, version),
    )
    adding = f"INSERT INTO backstay_transcripts SELECT ?, {segment}"
    tx.execute(
        f"{adding} FROM backstay_transcripts WHERE run = ? AND start < ?", run, source, start
    )
    tx.execute(f"{adding} {_KEPT} AND version = ?", run, source, version)


def key_for(setup: object, model: str) -> str:
    return f"{digest(setup)}:{digest(model)}"


def load(tx: Transaction, run: str, key: str) -> tuple[Any, list[Segment]] | None:
    """The state and the segments, in order, if they were saved under this key."""
    found = "SELECT state FROM backstay_checkpoints WHERE run = ? AND key IN (?, ?)"
    state = tx.value(found, run, key, _any_model(key))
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


def _any_model(key: str) -> str:
    return key.partition(":")[0]


def _kept_state(tx: Transaction, run: str, version: int | None) -> bytes:
    needed = deltas.ancestry(version)
    return deltas.decode(tx.value(f"SELECT state {_KEPT} AND version = ?", run, n) for n in needed)
