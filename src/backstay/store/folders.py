"""What runs have changed in folders on disk."""

import os
from dataclasses import dataclass
from typing import Any, Literal

from backstay.core import deltas
from backstay.core.packing import pack, unpack
from backstay.store import journal, runs
from backstay.store.database import Transaction

State = Literal["staged", "written", "undone", "discarded"]

_COLUMNS = "path, number, state, new_folders, original, previous, content"


@dataclass(frozen=True)
class FileChange:
    """A run's writes to one file, with nobody else's between them. None is no file."""

    path: str
    number: int
    state: State
    new_folders: int
    """How many of the file's folders the run created for it."""
    original: bytes | None
    previous: bytes | None
    """What the last write replaced. A kill may have kept that write from happening."""
    content: bytes | None


@dataclass(frozen=True)
class FileDiff:
    path: str
    state: State
    diff: str
    """Masked as the run masked. The contents that it was made from are exact."""


def save(tx: Transaction, run_id: str, change: FileChange, diff: str) -> None:
    like = change.original or b""
    tx.execute(
        "INSERT INTO backstay_folder_changes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) "
        "ON CONFLICT (run, path, number) DO UPDATE SET previous = excluded.previous, "
        "content = excluded.content, diff = excluded.diff",
        *(run_id, os.fsencode(change.path), change.number, change.state, change.new_folders),
        *(_encode(change.original, b""), _encode(change.previous, like)),
        *(_encode(change.content, like), pack(diff)),
    )


def last(tx: Transaction, run_id: str, path: str) -> FileChange | None:
    row = tx.row(
        f"SELECT {_COLUMNS} FROM backstay_folder_changes WHERE run = ? AND path = ? "
        "ORDER BY number DESC LIMIT 1",
        *(run_id, os.fsencode(path)),
    )
    return None if row is None else _change(row)


def having(tx: Transaction, run_id: str, state: State) -> list[FileChange]:
    rows = tx.rows(
        f"SELECT {_COLUMNS} FROM backstay_folder_changes WHERE run = ? AND state = ? "
        "ORDER BY path, number",
        *(run_id, state),
    )
    return list(map(_change, rows))


def diffs(tx: Transaction, run_id: str) -> list[FileDiff]:
    """What a run and its sub-agents changed, by path."""
    rows = tx.rows(
        "SELECT path, state, diff FROM backstay_folder_changes WHERE run = ? ORDER BY path, number",
        run_id,
    )
    found = (FileDiff(os.fsdecode(path), state, unpack(diff)) for path, state, diff in rows)
    return [each for each in found if each.diff]


def staging(tx: Transaction) -> list[str]:
    """The runs, of any tenant, whose changes can be reviewed now."""
    rows = tx.rows("SELECT DISTINCT run FROM backstay_folder_changes WHERE state = 'staged'")
    return sorted(run for (run,) in rows if runs.get(tx, run).status != "running")


def move(tx: Transaction, run_id: str, old: State, new: State) -> None:
    tx.execute(
        "UPDATE backstay_folder_changes SET state = ? WHERE run = ? AND state = ?", new, run_id, old
    )


def commands_run(tx: Transaction, run_id: str) -> int:
    """How many commands a run and its sub-agents executed. What they did is not recorded."""
    family = [run_id, *(run.id for run in runs.descendants(tx, run_id))]
    calls = (e.content() for run in family for e in journal.load(tx, run) if e.kind == "tool")
    made = (call for call in calls if call["name"] == "execute")
    return sum("value" not in call or "result" in call["value"] for call in made)


def _encode(data: bytes | None, like: bytes) -> bytes | None:
    return None if data is None else deltas.encode(data, like)


def _change(row: tuple[Any, ...]) -> FileChange:
    path, number, state, new_folders, first, *later = row
    base = [] if first is None else [first]
    original = deltas.decode(base) if base else None
    previous, content = (
        None if delta is None else deltas.decode([*base, delta]) for delta in later
    )
    return FileChange(os.fsdecode(path), number, state, new_folders, original, previous, content)
