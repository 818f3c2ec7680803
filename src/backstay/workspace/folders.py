"""What can be done with a run's changes to a folder: undo, redo, accept, discard and fork."""

import os
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from backstay.core.entries import FileEntry, Unkept
from backstay.core.errors import RunFinished
from backstay.core.rejections import InvalidInput, NotAllowed, NotFound
from backstay.core.text import well_formed
from backstay.store import SqlStore, copies, folder_log, requests, runs, scans, schedule, sealed
from backstay.store.copies import Copies
from backstay.store.database import Transaction
from backstay.store.folder_log import LoggedChange, State
from backstay.store.sqlite import store_files
from backstay.workspace import git_files, worktrees
from backstay.workspace.disk import Node
from backstay.workspace.recording import catch_up
from backstay.workspace.restoring import OnClash, Restoration, Wish, is_same, merged

Loader = Callable[[FileEntry | None], Node | None]

_WHERE_THEY_ARE: dict[State, str] = {
    "staged": "They wait to be accepted or discarded.",
    "written": "They are in the folder.",
    "undone": "They were taken back.",
    "discarded": "They were discarded.",
}


class Settled(list[str]):
    """The paths that changed. `left` explains what was left alone, or may not be the run's work."""

    def __init__(self, paths: Iterable[str] = (), left: Iterable[str] = ()) -> None:
        super().__init__(paths)
        self.left = list(left)


def undo(
    store: SqlStore,
    run_id: str,
    *,
    to: int = 0,
    paths: Collection[str] = (),
    on_clash: OnClash = "refuse",
) -> Settled:
    """Take back what a run changed, keeping what others did between its steps and since.

    Args:
        to: Keep the changes up to and including this step.
        paths: Take back only these and what is under them. Each is full, or relative to the folder.
            A renamed file gets its old name back.
    """
    log = _log_of(store, run_id)
    named = [replace(it, by="cut off") if paths and it.by == "late" else it for it in log]
    chosen = _having(named, "written", run_id, "in its folder to take back")
    if to and any(not change.step for change in chosen):
        raise NotAllowed(f"Run {run_id!r} is from a release that did not record steps.")
    if not (chosen := [change for change in chosen if change.step > to or not to]):
        raise NotFound(f"Run {run_id!r} has no changes to take back after step {to}.")
    for path in paths:
        if not any(folder_log.is_under(change, path) for change in chosen):
            raise NotFound(f"Run {run_id!r} has no change to {path} to take back.")
    chosen = _at(store, chosen, paths) if paths else chosen
    restoration = _backwards(store, chosen, log, on_clash)
    chosen = [change for change in chosen if change.full_path not in restoration.clashes]
    number = max(change.undo for change in log) + 1

    def mark(tx: Transaction) -> None:
        folder_log.mark(tx, run_id, chosen, "undone", number)
        _tell_model(tx, run_id, "Your changes to these were undone", log, restoration)

    _apply_logged(store, run_id, restoration, log, number, mark)
    changed, caveats = _named(restoration), store.read_sync(folder_log.caveats, run_id, chosen)
    shown = set(changed)
    if doubtful := {it.path for it in chosen if it.by == "command" and it.full_path in shown}:
        caveats.append(
            "If you edited one of these while a command ran, that is taken back too, and a redo "
            f"brings it back: {folder_log.listed(doubtful)}."
        )
    return Settled(changed, [*restoration.left, *caveats])


def redo(store: SqlStore, run_id: str, *, on_clash: OnClash = "refuse") -> Settled:
    """Take back the last undo that still stands."""
    log = _log_of(store, run_id)
    standing = (it for it in log if it.state == ("written" if it.by == "undo" else "undone"))
    if not (number := max((change.undo for change in standing), default=0)):
        raise NotFound(f"Run {run_id!r} has no undo to take back.")
    undos = [it for it in log if (it.by, it.state, it.undo) == ("undo", "written", number)]
    undone = [it for it in log if it.by != "undo" and it.undo == number]
    restoration = _backwards(store, undos, log, on_clash)

    def mark(tx: Transaction) -> None:
        folder_log.mark(tx, run_id, undos, "undone", number)
        folder_log.mark(tx, run_id, undone, "written")
        _tell_model(
            tx, run_id, "The undo of your changes to these was taken back", log, restoration
        )

    _apply_logged(store, run_id, restoration, log, 0, mark)
    return Settled(_named(restoration), restoration.left)


