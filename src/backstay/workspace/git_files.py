"""Git's own files, which file tools do not write.

Git runs what its settings and hooks name. An agent that may run nothing could otherwise leave a
command for the person's next `git status`.
"""

import errno
import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from backstay.workspace import repositories
from backstay.workspace.repositories import Repository

# macOS passes over these characters in a name, and NTFS over trailing dots and spaces.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_DOT_GIT = re.compile(r"(?:\.git|git~1)[. ]*(?:[:\\].*)?", re.DOTALL)
_HOOK = re.compile(r"(?:pre|post|prepare)-[a-z-]+|(?:commit|applypatch)-msg|reference-transaction")
_GIT_DIR_PARTS = (("HEAD", "objects", "refs"), ("HEAD", "commondir"))


class GitFile(PermissionError):
    """A write to one of git's own files was refused."""

    def __init__(self, path: str) -> None:
        reason = "This is one of git's own files, such as a setting or a hook, and is read-only"
        super().__init__(errno.EACCES, reason, path)


def has_dot_git(path: str) -> bool:
    """Whether a part of this path is `.git` on some file system."""
    return any(map(_DOT_GIT.fullmatch, _folded(path).split("/")))


def check(root: str, path: str) -> None:
    if among(root, [path]):
        raise GitFile(path)


def among(root: str, paths: Collection[str]) -> set[str]:
    """Which of these are git's own files, or would be once all of them were written.

    Args:
        root: The folder on disk that is being worked in.
        paths: Absolute, with links resolved.
    """
    files = list(map(Path, paths))
    written = {_folded(str(entry)) for file in files for entry in (file, *file.parents)}

    @cache
    def is_git_dir(folder: Path) -> bool:
        """A git directory can have any name, and is known by what it holds."""
        parts = ((folder / name for name in names) for names in _GIT_DIR_PARTS)
        return any(
            all(_folded(str(p)) in written or os.path.lexists(p) for p in ps) for ps in parts
        )

    def is_in_git_dir(file: Path) -> bool:
        for entry in (file, *file.parents):
            if has_dot_git(entry.name) or is_git_dir(entry.parent):
                return True
            if os.path.isfile(entry.parent / ".git"):
                break  # a linked work tree, which may itself lie in a git directory
        return False

    @cache
    def prefixes(repository: Repository | None, hook: str) -> tuple[str, ...]:
        return tuple(_folded(os.path.realpath(own)) + "/" for own in named_by(repository, hook))

    under_root = cache(lambda: list(_repositories_under(root)))

    def is_named(file: Path) -> bool:
        known: list[Repository | None] = list(repositories.around(file.parent))
        hook = file.name if _HOOK.fullmatch(file.name) else ""
        if hook or "gitconfig" in file.name:  # it may serve a repository that lies beside it
            known += under_root()
        path = _folded(f"{file}/")
        return any(path.startswith(prefixes(each, hook)) for each in known or [None])

    return {str(file) for file in files if is_in_git_dir(file) or is_named(file)}


def named_by(repository: Repository | None, hook: str) -> Iterator[Path]:
    """The files and folders that git takes settings and hooks from, wherever they are."""
    config = repositories.config_of(repository)
    top = repository.top if repository else Path("/")
    yield from config.files
    yield from config.paths("core.fsmonitor", top)
    hooks = config.paths("core.hookspath", top)
    hooks += [template / "hooks" for template in config.paths("init.templatedir", top)]
    hooks += [folder.parent for folder in hooks if folder.name == "_"]  # husky's wrappers run those
    if repository:
        hooks.append(repository.common_dir / "hooks")
    for folder in hooks:
        if top.is_relative_to(os.path.realpath(folder)):  # the hooks lie among the project's files
            yield from [folder / hook] if hook else []
            continue
        yield folder
        with suppress(OSError), os.scandir(folder) as entries:
            yield from [Path(entry) for entry in entries if entry.is_symlink()]


def _repositories_under(root: str) -> Iterator[Repository]:
    for folder, folders, _ in os.walk(root):
        folders[:] = set(folders) - {".git", "node_modules", "site-packages"}
        if repository := repositories.at(Path(folder)):
            yield repository


def _folded(path: str) -> str:
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", path)).casefold()
