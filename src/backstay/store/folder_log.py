"""The log of what each run has changed in folders on disk, by step.

Rows are only added. Accepting, discarding or undoing one changes nothing but its state.

A text's masked form is kept beside the exact one, so that any two states can be compared later
without the run's masker or key.
"""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from backstay.core import entries, limits
from backstay.core.codec import pack, unpack
from backstay.core.entries import FileEntry, is_same
from backstay.core.renames import similar
from backstay.store import copies, journal, runs, scans
from backstay.store.database import Transaction, chunks, insert, marks

State = Literal["staged", "written", "undone", "discarded"]
Author = Literal["tool", "command", "job", "cut off", "overlap", "late", "undo"]
"""A late change was found after a kill, but made once the run had died. It is not the run's."""

AWAITING_REVIEW = (
    "SELECT run FROM backstay_folder_log WHERE state = 'staged' "
    "UNION SELECT run FROM backstay_worktrees JOIN backstay_runs ON id = run"
)
"""SQL for the runs whose changes are yet to be accepted or discarded."""

_MAY_BE_ANOTHERS: dict[Author, str] = {
    "job": "while a background job was running",
    "cut off": "during or after a command that a kill cut off",
    "overlap": "while another run's command was running too",
}


@dataclass(frozen=True)
class LoggedChange:
    """A row of the log. A file tool logs before it writes, so a kill may have prevented that."""

    folder: str
    path: str
    """Relative to the folder."""
    old: FileEntry | None
    new: FileEntry | None
    by: Author = "tool"
    state: State = "written"
    step: int = 0
    """The step of the top-level run."""
    number: int = 0
    undo: int = 0
    """The undo that took it back, or that it is part of. They are numbered from 1."""
    diff: str | None = None
    """For a row from format 1 or 2, the masked diff. Its contents may not be shown."""

    @property
    def is_own(self) -> bool:
        return self.by not in ("late", "undo")

    @property
    def full_path(self) -> str:
        return os.path.join(self.folder, self.path)


@dataclass(frozen=True)
class FileDiff:
    """What an unbroken series of changes did to one path. It is masked as the run was."""

    path: str
    state: State
    diff: str
    steps: list[int] = field(default_factory=list)
    header: str = ""
    """The lines that go before the diff in a patch, for a rename, a link or a mode."""


def append(tx: Transaction, run_id: str, changes: Sequence[LoggedChange]) -> None:
    """Add rows to a top-level run's log. Their copies must be saved in this transaction."""
    runs.hold(tx, run_id)
    last = tx.value("SELECT max(number) FROM backstay_folder_log WHERE run = ?", run_id) or 0
    rows = [
        (
            *(run_id, number, it.step, it.by, it.state, it.undo),
            *(os.fsencode(it.folder), os.fsencode(it.path), json.dumps([it.old, it.new])),
            None if it.diff is None else pack(it.diff),
        )
        for number, it in enumerate(changes, last + 1)
    ]
    insert(tx, "backstay_folder_log", rows)
    sides = (side for change in changes for side in (change.old, change.new) if side)
    held = sorted({(run_id, each) for side in sides for each in (side.copy, side.shown) if each})
    insert(tx, "backstay_copy_holders", held, "ON CONFLICT DO NOTHING")


def log(tx: Transaction, run_id: str, path: str | None = None) -> list[LoggedChange]:
    """A run's changes in order, with its sub-agents' and its undos'. `path` is relative."""
    only, values = ("AND path = ?", [os.fsencode(path)]) if path else ("", [])
    rows = tx.rows(
        "SELECT folder, path, entries, author, state, step, number, undo, diff "
        f"FROM backstay_folder_log WHERE run = ? {only} ORDER BY number",
        *(run_id, *values),
    )

    def change(folder: bytes, path: bytes, sides: str, *facts: Any) -> LoggedChange:
        old, new = (side and FileEntry(*side) for side in json.loads(sides))
        by, state, step, number, undo, diff = facts
        place = os.fsdecode(folder), os.fsdecode(path)
        return LoggedChange(*place, old, new, by, state, step, number, undo, diff and unpack(diff))

    return [change(*row) for row in rows]


def own_changes(tx: Transaction, run_id: str, path: str | None = None) -> list[LoggedChange]:
    return [change for change in log(tx, run_id, path) if change.is_own]


def later_changes(tx: Transaction, run_id: str, folder: str) -> list[LoggedChange]:
    """What the runs that began after this one have changed in a folder, in order."""
    later = tx.rows(
        "SELECT id FROM backstay_runs r WHERE created_at > ? AND EXISTS (SELECT 1 FROM "
        "backstay_folder_log WHERE run = r.id AND folder = ?) ORDER BY created_at",
        *(runs.get(tx, run_id).created_at, os.fsencode(folder)),
    )
    changes = (change for (run,) in later for change in own_changes(tx, run))
    return [change for change in changes if (change.folder, change.state) == (folder, "written")]