def accept(store: SqlStore, run_id: str, *, on_clash: OnClash = "refuse") -> Settled:
    """Merge what a run staged, or did in its worktree, into the folder."""
    log, load = _log_of(store, run_id), loader(store)
    if worktree := store.read_sync(worktrees.load, run_id):
        chosen = [change for change in log if change.is_own and change.state == "written"]
        steps = {path: [pair] for path, pair in worktree.changes(chosen).items()}
    else:
        chosen = _having(log, "staged", run_id, "that wait for a review")
        steps = {
            path: [(load(own[0].old), load(own[-1].new)) for own in of_path]
            for path, of_path in folder_log.series(chosen).items()
        }
    wishes = {path: Wish(partial(_merged_forwards, own), own[-1][1]) for path, own in steps.items()}
    renamed = {}
    for target, source in store.read_sync(folder_log.renames, chosen).items():
        old, new = (
            os.path.join(worktree.origin if worktree else it.folder, it.path)
            for it in (source, target)
        )
        renamed[old] = new, partial(merged, steps[old][0][0] if old in steps else None)
    restoration = Restoration(wishes, on_clash, renamed=renamed)
    _refuse_git_files(list(restoration.plan))

    def mark(tx: Transaction) -> None:
        if worktree:
            folder_log.move_log(tx, run_id, worktree.folder, worktree.origin)
            _end_with_worktree(tx, run_id, by="accept")
        numbers = {change.number for change in chosen}
        for change in folder_log.log(tx, run_id):
            sides = filter(None, (change.old, change.new))
            has_copies = all(side.unkept in ("", "cache") for side in sides)
            is_merged = has_copies and change.full_path not in restoration.clashes
            if change.number in numbers and is_merged:
                folder_log.mark(tx, run_id, [change], "written")
            elif change.number in numbers or (worktree and change.undo):
                folder_log.mark(tx, run_id, [change], "discarded")

    # What is overwritten by force has no other copy, so that merge is logged like an undo.
    if on_clash == "overwrite":
        _apply_logged(store, run_id, restoration, log, max([0, *(it.undo for it in log)]) + 1, mark)
    else:
        restoration.apply(lambda: store.write_sync(mark))
    notes = worktree.remove(keep_commits=True) if worktree else []
    return Settled(_named(restoration), [*restoration.left, *notes])


def discard(store: SqlStore, run_id: str) -> None:
    """Drop what a run staged, or its worktree and branch."""
    log = _log_of(store, run_id)
    if worktree := store.read_sync(worktrees.load, run_id):
        worktree.remove(keep_commits=False)
    chosen = log if worktree else _having(log, "staged", run_id, "that wait for a review")

    def mark(tx: Transaction) -> None:
        folder_log.mark(tx, run_id, chosen, "discarded")
        if worktree:
            _end_with_worktree(tx, run_id, by="discard")

    store.write_sync(mark)


