"""Each folder as it was last scanned, and the commands that are being watched in it.

The runs of a folder share its scan. So only the first copies it, and a change is logged once.
"""

import json
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from backstay.core import limits
from backstay.core.entries import FileEntry
from backstay.store.database import Transaction, chunks, insert, marks

Masking = Literal["", "secrets", "pii"]
Watcher = Literal["command", "job"]
Stamped = tuple[int, FileEntry]
"""A stamp and an entry. The stamp changes whenever the path's status on disk does."""

_COLUMNS = ("stamp", "kind", "mode", "size", "digest", "unkept", "mark")


class Outdated(Exception):
    """Another process has changed the folder's scan since it was read."""


@dataclass
class Watch:
    """A period in which a folder's changes count as a run's, as its command or job is running."""

    id: str
    run: str
    scan: str
    folder: str
    by: Watcher
    masking: Masking
    until: float
    """The time by which the command has surely ended."""
    attempt: int = 0
    step: int = 0
    began: float = 0
    heads: dict[str, str] = field(default_factory=dict)
    """Git's HEAD at the start, by repository. A closed watch keeps those that moved."""
    indexes: dict[str, int] = field(default_factory=dict)
    """When git's index had last been written, by repository."""
    caveats: list[str] = field(default_factory=list)


def version(tx: Transaction, scan: str) -> str:
    return tx.value("SELECT version FROM backstay_scans WHERE id = ?", scan) or ""


def load(tx: Transaction, scan: str) -> dict[str, Stamped]:
    rows = tx.rows(f"SELECT path, {', '.join(_COLUMNS)} FROM backstay_scanned WHERE scan = ?", scan)
    return {os.fsdecode(row[0]): (row[1], FileEntry(*row[2:])) for row in rows}


def update(
    tx: Transaction, scan: str, versions: tuple[str, str], paths: Mapping[str, Stamped | None]
) -> None:
    """Take the scan from one version to the next, or raise `Outdated`."""
    old, new = versions
    if not old:
        tx.execute("INSERT INTO backstay_scans VALUES (?, '') ON CONFLICT DO NOTHING", scan)
    moving = "UPDATE backstay_scans SET version = ? WHERE id = ? AND version = ?"
    if not tx.changed(moving, new, scan, old):
        raise Outdated
    for some in chunks([os.fsencode(path) for path, stamped in paths.items() if not stamped]):
        removing = f"DELETE FROM backstay_scanned WHERE scan = ? AND path IN ({marks(some)})"
        tx.execute(removing, scan, *some)
    rows = [(scan, os.fsencode(path), it[0], *it[1][:-1]) for path, it in paths.items() if it]
    columns = ", ".join(f"{name} = excluded.{name}" for name in _COLUMNS)
    insert(tx, "backstay_scanned", rows, f"ON CONFLICT (scan, path) DO UPDATE SET {columns}")


def save_watch(tx: Transaction, watch: Watch, *, is_open: bool) -> None:
    tx.execute(
        "INSERT INTO backstay_watches VALUES (?, ?, ?, ?, ?) ON CONFLICT (run, id) "
        "DO UPDATE SET is_open = excluded.is_open, data = excluded.data",
        *(watch.run, watch.id, watch.scan, int(is_open), json.dumps(vars(watch))),
    )


def note_death(tx: Transaction, run_id: str) -> None:
    """Set the `until` of a dead run's open watches to just after its last sign of life.

    Commands die with their run. Call this before the run is claimed again, which erases that time.
    """
    for watch in of_run(tx, run_id, only_open=True):
        silence = tx.value(
            "SELECT {now} - CASE WHEN status = 'running' THEN renewed_at ELSE updated_at END "
            "FROM backstay_runs r LEFT JOIN backstay_leases l ON l.id = r.lease "
            "WHERE r.id = ? AND attempts = ?",
            *(run_id, watch.attempt),
        )
        if silence is not None:
            until = min(watch.until, time.time() - float(silence) + limits.LAST_WRITE_SECONDS)
            tx.execute(
                "UPDATE backstay_watches SET data = ? WHERE run = ? AND id = ? AND is_open = 1",
                *(json.dumps(vars(replace(watch, until=until))), run_id, watch.id),
            )


def open_in(tx: Transaction, scan: str) -> list[Watch]:
    return _watches(tx, "scan = ? AND is_open = 1", scan)


def of_run(tx: Transaction, run_id: str, *, only_open: bool = False) -> list[Watch]:
    return _watches(tx, "run = ? AND is_open >= ?", run_id, int(only_open))


def after(tx: Transaction, run_id: str, step: int, folder: str) -> list[Watch]:
    """A folder's watches after a step of a run, with those of later runs, oldest first."""
    created = "SELECT created_at FROM backstay_runs WHERE id = ?"
    later = f"run IN (SELECT id FROM backstay_runs WHERE created_at > ({created}))"
    own = [watch for watch in of_run(tx, run_id) if watch.step > step]
    found = (watch for watch in (*own, *_watches(tx, later, run_id)) if watch.folder == folder)
    return sorted(found, key=lambda watch: watch.began)


def copy(tx: Transaction, run_id: str, new_run_id: str, step: int, folder: str) -> None:
    """Copy the watches up to `step` to a fork, which works in `folder`."""
    for watch in of_run(tx, run_id):
        if watch.step <= step:
            heads = {top.replace(watch.folder, folder, 1): it for top, it in watch.heads.items()}
            caveats = [caveat.replace(watch.folder, folder) for caveat in watch.caveats]
            shared = replace(watch, run=new_run_id, folder=folder, heads=heads, caveats=caveats)
            save_watch(tx, shared, is_open=False)


def drop_unused(tx: Transaction) -> None:
    """Remove the scans of folders in which no run is left."""
    unused = "SELECT id FROM backstay_scans WHERE id NOT IN (SELECT scan FROM backstay_watches)"
    for (scan,) in tx.rows(unused + " {for_update}"):  # a first scan under way then starts again
        tx.execute("DELETE FROM backstay_scanned WHERE scan = ?", scan)
        tx.execute("DELETE FROM backstay_scans WHERE id = ?", scan)


def _watches(tx: Transaction, condition: str, *values: object) -> list[Watch]:
    rows = tx.rows(f"SELECT data FROM backstay_watches WHERE {condition}", *values)
    return sorted((Watch(**json.loads(data)) for (data,) in rows), key=lambda it: it.step)
