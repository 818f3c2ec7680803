"""A git worktree and branch of a run's own, and what the run has changed there."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_data_path

from backstay.core.codec import digest
from backstay.core.rejections import NotAllowed, NotFound
from backstay.store import SqlStore, folder_log
from backstay.store.database import Transaction
from backstay.store.folder_log import LoggedChange
from backstay.workspace import disk
from backstay.workspace.disk import Node
from backstay.workspace.scanning import CACHES

_LINK_MODE, _EXECUTABLE_MODE, _SUBMODULE_MODE = "120000", "100755", "160000"


@dataclass(frozen=True)
class Worktree:
    """A run's worktree. Git runs in the person's repository, as the run could alter its `.git`."""

    repository: str
    """The top of the person's work tree."""
    prefix: str
    """The folder within it that the run was started for."""
    top: str
    branch: str
    base: str
    """The commit that the branch began at."""

    @property
    def folder(self) -> str:
        return os.path.normpath(os.path.join(self.top, self.prefix))

    @property
    def origin(self) -> str:
        return os.path.normpath(os.path.join(self.repository, self.prefix))

    @classmethod
    def planned(cls, store: SqlStore, run_id: str, folder: str) -> "Worktree":
        """The worktree that a run in `folder` would get. Nothing is made yet."""
        try:
            repository = git(folder, "rev-parse", "--show-toplevel").removesuffix("\n")
            base = git(folder, "rev-parse", "--verify", "HEAD").strip()
        except NotAllowed as error:
            needs = f"A worktree needs a git repository with a commit, and {folder} is in none."
            raise NotAllowed(f"{needs} {error}") from None
        name = re.sub(r"[^A-Za-z0-9_-]+", "-", run_id)[:60]
        mark = digest([store.name, run_id, repository])[:6]
        top = user_data_path("backstay-worktrees") / f"{name}-{mark}" / Path(repository).name
        is_taken = git(folder, "branch", "--list", f"backstay/{name}")
        branch = f"backstay/{name}" + f"-{mark}" * bool(is_taken)
        prefix = os.path.relpath(folder, repository)
        return cls(repository, prefix, os.path.realpath(top), branch, base)

    def create(self) -> None:
        """Check the branch out, unless that has been done. A kill may have cut it off."""
        if not os.path.isdir(self.top):
            os.makedirs(Path(self.top).parents[1], mode=0o700, exist_ok=True)
            has_branch = git(self.repository, "branch", "--list", self.branch)
            source = (
                [self.top, self.branch] if has_branch else ["-b", self.branch, self.top, self.base]
            )
            git(self.repository, "worktree", "add", "--force", *source)
        os.makedirs(self.folder, exist_ok=True)

    def leaves_changes_out(self) -> bool:
        """Whether the person has uncommitted changes, which the worktree does not have."""
        return bool(git(self.repository, "--no-optional-locks", "status", "--porcelain"))

    def changes(self, logged: Iterable[LoggedChange]) -> dict[str, tuple[Node | None, Node | None]]:
        """By path in the person's work tree, what the base had and what the worktree has.

        Git is asked, so that this includes what a person or another tool did in the worktree.
        The log adds ignored files and folders.
        """
        if not os.path.isdir(self.top):
            raise NotFound(f"The run's worktree {self.top} is gone. Discard the run.")
        with tempfile.TemporaryDirectory() as scratch:
            tree, index = f"--work-tree={self.top}", os.path.join(scratch, "index")
            git(self.repository, tree, "read-tree", self.base, GIT_INDEX_FILE=index)
            listing = ["ls-files", "-z", "--modified", "--others", "--exclude-standard"]
            listing += [f"--exclude={name}/" for name in CACHES]
            paths = set(git(self.repository, tree, *listing, GIT_INDEX_FILE=index).split("\0")[:-1])
        paths = {path.rstrip("/") for path in paths} | {
            os.path.relpath(change.full_path, self.top)
            for change, _ in folder_log.net_changes(logged)
            if not any(side and side.unkept for side in (change.old, change.new))
        }
        paths |= {str(parent) for path in paths for parent in Path(path).parents[:-1]}
        rows = git(self.repository, "ls-tree", "-rtz", self.base).split("\0")[:-1]
        modes = {row.partition("\t")[2]: row.partition(" ")[0] for row in rows}
        found = {}
        for path in sorted(paths):
            if modes.get(path) != _SUBMODULE_MODE:
                new = self._now(path)
                found[os.path.join(self.repository, path)] = (
                    self._then(path, modes.get(path), new),
                    new,
                )
        return found

    def _now(self, path: str) -> Node | None:
        full = os.path.join(self.top, path)
        if os.path.realpath(parent := os.path.dirname(full)) != parent or not os.path.lexists(full):
            return None
        if os.path.isdir(full) and os.path.lexists(os.path.join(full, ".git")):
            raise NotAllowed(f"Nothing was changed. Move the repository {full} out first.")
        return disk.node_at(full, os.lstat(full))

    def _then(self, path: str, mode: str | None, new: Node | None) -> Node | None:
        """What the base has at a path. Of the permissions, git knows only whether it may be run."""
        if mode is None or not mode.startswith("1"):
            return disk.FOLDER if mode else None
        form = "blob" if mode == _LINK_MODE else "--filters"
        data = os.fsencode(git(self.repository, "cat-file", form, f"{self.base}:{path}"))
        if mode == _LINK_MODE:
            return Node("link", data=data)
        bits = new.mode if new and new.kind == "file" and new.mode is not None else 0o644
        if bool(bits & 0o100) != (mode == _EXECUTABLE_MODE):
            bits = bits & ~0o111 if bits & 0o100 else bits | (bits & 0o444) >> 2
        return Node("file", bits, data)

    def remove(self, *, keep_commits: bool) -> list[str]:
        """Remove the worktree and the branch. Returns a sentence if the branch is kept."""
        shutil.rmtree(Path(self.top).parent, ignore_errors=True)
        with suppress(NotAllowed):  # the person may have removed it, or the repository
            git(self.repository, "worktree", "remove", "--force", "--force", self.top)
        with suppress(NotAllowed):
            if keep_commits and git(self.repository, "rev-list", f"{self.base}..{self.branch}"):
                return [f"The run's commits stay on the branch {self.branch}."]
            git(self.repository, "branch", "-D", self.branch)
        return []


