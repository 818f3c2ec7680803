"""`run --worktree`: moving a launch into a git worktree of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from backstay.cli import launches
from backstay.cli.exits import UsageError
from backstay.cli.launches import Launch
from backstay.cli.terminal.output import complain
from backstay.core.rejections import NotAllowed
from backstay.store import SqlStore


@contextmanager
def in_worktree(
    launch: Launch, store: SqlStore, run_id: str, *, is_asked: bool
) -> Iterator[Launch]:
    """The launch, in the run's worktree. A new one is removed again if the run does not begin.

    A follow-up of a run in a worktree gets one too, even without `--worktree`.
    """
    from backstay.workspace import worktrees

    if launch.review:
        raise UsageError("Give --review or --worktree, not both.")
    if known := store.read_sync(launches.load, run_id):
        if known.origin != launch.folder:
            began = f"for {known.origin}" if known.origin else "without --worktree"
            raise UsageError(f"Run {run_id!r} began {began}. Go on so, or use a new id.")
        yield replace(launch, folder=known.folder, origin=known.origin)
        return
    try:
        worktree = store.read_sync(worktrees.load, run_id)
        worktree = worktree or worktrees.Worktree.planned(store, run_id, launch.folder)
    except NotAllowed as error:
        raise UsageError(str(error)) from None
    if not is_asked and worktree.leaves_changes_out():
        raise UsageError(
            f"Run {launch.after!r} had a worktree, and a new one lacks what is not committed, such "
            "as the changes that you accepted. Commit them, or give --worktree to go on without."
        )
    store.write_sync(worktrees.save, run_id, worktree)
    try:
        worktree.create()
        complain(f"The run works in {worktree.folder}, on the branch {worktree.branch}.")
        if worktree.leaves_changes_out():
            complain("It starts from your last commit, without your uncommitted changes.")
        yield replace(launch, folder=worktree.folder, origin=launch.folder)
    finally:
        if not store.read_sync(launches.load, run_id):
            worktree.remove(keep_commits=False)
            store.write_sync(worktrees.forget, run_id)
