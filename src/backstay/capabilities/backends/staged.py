"""A folder as it would be with a run's changes, which are kept in the store until accepted."""

import errno
from collections.abc import Sequence

from pydantic_ai.workspaces import FileEntry

from backstay.capabilities.backends.local import LocalBackend
from backstay.capabilities.backends.state import StateBackend
from backstay.core.diffs import Mask
from backstay.store import SqlStore, folders
from backstay.workspace.folders import record
from backstay.workspace.slow_work import SlowWork


class StagedBackend:
    """Reads from a folder on disk, and keeps writes in the store for review."""

    def __init__(self, root: str, store: SqlStore) -> None:
        self._mask: Mask = str
        self._disk = LocalBackend(root)
        self._store, self._run_id = store, ""
        self._staged = StateBackend()
        self.ref, self.working_dir = self._disk.ref, self._disk.working_dir
        self.realpath = self._disk.realpath

    async def open(self, run_id: str, mask: Mask) -> None:
        """Load the changes that earlier attempts of the run staged."""
        self._run_id, self._mask = run_id, mask
        for change in await self._store.read(folders.having, self._run_id, "staged"):
            await self._staged.write_bytes(change.path, change.content or b"")

    async def read_bytes(self, path: str) -> bytes:
        return await (await self._holder(path)).read_bytes(await self.realpath(path))

    async def write_bytes(self, path: str, data: bytes) -> None:
        real = await self.realpath(path)
        try:
            old = await self.read_bytes(real)
        except FileNotFoundError:
            old = None
        await self._staged.write_bytes(real, data)
        store, file, slow = self._store, (str(self._disk.root), real), SlowWork()
        await slow.write(
            store,
            lambda: store.write(record, self._run_id, "staged", file, old, data, self._mask, slow),
        )

    async def stat(self, path: str) -> FileEntry:
        holder = await self._holder(path)
        return await holder.stat(path if holder is self._disk else await self.realpath(path))

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        real = await self.realpath(path)
        layers = [layer for layer in (self._disk, self._staged) if await layer.exists(real)]
        found = {e.name: e for layer in layers or [self._disk] for e in await layer.list_dir(real)}
        return [found[name] for name in sorted(found)]

    async def make_dir(self, path: str) -> None:
        if not await self.exists(path):
            await self._staged.make_dir(await self.realpath(path))

    async def remove(self, path: str) -> None:
        raise OSError(errno.EPERM, "Nothing can be removed in a run that is reviewed", path)

    async def exists(self, path: str) -> bool:
        return await (await self._holder(path)).exists(await self.realpath(path))

    async def _holder(self, path: str) -> LocalBackend | StateBackend:
        await self._disk.exists(path)  # refuses a path outside the folder
        return self._staged if await self._staged.exists(await self.realpath(path)) else self._disk
