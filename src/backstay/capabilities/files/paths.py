"""Resolving a path that the model gave, and keeping it inside the working folder."""

import errno
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.workspaces import (
    FileEntry,
    LocalWorkspaceBackend,
    Workspace,
    WorkspaceBackend,
    WorkspaceError,
    WrapperWorkspace,
)

from backstay.capabilities.backends.archive import FOLDER, ContextArchive
from backstay.capabilities.backends.local import LocalBackend
from backstay.capabilities.backends.staged import StagedBackend
from backstay.capabilities.backends.state import absolute
from backstay.capabilities.files import near_matches
from backstay.core import limits, notebooks
from backstay.core.edits import EditRefused
from backstay.core.masking import Masker
from backstay.core.text import TextFile, Unencodable, one_line, well_formed
from backstay.runtime.run import Run
from backstay.runtime.window import result_tokens, room_of

OnThisMachine = LocalBackend | LocalWorkspaceBackend
"""The backends that change a folder on this machine."""


class Tree(Protocol):
    """The read-only file operations that a workspace and the context archive share."""

    async def read_bytes(self, path: str) -> bytes: ...
    async def stat(self, path: str) -> FileEntry: ...
    async def list_dir(self, path: str) -> Sequence[FileEntry]: ...
    async def realpath(self, path: str) -> str: ...


@dataclass(frozen=True)
class Place:
    """A resolved path, with the tree that holds it and the rules for showing its content."""

    tree: Tree
    root: str
    path: str
    """Absolute, inside the root, with symlinks resolved."""
    masker: Masker
    """Files are masked before they are cut into pages or excerpts, which could halve a secret."""
    page_bytes: int

    @property
    def is_archive(self) -> bool:
        return isinstance(self.tree, ContextArchive)

    @property
    def is_on_disk(self) -> bool:
        """Whether its paths are this machine's, so that the repository around them can be read."""
        backend = backend_of(self.tree) if isinstance(self.tree, Workspace) else None
        return isinstance(backend, OnThisMachine | StagedBackend)

    def contains(self, path: str) -> bool:
        return (path + "/").startswith(posixpath.join(self.root, ""))

    def relative(self, path: str) -> str:
        return path[len(self.root) :].lstrip("/")

    async def read(self) -> bytes:
        if ((await self.tree.stat(self.path)).size or 0) > limits.FILE_BYTES:
            raise OSError(errno.EFBIG, f"File too large: over {limits.FILE_BYTES:,} bytes")
        return await self.tree.read_bytes(self.path)

    def decode(self, path: str, data: bytes) -> TextFile | None:
        """The text that the model is shown, or None if the file is binary."""
        if self.is_archive and path.endswith(".txt"):
            return TextFile(data.decode())
        file = TextFile.decode(data)
        if file and (notebook := notebooks.parse(path, file.text)):
            return TextFile(notebook.shown(self.masker.mask))
        return file


def backend_of(workspace: Workspace) -> WorkspaceBackend:
    while isinstance(workspace, WrapperWorkspace):
        workspace = workspace.wrapped
    return workspace.backend


def archive_of(ctx: RunContext[Any]) -> ContextArchive:
    """The run's context archive. Sub-agents share it, so they can pass its paths around."""
    return ContextArchive(*Run.of(ctx).root.conversation, ctx.run_id, ctx.run_step)


def archive_place(ctx: RunContext[Any], path: str) -> Place | None:
    virtual = absolute(path)
    if virtual.split("/")[1] != FOLDER:
        return None
    return Place(archive_of(ctx), "/", virtual, Run.of(ctx).masker, page_bytes(ctx))


async def locate(ctx: RunContext[Any], path: str, *, may_be_new: bool = True) -> Place:
    """Resolve `path`. A new name that nearly matches an existing one is refused."""
    place = await _as_typed(ctx, path)
    if place.is_archive or await ctx.workspace.exists(place.path):
        return place
    if path.startswith("~/") and not await ctx.workspace.exists("~"):
        raise _outside(path)
    meant = await near_matches.meant(ctx.workspace, place, path, may_be_new=may_be_new)
    return place if meant == place.path else await _as_typed(ctx, path, meant)


async def _as_typed(ctx: RunContext[Any], path: str, meant: str = "") -> Place:
    if "\0" in path or well_formed(path) != path:
        raise ToolFailed(f"{one_line(path, 200)!a} is not a valid path.")
    workspace = ctx.workspace
    root = await workspace.working_dir()
    if place := archive_place(ctx, path.removeprefix(f"{root}/")):
        return place
    real = await workspace.realpath(meant or path)
    place = Place(workspace, root, real, Run.of(ctx).masker, page_bytes(ctx))
    # In a tree whose root is "/", climbing out would quietly lead back in.
    climbs = root == "/" and posixpath.normpath(path.lstrip("/")).split("/")[0] == ".."
    if climbs or not place.contains(place.path):
        raise _outside(path)
    return place


def _outside(path: str) -> ToolFailed:
    return ToolFailed(
        f"{path} leads outside the working folder, which file tools cannot leave. "
        "Give a path relative to that folder."
    )


@contextmanager
def explaining_errors(path: str) -> Iterator[None]:
    """Tell the model of a path or a workspace that cannot be used, so that the run goes on."""
    try:
        yield
    except EditRefused as error:
        raise ToolFailed(f"{path}: {error}") from error
    except Unencodable as error:
        raise ToolFailed(f"{path} {error} Nothing was changed.") from error
    except (OSError, WorkspaceError) as error:
        reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise ToolFailed(well_formed(f"{one_line(path, 300)}: {reason}")) from error


def page_bytes(ctx: RunContext[Any]) -> int:
    """The most bytes that `read`, `grep`, `ls` or `glob` returns, without its closing note.

    `execute` returns all of its output, because a command cannot be asked for its next page.
    Eviction shortens that output, and keeps the whole of it for `read`.
    """
    # At three bytes a token, a page and its note are below the limit for eviction in any script.
    return min(limits.PAGE_BYTES, 3 * result_tokens(room_of(ctx)) - 200)
