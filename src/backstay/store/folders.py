"""What runs have changed in folders on disk."""

import os
from dataclasses import dataclass
from typing import Literal, NamedTuple

from backstay.core import deltas
from backstay.core.codec import unpack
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
    """The diff, masked with the run's masker. The stored contents are not masked."""


class Packed(NamedTuple):
    """A `FileChange` as it is stored. The later contents are deltas against the original."""

    path: bytes
    number: int
    state: State
    new_folders: int
    original: bytes | None
    previous: bytes | None
    content: bytes | None

    @property
    def size(self) -> int:
        """The size of its contents, once unpacked."""
        return sum(map(deltas.size, filter(None, (self.original, self.previous, self.content))))

    def unpacked(self) -> FileChange:
        original = decode(self.original)
        later = decode(self.previous, original), decode(self.content, original)
        path = os.fsdecode(self.path)
        return FileChange(path, self.number, self.state, self.new_folders, original, *later)


def encode(data: bytes | None, original: bytes | None = None) -> bytes | None:
    return None if data is None else deltas.encode(data, original or b"")


def decode(delta: bytes | None, original: bytes | None = None) -> bytes | None:
    return None if delta is None else deltas.decode([delta], original or b"")


def save(tx: Transaction, run_id: str, change: Packed, packed_diff: bytes) -> None:
    tx.execute(
        "INSERT INTO backstay_folder_changes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) "
        "ON CONFLICT (run, path, number) DO UPDATE SET previous = excluded.previous, "
        "content = excluded.content, diff = excluded.diff",
        *(run_id, *change, packed_diff),
    )


def last(tx: Transaction, run_id: str, path: str) -> Packed | None:
    row = tx.row(
        f"SELECT {_COLUMNS} FROM backstay_folder_changes WHERE run = ? AND path = ? "
        "ORDER BY number DESC LIMIT 1",
        *(run_id, os.fsencode(path)),
    )
    return None if row is None else Packed(*row)


def having(tx: Transaction, run_id: str, state: State) -> list[FileChange]:
    rows = tx.rows(
        f"SELECT {_COLUMNS} FROM backstay_folder_changes WHERE run = ? AND state = ? "
        "ORDER BY path, number",
        *(run_id, state),
    )
    return [Packed(*row).unpacked() for row in rows]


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