def mark(
    tx: Transaction, run_id: str, changes: Iterable[LoggedChange], state: State, undo: int = 0
) -> None:
    for some in chunks([change.number for change in changes]):
        tx.execute(
            "UPDATE backstay_folder_log SET state = ?, undo = ? "
            f"WHERE run = ? AND number IN ({marks(some)})",
            *(state, undo, run_id, *some),
        )


def series(changes: Iterable[LoggedChange]) -> dict[str, list[list[LoggedChange]]]:
    """Group changes by full path, and then into series that nobody else's change interrupts."""
    found: dict[str, list[list[LoggedChange]]] = defaultdict(list)
    for change in changes:
        own = found[change.full_path]
        if own and _continues(own[-1][-1], change):
            own[-1].append(change)
        else:
            own.append([change])
    return dict(sorted(found.items()))


def _continues(last: LoggedChange, change: LoggedChange) -> bool:
    was_prevented = last.by == "tool" and is_same(last.old, change.old)
    is_alike = (last.state, last.diff is None) == (change.state, change.diff is None)
    return is_alike and (is_same(last.new, change.old) or was_prevented) and not last.diff


def net_changes(changes: Iterable[LoggedChange]) -> list[tuple[LoggedChange, list[int]]]:
    """Each series that leaves a difference, as one change, with its steps. Caches are left out."""
    net = (
        (replace(own[-1], old=own[0].old), sorted({change.step for change in own} - {0}))
        for of_path in series(changes).values()
        for own in of_path
    )
    return [
        (change, steps)
        for change, steps in net
        if not is_same(change.old, change.new)
        and not any(side and side.unkept == "cache" for side in (change.old, change.new))
    ]


def renames(tx: Transaction, changes: Iterable[LoggedChange]) -> dict[LoggedChange, LoggedChange]:
    """Map each creation of a file to the deletion of one with the same or similar content."""
    changes = list(changes)
    deleted = defaultdict(list)
    for change in reversed(changes):
        if change.old and change.old.size and change.old.copy and not change.new:
            deleted[change.state, change.old._replace(shown="")].append(change)
    created = {it: (it.state, it.new._replace(shown="")) for it in changes if it.new and not it.old}
    found = {it: deleted[key].pop() for it, key in created.items() if deleted[key]}

    def texts(some: Iterable[LoggedChange], state: State) -> dict[LoggedChange, tuple[str, bytes]]:
        sides = ((it, it.old or it.new) for it in some if it.state == state and it not in found)
        return {
            change: (change.full_path, copies.load(tx, side.shown))
            for change, side in sides
            if side and side.kind == "file" and side.shown
        }

    left = [change for alike in deleted.values() for change in alike]
    for state in {it.state for it in left} & {it.state for it in created if it not in found}:
        found |= similar(texts(left, state), texts(created, state))
    return found


def diffs(tx: Transaction, run_id: str, path: str | None = None) -> list[FileDiff]:
    """What a run and its sub-agents changed, by path. `path` is relative."""
    return diffs_of(tx, own_changes(tx, run_id, path))


def diffs_of(tx: Transaction, changes: Iterable[LoggedChange]) -> list[FileDiff]:
    net = _without_implied_folders(net_changes(changes))
    sources = renames(tx, (change for change, _ in net))
    targets = {source: target for target, source in sources.items()}

    def described(change: LoggedChange) -> Iterator[tuple[str, str]]:
        old, new = change.old, change.new
        if change.diff is not None:
            yield "", change.diff
        elif change in targets:
            names = map(entries.quoted, (change.path, targets[change].path))
            yield "", "{} was renamed to {}\n".format(*names)
        elif (source := sources.get(change)) and source.old and new:
            texts = shown(source.old), shown(new)
            yield entries.describe_rename(source.path, change.path, source.old, new, texts)
        else:
            is_replaced = old and new and old.kind != new.kind
            for a, b in [(old, None), (None, new)] if is_replaced else [(old, new)]:
                yield entries.describe(change.path, a, b, (shown(a), shown(b)))

    def shown(entry: FileEntry | None) -> bytes | None:
        return copies.load(tx, entry.shown) if entry and entry.shown else None

    return [
        FileDiff(change.full_path, change.state, diff, steps, header)
        for change, steps in net
        for header, diff in described(change)
        if diff
    ]


def changed_paths(tx: Transaction, run_id: str, state: State) -> list[str]:
    """The full paths that `diffs` would list with this state. It builds no diffs."""
    net = _without_implied_folders(net_changes(own_changes(tx, run_id)))
    return sorted({change.full_path for change, _ in net if change.state == state})


def _without_implied_folders(
    net: list[tuple[LoggedChange, list[int]]],
) -> list[tuple[LoggedChange, list[int]]]:
    """Leave out each folder that was created or deleted together with something in it."""
    parents = {os.path.dirname(change.full_path) for change, _ in net}

    def is_implied(change: LoggedChange) -> bool:
        sides = [side for side in (change.old, change.new) if side]
        return len(sides) == 1 and sides[0].kind == "folder" and change.full_path in parents

    return [(change, steps) for change, steps in net if not is_implied(change)]


