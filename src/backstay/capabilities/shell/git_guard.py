"""Keeping git's hooks and config as the person left them.

Git runs what those name, outside any sandbox. Where they can be mounted read-only, they are. All
else is compared after each command and put back: everything under Landlock, files that did not
exist, and the repositories that a command has made.
"""

import ast
import math
import os
import re
import shutil
import stat
import tempfile
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from pathlib import Path

from backstay.capabilities.shell.layout import is_within, stat_field
from backstay.core import limits
from backstay.workspace import git_files, repositories
from backstay.workspace.repositories import Repository

SavedFile = tuple[int, bytes]
"""A mode, and a file's content or a link's target."""
Stamp = tuple[int, int]
"""The inode and change time of a repository's config. Moving the repository alters neither."""

# The lines that `git init`, `git clone` and the like write, none of which names a program.
_PLAIN_CONFIG = re.compile(
    rb"""[ \t]*(?:
        \[(?:core|user|init|pull|commit|extensions|(?:remote|branch|submodule)\ "[\w./-]+")\]
      | (?: repositoryformatversion | filemode | bare | logallrefupdates | ignorecase | symlinks
          | precomposeunicode | autocrlf | worktree | objectformat | refstorage | name | email
          | defaultbranch | rebase | url | fetch | remote | merge | active | gpgsign
        )\ =\ (?!ext::)[^\n\\]*
    )?""",
    re.VERBOSE | re.IGNORECASE,
)
_DEPTH = 10  # within a folder of hooks. A new folder is removed whole, however deep it is
_UNSEARCHED = {".git", "node_modules", "site-packages", "__pycache__"}


class GitGuard:
    """Watches the git files of one folder, and the `others` that commands must not change."""

    def __init__(self, root: str, writable: Collection[str], others: Collection[str]) -> None:
        self._root, self._writable, self._others = root, [root, *writable], others
        self._listings: dict[str, tuple[int, bool, list[str]]] = {}
        self._known: dict[Repository, Stamp | None] = {}
        self._made: set[Repository] = set()
        """The repositories that commands made, and may change in harmless ways or remove."""
        self._saved: dict[str, tuple[int | None, dict[str, SavedFile]]] = {}
        self.git_dirs: set[str] = set()
        """Where commands may commit, which for a linked work tree is outside the folder."""

    @property
    def paths(self) -> list[str]:
        return [path for path in self._saved if os.path.realpath(path) == path]

    def remember(self) -> None:
        """Save the protected files as they are now, as the state to restore."""
        above = next(repositories.around(Path(self._root)), None)
        found = {*self._inside(), *filter(None, [above])}
        self._made = {each for each in self._made & found if not any(_planted_in(each))}
        self._known = {each: _stamp(each) for each in found - self._made}
        folders = {os.path.realpath(each.common_dir) for each in self._known}
        self.git_dirs = {folder for folder in folders if is_within(folder, self._writable)}
        self.git_dirs.update(_own_git_dir(above) if above else ())
        named = [*self._others, *(str(p) for each in self._known for p in _files_of(each))]
        places = {*map(_located, named), *map(os.path.realpath, named)}  # a link, and its target
        self._saved = {
            path: (_parent_inode(path), dict(_entries(path)))
            for path in sorted(filter(self._is_writable, places))
        }

    def dumps(self) -> str:
        """Serialise what `restore` needs, for the process that resumes after a kill."""
        known = {tuple(map(str, astuple(each))): stamp for each, stamp in self._known.items()}
        return ascii((self._root, [*self._writable, *self.git_dirs], known, self._saved))

    @classmethod
    def loads(cls, text: str) -> "GitGuard":
        root, writable, known, saved = ast.literal_eval(text)
        guard = cls(root, writable, ())
        guard._known = {Repository(*map(Path, paths)): stamp for paths, stamp in known.items()}
        guard._saved = saved
        return guard

    def restore(self, mounted: Collection[str], until: float = math.inf) -> tuple[list[str], str]:
        """Undo changes to the files. Returns their paths, and where the changed ones are now.

        Args:
            mounted: The paths that commands could not change.
            until: The time after which a change is the person's.
        """
        found = set(self._inside())
        self._follow_moves(found)
        self._made |= found - self._known.keys()
        wrong: dict[str, SavedFile | None] = {}
        for path, (parent, saved) in self._saved.items():
            # Only a person can have changed a read-only file, unless its folder was swapped.
            if not (path in mounted and _parent_inode(path) == parent):
                now = dict(_entries(path))
                wrong |= {p: saved.get(p) for p in now | saved if now.get(p) != saved.get(p)}
        for repository in found - self._known.keys():
            for file, entry in _planted_in(repository):
                if self._is_writable(path := _located(file)) and not is_within(path, self._saved):
                    wrong[path] = entry
        for path in list(wrong):  # a link in the place of one of its folders is what has to go
            links = filter(os.path.islink, map(str, Path(path).parents))
            for link in filter(self._is_writable, links):
                wrong.setdefault(link, None)
        wrong = {path: entry for path, entry in wrong.items() if _changed_at(path) <= until}
        aside, undone = "", []
        for number, (path, entry) in enumerate(sorted(wrong.items())):
            folder, name = os.path.split(path)
            if os.path.realpath(folder) != folder or not os.path.isdir(folder):
                continue  # the repository is gone, or the path would lead elsewhere
            if not os.access(folder, os.W_OK | os.X_OK):
                os.chmod(folder, stat.S_IMODE(os.stat(folder).st_mode) | 0o700)
            stays = entry and stat.S_ISDIR(entry[0]) and _is_real_dir(path)
            if os.path.lexists(path) and not stays:
                aside = aside or tempfile.mkdtemp(prefix="backstay-undone-")
                shutil.move(path, os.path.join(aside, f"{number}-{name}"))
            if entry:
                _create(path, entry)
            undone.append(path)
        return undone, aside

    def _follow_moves(self, found: set[Repository]) -> None:
        """Keep guarding a person's repository where a command has moved it, as it is not new."""
        gone = {stamp: it for it, stamp in self._known.items() if not os.path.lexists(it.git_dir)}
        for new in found - self._known.keys():
            if (stamp := _stamp(new)) and (old := gone.pop(stamp, None)):
                moved = partial(_moved, str(old.top), str(new.top))
                self._known[new] = self._known.pop(old)
                self._saved |= {
                    moved(path): (parent, {moved(p): entry for p, entry in saved.items()})
                    for path, (parent, saved) in self._saved.items()
                }

    def _is_writable(self, path: str) -> bool:
        return is_within(path, [*self._writable, *self.git_dirs])

    def _inside(self) -> Iterator[Repository]:
        """The repositories in the folder. Only folders that have changed are listed again."""
        queue = deque([self._root])
        for _ in range(limits.SEARCHED_FOLDERS):
            if not queue:
                return
            with suppress(OSError):
                changed = os.stat(folder := queue.popleft()).st_ctime_ns
                if self._listings.get(folder, (None,))[0] != changed:
                    entries = list(os.scandir(folder))
                    inner = (e for e in entries if e.is_dir(follow_symlinks=False))
                    paths = [e.path for e in inner if e.name not in _UNSEARCHED]
                    self._listings[folder] = changed, any(e.name == ".git" for e in entries), paths
                _, has_git, paths = self._listings[folder]
                queue += paths
                if has_git and (found := repositories.at(Path(folder))):
                    yield found