def write_as_of(store: SqlStore, run_id: str, step: int, source: str, target: str) -> list[str]:
    """Make `target` a copy of the run's folder `source`, with its changes up to `step` only.

    What neither it nor a later run changed is copied as it is now. Returns sentences on what
    could not be taken back.
    """
    catch_up(store, run_id)
    log = store.read_sync(folder_log.own_changes, run_id)
    source, target = map(os.path.realpath, (log[0].folder if log else source, target))
    if os.path.lexists(target) and (not os.path.isdir(target) or os.listdir(target)):
        raise InvalidInput(f"{target} exists already. Name a new or empty folder.")
    if not os.path.isdir(source):
        raise NotFound(f"The run's folder {source} is not on this machine.")

    then: dict[str, FileEntry | None] = {}
    for change in log:
        if change.folder == source and change.state in ("written", "undone"):
            if change.step <= step or change.path not in then:
                then[change.path] = change.new if change.step <= step else change.old
    log += (later := store.read_sync(folder_log.later_changes, run_id, source))
    then = {change.path: change.old for change in reversed(later)} | then

    def is_skipped(path: Path) -> bool:
        is_special = not (path.is_symlink() or path.is_dir() or path.is_file())
        is_shared = path == Path(source, ".git") and not stat.S_ISDIR(path.lstat().st_mode)
        is_shared |= path == Path(source, ".git", "worktrees")  # git would act on the original's
        is_newer = then.get(str(path.relative_to(source)), True) is None
        return is_special or is_shared or is_newer or str(path) in (target, *store_files())

    def skipped(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if is_skipped(Path(folder, name))]

    shutil.copytree(source, target, symlinks=True, ignore=skipped, dirs_exist_ok=True)
    load, last = loader(store), {change.path: change.new for change in log}
    wishes = {
        os.path.join(target, path): Wish(
            partial(_regardless, node := load(entry)), node, _unkept(last[path])
        )
        for path, entry in then.items()
        if not (entry and entry.unkept == "git" and entry == last[path])  # it has just been copied
    }
    (restoration := Restoration(wishes, "overwrite")).apply()
    return restoration.left


def _log_of(store: SqlStore, run_id: str) -> list[LoggedChange]:
    run = store.read_sync(runs.get, run_id)
    if run.root != run_id:
        raise NotAllowed(f"Run {run_id!r} is part of run {run.root!r}, which has its changes.")
    if run.status == "running":
        raise NotAllowed(f"Run {run_id!r} is still running. Stop it first.")
    catch_up(store, run_id)
    return store.read_sync(folder_log.log, run_id)


def _tell_model(
    tx: Transaction, run_id: str, what: str, log: Sequence[LoggedChange], restoration: Restoration
) -> None:
    """Leave a run that may be resumed a message, or its model would count on work that is gone."""
    changed = set(_named(restoration))
    if paths := {change.path for change in log if change.is_own and change.full_path in changed}:
        with suppress(RunFinished):
            runs.send(tx, run_id, well_formed(f"{what}: {folder_log.listed(paths)}."), by="undo")


def _end_with_worktree(tx: Transaction, run_id: str, *, by: str) -> None:
    """End a run whose worktree is gone, and drop the caveats about that folder."""
    worktrees.forget(tx, run_id)
    requests.stop_waiting(tx, run_id, by=f"`{by}`")
    schedule.withdraw(tx, run_id)
    for watch in scans.of_run(tx, run_id):
        scans.save_watch(tx, replace(watch, caveats=[]), is_open=False)


def _having(
    log: Sequence[LoggedChange], state: State, run_id: str, what: str
) -> list[LoggedChange]:
    own = [change for change in log if change.is_own]
    if not (chosen := [change for change in own if change.state == state]):
        why = [_WHERE_THEY_ARE[each] for each in sorted({change.state for change in own})]
        raise NotFound(" ".join([f"Run {run_id!r} has no changes {what}.", *why]))
    return chosen


def _at(
    store: SqlStore, changes: Sequence[LoggedChange], paths: Collection[str]
) -> list[LoggedChange]:
    """The changes at or under the paths, and those of their files under earlier names."""
    sources = store.read_sync(folder_log.renames, changes)
    earlier = {target.full_path: source.full_path for target, source in sources.items()}
    found = {change.full_path for change in changes if folder_log.is_among(change, paths)}
    while more := {earlier[path] for path in found & earlier.keys()} - found:
        found |= more
    return [change for change in changes if change.full_path in found]