def caveats(
    tx: Transaction, run_id: str, changes: Collection[LoggedChange] | None = None
) -> list[str]:
    """Sentences on what the log does not hold, and on which of its changes may be another's."""
    watches = scans.of_run(tx, run_id)
    said = list(dict.fromkeys(caveat for watch in watches for caveat in watch.caveats))
    whole = log(tx, run_id)
    if late := {it.path for it in whole if (it.by, it.state) == ("late", "written")}:
        said.append(
            "These last changed after the run was killed, so they count as someone else's, and "
            f"only an undo that names them takes them back: {listed(late)}."
        )
    changes = [change for change in whole if change.is_own] if changes is None else changes
    visible = {change.full_path for change, _ in net_changes(changes)}
    for by, when in _MAY_BE_ANOTHERS.items():
        if paths := {it.path for it in changes if it.by == by and it.full_path in visible}:
            said.append(
                f"These changed {when}, and count as the run's, though someone else may have "
                f"changed them: {listed(paths)}."
            )
    if not watches and commands_run(tx, run_id):
        said.append("The run also executed commands. What they did is not on record.")
    return said


def listed(paths: Iterable[str]) -> str:
    names = list(map(entries.quoted, sorted(paths)))
    more = len(names) - limits.NAMED_PATHS
    return ", ".join(names[: limits.NAMED_PATHS]) + f" and {more:,} more" * (more > 0)


def commands_run(tx: Transaction, run_id: str) -> int:
    """How many commands a run and its sub-agents executed."""
    family = runs.family(tx, run_id)
    calls = (e.content() for run in family for e in journal.load(tx, run.id) if e.kind == "tool")
    made = (call for call in calls if call["name"] == "execute")
    return sum("value" not in call or "result" in call["value"] for call in made)


def paths_by_step(tx: Transaction, run_id: str) -> dict[int, list[str]]:
    """The relative paths that each step changed."""
    found: dict[int, dict[str, None]] = defaultdict(dict)
    for change in own_changes(tx, run_id):
        found[change.step][change.path] = None
    return {step: list(paths) for step, paths in found.items() if step}


def is_among(change: LoggedChange, paths: Collection[str]) -> bool:
    """Whether a change is at or under one of the paths. With none, every change is."""
    return not paths or any(is_under(change, path) for path in paths)


def is_under(change: LoggedChange, path: str) -> bool:
    top = os.path.normpath(os.path.join(change.folder, path))
    return f"{change.full_path}/".startswith(os.path.join(top, ""))


def copy_log(tx: Transaction, run_id: str, new_run_id: str, step: int, folder: str) -> None:
    """Copy the log as it was after `step` to a fork, which works in `folder`."""
    copies.lock(tx)
    as_then: dict[State, State] = {"undone": "written", "discarded": "staged"}
    changes = own_changes(tx, run_id)
    shared = [
        replace(change, folder=folder, state=as_then.get(change.state, change.state), undo=0)
        for change in changes
        if change.step <= step and change.folder == changes[0].folder
    ]
    append(tx, new_run_id, shared)


def move_log(tx: Transaction, run_id: str, old: str, new: str) -> None:
    """Move a run's changes in the log from `old` to `new`, which they were merged into."""
    moving = "UPDATE backstay_folder_log SET folder = ? WHERE run = ? AND folder = ?"
    tx.execute(moving, os.fsencode(new), run_id, os.fsencode(old))


def staging(tx: Transaction) -> list[str]:
    """The runs, of any tenant, whose changes can be reviewed now."""
    rows = tx.rows(AWAITING_REVIEW)
    return sorted(run for (run,) in rows if runs.get(tx, run).status != "running")


def awaits_review(tx: Transaction, run_id: str) -> bool:
    return bool(tx.row(f"SELECT 1 FROM ({AWAITING_REVIEW}) r WHERE run = ?", run_id))


def live_runs_in(tx: Transaction, folder: str) -> list[str]:
    """The running top-level runs that work in this folder, or in one above or below it."""

    def overlaps(other: str) -> bool:
        return os.path.commonpath([folder, other]) in (folder, other)

    def folders_of(run_id: str) -> Iterator[str]:
        if (launch := runs.detail(tx, run_id, "launch")) and launch.get("folder"):
            yield from [launch["folder"]] * (not launch.get("review"))
            return
        written = "SELECT folder FROM backstay_folder_log WHERE run = ? AND state = 'written'"
        yield from (os.fsdecode(found) for (found,) in tx.rows(f"{written} LIMIT 1", run_id))
        yield from (watch.folder for watch in scans.of_run(tx, run_id))

    running = tx.rows("SELECT id FROM backstay_runs WHERE status = 'running' AND parent IS NULL")
    here = (run for (run,) in running if any(map(overlaps, folders_of(run))))
    return sorted(run for run in here if runs.get(tx, run).status == "running")