def save(tx: Transaction, run_id: str, worktree: Worktree) -> None:
    keeping = "INSERT INTO backstay_worktrees VALUES (?, ?) ON CONFLICT DO NOTHING"
    tx.execute(keeping, run_id, json.dumps(vars(worktree)))


def load(tx: Transaction, run_id: str) -> Worktree | None:
    """The run's worktree, until that is accepted or discarded."""
    data = tx.value("SELECT data FROM backstay_worktrees WHERE run = ?", run_id)
    return Worktree(**json.loads(data)) if data else None


def by_run(tx: Transaction) -> dict[str, Worktree]:
    rows = tx.rows("SELECT run, data FROM backstay_worktrees")
    return {run_id: Worktree(**json.loads(data)) for run_id, data in rows}


def forget(tx: Transaction, run_id: str) -> None:
    tx.execute("DELETE FROM backstay_worktrees WHERE run = ?", run_id)


def git(folder: str, *arguments: str, **variables: str) -> str:
    local = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")  # these are set inside git's hooks
    env = {name: value for name, value in os.environ.items() if name not in local}
    try:
        done = subprocess.run(
            ["git", "-C", folder, *arguments], env=env | variables, capture_output=True, check=False
        )
    except FileNotFoundError:
        raise NotAllowed("Git is not installed.") from None
    if done.returncode:
        raise NotAllowed(f"Git says: {done.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(done.stdout)
