"""`.backstay/`: what was taken out of a conversation's context, as read-only files."""

import errno
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic_ai.workspaces import FileEntry

from backstay.capabilities.backends.state import entry_at, path_error
from backstay.core.codec import digest
from backstay.store import SqlStore, archive

FOLDER = ".backstay"


@dataclass
class ContextArchive:
    """A flat folder. Files are collected with `add`, and stored together with `save`."""

    store: SqlStore
    conversation: str
    run: str | None = None
    step: int = 0
    _added: dict[str, bytes] = field(default_factory=dict, init=False)

    def add(self, name: str, data: bytes, suffix: str = ".txt") -> str:
        """The path that `data` will have. It is the same on every attempt."""
        name = f"{name}-{digest(data)[:10]}{suffix}"
        self._added[name] = data
        return f"{FOLDER}/{name}"

    async def save(self, *, steps_back: int) -> None:
        """Store what was added, which comes from the last `steps_back` steps."""
        added, self._added = self._added, {}
        if added:
            steps = range(self.step - steps_back, self.step)
            await self.store.write(archive.add, self.conversation, added, self.run, steps)

    async def read_bytes(self, path: str) -> bytes:
        name = path.removeprefix(f"/{FOLDER}/")
        data = await self.store.read(archive.read, self.conversation, name)
        if data is None:
            raise path_error(errno.ENOENT, path)
        return data

    async def stat(self, path: str) -> FileEntry:
        return entry_at(path, None if path == f"/{FOLDER}" else len(await self.read_bytes(path)))

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        if not (await self.stat(path)).is_dir:
            raise path_error(errno.ENOTDIR, path)
        sizes = await self.store.read(archive.sizes, self.conversation)
        return [entry_at(f"{path}/{name}", size) for name, size in sizes.items()]

    async def realpath(self, path: str) -> str:
        return path