def _own_git_dir(repository: Repository) -> list[str]:
    """The git directory, if it owns this work tree. A command can make `.git` name any folder."""
    link, git_dir = repository.top / ".git", Path(os.path.realpath(repository.git_dir))
    if git_dir == link:
        return [str(git_dir)] if (git_dir / "HEAD").is_file() else []
    back = repositories.read(git_dir / "gitdir").strip()
    if back and git_dir.parent.name == "worktrees" and not git_dir.is_relative_to(repository.top):
        return [str(git_dir.parent.parent)] * (Path(os.path.realpath(git_dir / back)) == link)
    config = repositories.config_of(Repository(repository.top, git_dir, git_dir))
    tops = map(os.path.realpath, config.paths("core.worktree", git_dir))  # as for a submodule
    return [str(git_dir)] * (str(repository.top) in tops)


def _files_of(repository: Repository) -> Iterator[Path]:
    yield from git_files.named_by(repository, "")
    for git_dir in (repository.git_dir, *repository.common_dir.glob("worktrees/*")):
        yield from (git_dir / "commondir", git_dir / "config.worktree")
    yield repository.common_dir / "commondir"
    if not _is_real_dir(link := repository.top / ".git"):
        yield link


def _planted_in(repository: Repository) -> Iterator[tuple[Path, SavedFile | None]]:
    """A new repository's hooks and unsafe config files, each with its safe form, if any."""
    hooks = repository.common_dir / "hooks"
    with suppress(OSError):
        found = [hooks] if hooks.is_symlink() else list(hooks.iterdir())
        yield from ((hook, None) for hook in found if hook.suffix != ".sample")
    for file in (repository.common_dir / "config", repository.git_dir / "config.worktree"):
        lines = os.fsencode(repositories.read(file)).split(b"\n")
        plain = list(filter(_PLAIN_CONFIG.fullmatch, lines))
        if plain != lines or file.is_symlink():
            yield file, (stat.S_IFREG | 0o644, b"\n".join(plain))


def _stamp(repository: Repository) -> Stamp | None:
    with suppress(OSError):
        status = os.lstat(repository.top / ".git" / "config")
        return status.st_ino, status.st_ctime_ns
    return None


def _moved(old: str, new: str, path: str) -> str:
    return new + path.removeprefix(old) if is_within(path, [old]) else path


def _changed_at(path: str) -> float:
    """When the path last changed, or was removed."""
    return next(p for p in (Path(path), *Path(path).parents) if os.path.lexists(p)).lstat().st_ctime


def _located(path: str | Path) -> str:
    """The path with the links in its folders resolved, but not one at its end."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def _entries(path: str, depth: int = _DEPTH) -> Iterator[tuple[str, SavedFile]]:
    with suppress(OSError):
        mode = os.lstat(path).st_mode
        if stat.S_ISLNK(mode):
            yield path, (mode, os.readlink(os.fsencode(path)))
        elif stat.S_ISREG(mode) and os.access(path, os.R_OK):
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                yield path, (mode, file.read(limits.FILE_BYTES))
        else:
            yield path, (mode, b"")
            for name in os.listdir(path) if depth else ():
                yield from _entries(os.path.join(path, name), depth - 1)


def _create(path: str, entry: SavedFile) -> None:
    mode, data = entry
    if stat.S_ISLNK(mode):
        os.symlink(data, path)
    elif stat.S_ISDIR(mode):
        os.makedirs(path, exist_ok=True)
        os.chmod(path, stat.S_IMODE(mode))
    else:
        with open(path, "xb") as file:
            os.fchmod(file.fileno(), stat.S_IMODE(mode))
            file.write(data)


def _is_real_dir(path: str | Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _parent_inode(path: str) -> int | None:
    return stat_field(os.path.dirname(path), "st_ino")
