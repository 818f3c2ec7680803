"""A fork's folder: making it, and detaching its links and git's state from the original."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from backstay.core.errors import NotForkable
from backstay.core.rejections import NotAllowed
from backstay.store.scans import Watch
from backstay.workspace import repositories, worktrees


def place_beside(folder: str) -> str:
    """The stem of a copy's path. It is outside the repository, or git would act on the original."""
    top = repositories.folders_down_to(Path(folder))[0]
    return str(top) if os.access(top.parent, os.W_OK) else folder


@contextmanager
def new_folder(path: str | os.PathLike[str]) -> Iterator[str]:
    """A new or empty folder. If the fork fails, it is left as it was found."""
    target = os.path.realpath(os.path.expanduser(path))
    try:
        if not (was_there := os.path.isdir(target) and not os.listdir(target)):
            os.makedirs(target)  # of two forks that name it, one fails here
        try:
            yield target
        except BaseException:
            shutil.rmtree(target, ignore_errors=True)
            if was_there:
                os.makedirs(target, exist_ok=True)
            raise
    except FileExistsError:
        raise NotForkable(f"{target} exists already. Name a new or empty folder.") from None
    except OSError as error:
        raise NotForkable(f"The fork's folder {target} cannot be made: {error}") from error


def files_in(folder: str) -> list[str]:
    return [
        os.path.relpath(os.path.join(parent, name), folder)
        for parent, _, names in os.walk(folder)
        for name in names
    ]


def detach(old: str, new: str, later: Iterable[Watch]) -> Iterator[str]:
    """Point the links in the copy `new` at itself, and undo the `later` moves of git's HEAD.

    Yields sentences on what a person should know of the result.
    """
    for parent, folders, files in os.walk(new):
        for link in filter(Path.is_symlink, (Path(parent, name) for name in (*folders, *files))):
            target = Path(os.path.normpath(parent / link.readlink()))
            if target.is_relative_to(old) and not target.is_relative_to(new):
                link.unlink()
                link.symlink_to(os.path.relpath(new / target.relative_to(old), parent))
        if "pyvenv.cfg" in files:
            yield (
                f"The scripts and editable installs in {parent} still lead to {old}, so they may "
                "run the original's code. Make that environment anew."
            )
    heads: dict[Path, str] = {}
    for watch in later:
        heads = {Path(top): head for top, head in watch.heads.items()} | heads
    for top, head in heads.items():
        if top.is_relative_to(old):
            yield from _rewind(new / top.relative_to(old), head)
    if any(repositories.around(Path(old))) and not repositories.at(Path(new)):
        yield f"The fork has no git repository of its own, since none is kept inside {old}."


def _rewind(top: Path, head: str) -> Iterator[str]:
    """Set HEAD, as `repositories.head_of` names it, and the index. The files stay as they are."""
    repository, own = repositories.at(top), top / ".git"
    if repository is None or repositories.head_of(repository) == head:
        return
    links = (path for path in own.rglob("*") if path.is_symlink() and path.parent != own / "hooks")
    if repository.common_dir.resolve() != own or any(links):
        yield f"Git's HEAD in {top} is not set back to {head}, as its files lead elsewhere."
        return

    def git(*arguments: str) -> None:
        # The run may have made this repository, so it must not get a program started.
        inert = "-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}"
        worktrees.git(str(top), f"--git-dir={own}", *inert, *arguments, GIT_ALLOW_PROTOCOL="")

    branch, _, commit = head.rpartition(" at ")
    has_commit = commit != repositories.NO_COMMIT
    try:
        git("read-tree", *(["--end-of-options", commit] if has_commit else ["--empty"]))
        if branch:
            git("symbolic-ref", "HEAD", f"refs/heads/{branch}")
        moving = ["--end-of-options", "HEAD", commit] if has_commit else ["-d", "HEAD"]
        git("update-ref", *["--no-deref"] * (not branch), *moving)
    except NotAllowed as error:
        yield f"Git's HEAD in {top} could not be set back to {head}. {error}"
    else:
        yield f"Git's HEAD in {top} is back on {head}, with nothing staged. Other branches stay."