def _backwards(
    store: SqlStore, chosen: Sequence[LoggedChange], log: Sequence[LoggedChange], on_clash: OnClash
) -> Restoration:
    load = loader(store)

    def undone(
        series: list[list[LoggedChange]], start: Node | None, now: Node | None
    ) -> Node | None:
        for own in reversed(series):
            last, old = own[-1], start if own is series[0] else load(own[0].old)
            # A kill may have prevented a tool's change, and an earlier undo made a folder again.
            may_be_void = last.by == "tool" or (now is not None and now.kind == "folder")
            is_void = may_be_void and is_same(now, load(last.old))
            now = merged(load(last.old if is_void else last.new), old, now)
        return now

    series, wishes = folder_log.series(chosen), {}
    for path, own in series.items():
        start = load(own[0][0].old)
        wishes[path] = Wish(partial(undone, own, start), start, _unkept(own[-1][-1].new))
    renamed = {
        target.full_path: (source.full_path, partial(undone, series[target.full_path]))
        for target, source in store.read_sync(folder_log.renames, chosen).items()
    }
    modes = {it.full_path: it.old.mode for it in log if it.old and it.old.kind == "folder"}
    return Restoration(wishes, on_clash, modes, renamed)


def _merged_forwards(
    steps: Iterable[tuple[Node | None, Node | None]], now: Node | None
) -> Node | None:
    for old, new in steps:
        now = merged(old, new, now)
    return now


def _regardless(wanted: Node | None, now: Node | None) -> Node | None:
    return wanted


def _unkept(entry: FileEntry | None) -> Unkept:
    return entry.unkept if entry else ""


def loader(store: SqlStore) -> Loader:
    """A function that fetches the contents of entries, each once."""
    content = cache(lambda digest: store.read_sync(copies.load, digest))

    def load(entry: FileEntry | None) -> Node | None:
        if entry is None:
            return None
        data = content(entry.copy) if entry.copy else b""
        return Node(entry.kind, entry.mode, data, entry.unkept, entry.identity)

    return load


def _apply_logged(
    store: SqlStore,
    run_id: str,
    restoration: Restoration,
    log: Sequence[LoggedChange],
    number: int,
    then: Callable[[Transaction], object],
) -> None:
    """Apply a plan, and log it as undo `number`. What it replaces is stored first."""
    kept = Copies(store, sealed.private_key())
    known: Mapping[str, list[list[LoggedChange]]] = folder_log.series(log)
    load = loader(store)

    def entry(path: str, node: Node | None) -> FileEntry | None:
        if node is None or not node.has_data:
            return node and node.entry("")
        ends = (side for own in known.get(path, ()) for side in (own[0].old, own[-1].new))
        alike = (end for end in ends if end and end.copy and end.size == len(node.data))
        stored = (end.copy for end in alike if (it := load(end)) and it.data == node.data)
        return node.entry(next(stored, "") or kept.add(node.data))

    state: State = "written" if number else "undone"
    changes = [
        LoggedChange(
            *os.path.split(path), entry(path, now), entry(path, wanted), "undo", state, undo=number
        )
        for path, (now, wanted) in restoration.plan.items()
    ]

    def append(tx: Transaction) -> None:
        folder_log.append(tx, run_id, changes)
        kept.save(tx)

    kept.pack()
    store.write_sync(append)
    try:
        restoration.apply(lambda: store.write_sync(then))
    except NotAllowed:
        added = store.read_sync(folder_log.log, run_id)[len(log) :]
        store.write_sync(folder_log.mark, run_id, added, "discarded")
        raise


def _named(restoration: Restoration) -> list[str]:
    """The paths of a plan, but for caches, and folders that came or went with their contents."""
    parents = set(map(os.path.dirname, restoration.plan))
    return [
        path
        for path, sides in restoration.plan.items()
        if (all(sides) or path not in parents)
        and not any(side and side.unkept == "cache" for side in sides)
    ]


def _refuse_git_files(paths: list[str]) -> None:
    """Refuse git's own files again, since its settings may have changed after staging."""
    root = os.path.commonpath(list(map(os.path.dirname, paths))) if paths else ""
    if own := git_files.among(root, paths):
        raise NotAllowed(f"Nothing was changed. {max(own)} is one of git's own files.")
