"""Artifacts and their revisions."""

from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

from backstay.core import deltas
from backstay.core.names import folders_of
from backstay.store.database import Transaction
from backstay.store.workspaces import hashed

Action = Literal["created", "changed", "reverted", "archived", "restored", "unchanged"]

_COLUMNS = "r.path, r.version, action, actor, size, type, merged, proposal, r.seq, at"
_REVISIONS = f"SELECT {_COLUMNS} FROM backstay_revisions r WHERE space = ? AND path = ? "
_HEADS = (
    f"SELECT {_COLUMNS} FROM backstay_artifacts a CROSS JOIN backstay_revisions r "
    "WHERE (r.space, r.path, r.version) = (a.space, a.path, a.version) AND a.space = ? "
)
_LIVE = "AND action <> 'archived' "


@dataclass(frozen=True)
class Revision:
    """One version of an artifact, without its content."""

    path: str
    version: int
    action: Action
    actor: str
    size: int
    type: str | None
    merged: bool
    """Whether it holds changes that its writer had not seen."""
    proposal: int | None
    seq: int
    at: float

    @property
    def archived(self) -> bool:
        return self.action == "archived"


def identify(space: str, path: str) -> str:
    return hashed([space, path])


def writer(actor: str, thread: str | None) -> str:
    """The id of an actor in a thread. In two threads it is two writers, unaware of each other."""
    return f"{actor}\n{thread or ''}"


def find(tx: Transaction, space: str, path: str, version: int | None = None) -> Revision | None:
    """That version of an artifact, or the latest."""
    if version is None:
        row = tx.row(_REVISIONS + "ORDER BY version DESC LIMIT 1", space, path.encode())
    else:
        row = tx.row(_REVISIONS + "AND version = ?", space, path.encode(), version)
    return None if row is None else _revision(row)


def as_of(tx: Transaction, space: str, path: str, seq: int) -> Revision | None:
    """The revision that was the latest when the log ended at `seq`."""
    latest = _REVISIONS + "AND seq <= ? ORDER BY version DESC LIMIT 1"
    row = tx.row(latest, space, path.encode(), seq)
    return None if row is None else _revision(row)


def changed_after(tx: Transaction, space: str, seq: int) -> list[str]:
    rows = tx.rows("SELECT path FROM backstay_artifacts WHERE space = ? AND seq > ?", space, seq)
    return sorted(path.decode() for (path,) in rows)


def history(tx: Transaction, space: str, path: str) -> list[Revision]:
    return list(map(_revision, tx.rows(_REVISIONS + "ORDER BY version", space, path.encode())))


def heads(
    tx: Transaction, space: str, prefix: str, *, archived: bool = False, limit: int = 2**62
) -> list[Revision]:
    """The latest revision of each path that starts with `prefix`."""
    rows = tx.rows(
        f"{_HEADS}{'' if archived else _LIVE}AND a.path >= ? AND a.path < ? "
        "ORDER BY a.path LIMIT ?",
        *(space, prefix.encode(), prefix.encode() + b"\xff", limit),
    )
    return list(map(_revision, rows))


def path_conflict(tx: Transaction, space: str, path: str) -> Revision | None:
    """An artifact that keeps `path` from being created: one below it, or at one of its folders."""
    for folder in folders_of(path):
        if (found := find(tx, space, folder)) and not found.archived:
            return found
    return next(iter(heads(tx, space, f"{path}/", limit=1)), None)


def actors_since(tx: Transaction, space: str, path: str, version: int) -> list[str]:
    rows = tx.rows(
        "SELECT actor FROM backstay_revisions WHERE space = ? AND path = ? AND version > ? "
        "GROUP BY actor ORDER BY min(version)",
        *(space, path.encode(), version),
    )
    return [actor for (actor,) in rows]


def written_by(tx: Transaction, space: str, path: str, by: str, after: int) -> list[int]:
    """The versions after `after` that the writer `by` made."""
    rows = tx.rows(
        "SELECT version FROM backstay_revisions WHERE artifact = ? AND writer = ? AND version > ?",
        *(identify(space, path), by, after),
    )
    return [version for (version,) in rows]


def content(tx: Transaction, space: str, path: str, version: int) -> bytes:
    # With IN, PostgreSQL would scan the artifact's whole history until it had statistics.
    one = "SELECT version, delta FROM backstay_revisions WHERE (space, path, version) = (?, ?, ?)"
    keys = [(space, path.encode(), number) for number in deltas.ancestry(version)]
    rows = tx.rows(" UNION ALL ".join([one] * len(keys)), *chain(*keys))
    return deltas.decode(delta for _, delta in sorted(rows))


def delta_of(tx: Transaction, space: str, path: str, version: int, data: bytes) -> bytes:
    """`data` as it is stored if it becomes that version."""
    parent = deltas.parent(version)
    return deltas.encode(data, content(tx, space, path, parent) if parent else b"")


def add(tx: Transaction, space: str, new: Revision, delta: bytes, thread: str | None) -> None:
    path = new.path.encode()
    artifact, by = identify(space, new.path), writer(new.actor, thread)
    earlier = tx.value(
        "SELECT nth_by_writer FROM backstay_revisions WHERE artifact = ? AND writer = ? "
        "ORDER BY seq DESC LIMIT 1",
        *(artifact, by),
    )
    tx.execute(
        "INSERT INTO backstay_revisions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        *(space, path, new.version, new.action, new.actor, new.size, new.type, int(new.merged)),
        *(new.proposal, new.seq, new.at, artifact, by, (earlier or 0) + 1, delta),
    )
    tx.execute(
        "INSERT INTO backstay_artifacts VALUES (?, ?, ?, ?) "
        "ON CONFLICT (space, path) DO UPDATE SET version = excluded.version, seq = excluded.seq",
        *(space, path, new.version, new.seq),
    )


def _revision(row: tuple[Any, ...]) -> Revision:
    path, version, action, actor, size, kind, merged, *rest = row
    return Revision(path.decode(), version, action, actor, size, kind, bool(merged), *rest)
