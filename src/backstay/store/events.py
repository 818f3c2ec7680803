"""The event log: named streams, each numbered from 1. Only pruning leaves gaps."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from backstay.core.codec import parse, well_typed
from backstay.store.database import Transaction


@dataclass(frozen=True)
class Event:
    seq: int
    at: float
    kind: str
    data: dict[str, Any]


def advance(tx: Transaction, stream: str) -> None:
    """Raise the stream's counter. It stays locked until the commit, so events appear in order."""
    tx.execute(
        "INSERT INTO backstay_streams VALUES (?, 1) "
        "ON CONFLICT (name) DO UPDATE SET seq = backstay_streams.seq + 1",
        stream,
    )


def add(tx: Transaction, stream: str, kind: str, data: Mapping[str, object]) -> None:
    advance(tx, stream)
    tx.execute(
        "INSERT INTO backstay_events SELECT name, seq, {now}, ?, ? FROM backstay_streams "
        "WHERE name = ?",
        *(kind, json.dumps(data), stream),
    )


def append(tx: Transaction, stream: str, kind: str, data: Mapping[str, object]) -> int:
    """Add an event, and return its number."""
    add(tx, stream, kind, data)
    return last(tx, stream)


def amend(tx: Transaction, stream: str, seq: int, data: Mapping[str, object]) -> None:
    """Rewrite an event's data. Use it only to take a secret out."""
    tx.execute(
        "UPDATE backstay_events SET data = ? WHERE stream = ? AND seq = ?",
        *(json.dumps(data), stream, seq),
    )


def last(tx: Transaction, stream: str) -> int:
    return tx.value("SELECT seq FROM backstay_streams WHERE name = ?", stream) or 0


def read(tx: Transaction, stream: str, *, after: int = 0, limit: int | None = None) -> list[Event]:
    most = 2**62 if limit is None else limit
    return select(tx, stream, "seq > ? ORDER BY seq LIMIT ?", after, most)


def select(tx: Transaction, stream: str, clauses: str, *values: object) -> list[Event]:
    """The stream's events that match `clauses`: an SQL condition, and any order and limit."""
    sql = f"SELECT seq, at, kind, data FROM backstay_events WHERE stream = ? AND {clauses}"
    rows = tx.rows(sql, stream, *values)
    return [well_typed(Event(seq, at, kind, parse(data))) for seq, at, kind, data in rows]


def latest(tx: Transaction, stream: str, kind: str) -> dict[str, Any] | None:
    """The data of the stream's last event of this kind."""
    found = select(tx, stream, "kind = ? ORDER BY seq DESC LIMIT 1", kind)
    return found[0].data if found else None


def of_kind(tx: Transaction, stream: str, prefix: str, *, after: int) -> list[Event]:
    return select(tx, stream, "seq > ? AND kind LIKE ? ORDER BY seq", after, f"{prefix}%")


def streams(tx: Transaction, prefix: str) -> list[str]:
    rows = tx.rows("SELECT name FROM backstay_streams WHERE name LIKE ?", f"{prefix}%")
    return [name for (name,) in rows]


def drop(tx: Transaction, stream: str) -> None:
    tx.execute("DELETE FROM backstay_events WHERE stream = ?", stream)
    tx.execute("DELETE FROM backstay_streams WHERE name = ?", stream)


def drop_one(tx: Transaction, stream: str, seq: int) -> None:
    tx.execute("DELETE FROM backstay_events WHERE stream = ? AND seq = ?", stream, seq)


def copy(tx: Transaction, log: Iterable[Event], stream: str, last: int) -> None:
    """Create a stream of these events, which keep their numbers. Its counter starts at `last`."""
    tx.execute("INSERT INTO backstay_streams VALUES (?, ?)", stream, last)
    for it in log:
        adding = "INSERT INTO backstay_events VALUES (?, ?, ?, ?, ?)"
        tx.execute(adding, stream, it.seq, it.at, it.kind, json.dumps(it.data))
