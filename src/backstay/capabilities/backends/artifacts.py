"""A shared workspace as a file tree."""

import errno
import posixpath
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from pydantic_ai.workspaces import FileEntry, WorkspaceRef

from backstay.capabilities.backends.state import absolute, entry_at, path_error
from backstay.core.codec import digest
from backstay.core.names import folders_of
from backstay.core.rejections import InvalidInput, NotFound
from backstay.store import artifacts
from backstay.workspace import Archive, Revision, Workspace


@dataclass
class ToolUse:
    """The reads and writes that one call of a user's tool makes through the backend."""

    backend: "ArtifactBackend"
    arguments: list[str]
    known: Callable[[str], Awaitable[int | None]]
    """The version of a path that the model knew when it made the call."""
    read: dict[str, int] = field(default_factory=dict)
    written: list[Revision] = field(default_factory=list)
    """The writes whose content the model gave, and therefore knows."""

    def names(self, path: str) -> bool:
        return path in map(_relative, self.arguments)

    def dictates(self, data: bytes) -> bool:
        words = data.decode(errors="replace").split()
        return any(argument.split() == words for argument in self.arguments)


tool_use: ContextVar[ToolUse | None] = ContextVar("backstay_tool_use", default=None)


class ArtifactBackend:
    """A pydantic-ai workspace backend whose every write is a revision by the handle's actor.

    A write is merged from the version that was last read through this backend; or, if a model gave
    its whole content, from the one that the model knew. Removing a file archives it. An empty
    folder lasts only as long as the backend.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.ref = WorkspaceRef(provider="backstay", id=workspace.id)
        self._read: dict[str, tuple[int, str]] = {}
        self._folders = {""}

    def version_of(self, path: str, data: bytes) -> int | None:
        """The version that `data` was read from, unless another has been read since."""
        version, content = self._read.get(_relative(path), (None, None))
        return version if content == digest(data) else None

    async def working_dir(self) -> str:
        return "/"

    async def read_bytes(self, path: str) -> bytes:
        try:
            found = await self.workspace.read(_relative(path))
        except (NotFound, InvalidInput):
            code = errno.EISDIR if await self._is_folder(_relative(path)) else errno.ENOENT
            raise path_error(code, path) from None
        self._read[found.path] = found.version, digest(found.data)
        if use := self._use():
            use.read[found.path] = found.version
        return found.data

    async def write_bytes(self, path: str, data: bytes) -> None:
        name = _relative(path)
        if await self._is_folder(name):
            raise path_error(errno.EISDIR, path)
        await self._check_parents(name)
        use, data = self._use(), bytes(data)
        if use:
            use.read.pop(name, None)  # that was the tool's own look, which the model does not get
        if use and use.dictates(data):
            made = await self.workspace.write(name, data, base=await use.known(name))
            use.written.append(made)
        else:
            made = await self.workspace.write(name, data, base=self._base(name))
        if not made.merged:
            self._read[name] = made.version, digest(data)

    async def stat(self, path: str) -> FileEntry:
        name = _relative(path)
        if (size := await self._size(name)) is None and not await self._is_folder(name):
            raise path_error(errno.ENOENT, path)
        return entry_at(f"/{name}", size)

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        if not (await self.stat(path)).is_dir:
            raise path_error(errno.ENOTDIR, path)
        prefix = posixpath.join(_relative(path), "")
        sizes: dict[str, int | None] = {
            f: None for f in self._folders if f and f.startswith(prefix)
        }
        sizes |= {found.path: found.size for found in await self.workspace.list(prefix)}
        children = {prefix + name.removeprefix(prefix).partition("/")[0] for name in sizes}
        return [entry_at(f"/{name}", sizes.get(name)) for name in sorted(children)]

    async def make_dir(self, path: str) -> None:
        name = _relative(path)
        if await self._size(name) is not None:
            raise path_error(errno.EEXIST, path)
        await self._check_parents(name)
        self._folders.update([name, *folders_of(name)])

    async def remove(self, path: str) -> None:
        name = _relative(path)
        if not name:
            raise ValueError("The root cannot be removed.")
        below = await self.workspace.list(f"{name}/") if (await self.stat(path)).is_dir else None
        names = [name] if below is None else [found.path for found in below]
        await self.workspace.commit(Archive(each, base=self._base(each)) for each in names)
        for each in names:
            self._read.pop(each, None)
        self._folders -= {folder for folder in self._folders if f"{folder}/".startswith(f"{name}/")}
        self._folders.update(folders_of(name))

    async def exists(self, path: str) -> bool:
        name = _relative(path)
        return await self._size(name) is not None or await self._is_folder(name)

    def _use(self) -> ToolUse | None:
        use = tool_use.get()
        return use if use and use.backend is self else None

    def _base(self, name: str) -> int | None:
        return self._read[name][0] if name in self._read else None

    async def _size(self, name: str) -> int | None:
        head = await self.workspace.store.read(artifacts.find, self.workspace.id, name)
        return None if head is None or head.archived else head.size

    async def _is_folder(self, name: str) -> bool:
        store, space = self.workspace.store, self.workspace.id
        return name in self._folders or bool(
            await store.read(artifacts.heads, space, f"{name}/", limit=1)
        )

    async def _check_parents(self, name: str) -> None:
        for folder in folders_of(name):
            if await self._size(folder) is not None:
                raise path_error(errno.ENOTDIR, name)


def _relative(path: str) -> str:
    return absolute(path)[1:]
