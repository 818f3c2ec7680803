"""A run's changes to a folder on disk: recording them, accepting them and taking them back."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import groupby, takewhile
from pathlib import Path

from backstay.core.codec import pack
from backstay.core.diffs import Mask, unified
from backstay.core.merging import Clash, merge
from backstay.core.rejections import NotAllowed, NotFound, VersionConflict
from backstay.store import SqlStore, folders, runs
from backstay.store.database import Transaction
from backstay.store.folders import FileChange, Packed, State
from backstay.workspace import disk, git_files
from backstay.workspace.slow_work import SlowWork

Content = bytes | None

_WHERE_THEY_ARE: dict[State, str] = {
    "staged": "They wait to be accepted or discarded.",
    "written": "They are in the folder.",
    "undone": "They were taken back.",
    "discarded": "They were discarded.",
}


def record(
    tx: Transaction,
    run_id: str,
    state: State,
    file: tuple[str, str],
    old: Content,
    new: Content,
    mask: Mask,
    slow: SlowWork | None = None,
) -> None:
    """Note that the run replaces `old` by `new`. `file` is a folder, and a path under it."""
    folder, path = file
    last = folders.last(tx, run_id, path)

    def prepared(_: Transaction) -> tuple[Packed, bytes]:
        change, original = _continued(last, state, old) or (_begun(path, last, state, old), old)
        diff = unified(original, new, os.path.relpath(path, folder), mask=mask)
        return change._replace(content=folders.encode(new, original)), pack(diff)

    size = len(old or b"") + len(new or b"") + (last.size if last else 0)
    folders.save(tx, run_id, *(slow or SlowWork()).result(tx, last, prepared, size))


def _continued(last: Packed | None, state: State, old: Content) -> tuple[Packed, Content] | None:
    """The last change and its original, unless someone else has written since."""
    if last and last.state == state:
        original = folders.decode(last.original)
        # Deltas are compared, to save memory. If another zstd made them, a new change begins.
        if (previous := folders.encode(old, original)) in (last.content, last.previous):
            return last._replace(previous=previous), original
    return None


def _begun(path: str, last: Packed | None, state: State, old: Content) -> Packed:
    missing = list(takewhile(lambda parent: not parent.exists(), Path(path).parents))
    number = last.number + 1 if last else 1
    contents = folders.encode(old), folders.encode(old, old), None
    return Packed(os.fsencode(path), number, state, len(missing), *contents)


def undo(store: SqlStore, run_id: str) -> list[str]:
    """Take back what a run wrote, keeping later edits, and return the paths that changed."""
    return _settle(store, run_id, "written", "undone", _undone)


def accept(store: SqlStore, run_id: str) -> list[str]:
    """Merge what a run staged into the folder, and return the paths that changed."""
    return _settle(store, run_id, "staged", "written", _accepted)


def discard(store: SqlStore, run_id: str) -> None:
    _settle(store, run_id, "staged", "discarded", lambda changes, current: None)


def _settle(
    store: SqlStore,
    run_id: str,
    old: State,
    new: State,
    outcome: Callable[[list[FileChange], Content], Content],
) -> list[str]:
    run = store.read_sync(runs.get, run_id)
    if run.root != run_id:
        raise NotAllowed(f"Run {run_id!r} is part of run {run.root!r}, which has its changes.")
    if run.status == "running":
        raise NotAllowed(f"Run {run_id!r} is still running. Stop it first.")
    changes = store.read_sync(folders.having, run_id, old)
    if not changes:
        what = "in its folder to take back" if old == "written" else "that wait for a review"
        states = sorted({each.state for each in store.read_sync(folders.diffs, run_id)})
        why = [_WHERE_THEY_ARE[state] for state in states]
        raise NotFound(" ".join([f"Run {run_id!r} has no changes {what}.", *why]))
    plan = _plan(changes, outcome) if new != "discarded" else {}
    if plan and new == "written":  # an undo only puts back what was there
        _refuse_git_files(list(plan))
    with ExitStack() as on_failure:
        for path, (current, wanted) in plan.items():
            _put(path, current, wanted)
            on_failure.callback(_put, path, wanted, current)
        store.write_sync(folders.move, run_id, old, new)
        on_failure.pop_all()
    if new == "undone":
        _remove_new_folders(changes)
    return list(plan)


def _plan(
    changes: list[FileChange], outcome: Callable[[list[FileChange], Content], Content]
) -> dict[str, tuple[Content, Content]]:
    plan, clashes = {}, []
    for path, own in groupby(changes, lambda change: change.path):
        try:
            current = _read(path)
            if (wanted := outcome(list(own), current)) != current:
                plan[path] = current, wanted
        except (Clash, OSError) as clash:
            clashes.append(f"  {path}: {getattr(clash, 'strerror', clash)}")
    if clashes:
        told = "Nothing was changed, because the run and someone else both changed:"
        raise VersionConflict("\n".join([told, *clashes]))
    return plan


def _refuse_git_files(paths: list[str]) -> None:
    """Refuse git's own files again, since its settings may have changed after staging."""
    root = os.path.commonpath(list(map(os.path.dirname, paths)))
    if own := git_files.among(root, paths):
        raise NotAllowed(f"Nothing was changed. {min(own)} is one of git's own files.")


def _undone(changes: list[FileChange], current: Content) -> Content:
    for change in reversed(changes):
        is_untouched = current == change.previous
        current = (
            change.original if is_untouched else _merge(change.content, change.original, current)
        )
    return current


def _accepted(changes: list[FileChange], current: Content) -> Content:
    for change in changes:
        current = _merge(change.original, change.content, current)
    return current


def _merge(base: Content, ours: Content, theirs: Content) -> Content:
    if ours in (base, theirs):
        return theirs
    if theirs == base:
        return ours
    if base is None or ours is None or theirs is None:
        raise Clash("whether it exists" if theirs is None else "a file that the run created")
    return merge(base, ours, theirs)


def _read(path: str) -> Content:
    if os.path.realpath(path) != path:
        raise Clash("the path, which now leads through a link")
    try:
        disk.require_file(os.stat(path), path)
    except FileNotFoundError:
        return None
    return Path(path).read_bytes()


def _put(path: str, expected: Content, wanted: Content) -> None:
    try:
        if _read(path) != expected:
            raise VersionConflict(f"Nothing was changed, because {path} is being edited.")
        if wanted is None:
            os.unlink(path)
        else:
            disk.replace(path, wanted, expected)
    except OSError as error:
        raise NotAllowed(f"Nothing was changed. {path}: {error.strerror}") from error


def _remove_new_folders(changes: list[FileChange]) -> None:
    made = {folder for each in changes for folder in Path(each.path).parents[: each.new_folders]}
    for folder in sorted(made, reverse=True):
        with suppress(OSError):  # it holds something else
            folder.rmdir()
