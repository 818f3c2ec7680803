"""A folder as it would be with a run's changes, which are kept in the store until accepted."""

import asyncio
import errno
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic_ai.workspaces import FileEntry

from backstay.capabilities.backends.local import LocalBackend
from backstay.capabilities.backends.state import entry_at, path_error
from backstay.core.masking import NOTHING, Masker
from backstay.store import SqlStore, folder_log
from backstay.workspace import disk
from backstay.workspace.disk import FOLDER, Node
from backstay.workspace.recording import Plan, Recorder

_MOST_LINKS = 40  # as in Linux


class StagedBackend:
    """Reads from a folder on disk, and keeps changes in the store for review."""

    def __init__(self, root: str, store: SqlStore) -> None:
        self._masker = NOTHING
        self._disk, self._store, self._run_id = LocalBackend(root), store, ""
        self._root = str(self._disk.root)
        self._staged: dict[str, Node | None] = {}
        self.ref, self.working_dir = self._disk.ref, self._disk.working_dir

    async def open(self, run_id: str, masker: Masker) -> None:
        """Load the changes that earlier attempts of the run staged."""
        from backstay.workspace.folders import loader  # it loads all of undo, which few runs need

        self._run_id, self._masker = run_id, masker
        log, load = await self._store.read(folder_log.log, run_id), loader(self._store)
        last = {change.full_path: change.new for change in log if change.state == "staged"}
        self._staged = await asyncio.to_thread(lambda: {p: load(it) for p, it in last.items()})

    async def realpath(self, path: str) -> str:
        """Follow links as they would be, since some may have been moved or deleted."""
        real, parts, links = "/", os.path.join(self._root, path).split("/")[::-1], 0
        while parts:
            real = os.path.normpath(os.path.join(real, parts.pop()))
            if links < _MOST_LINKS and (target := self._target_of(real)):
                real, links = "/" if target[0] == "/" else os.path.dirname(real), links + 1
                parts += target.split("/")[::-1]
        return real

    async def read_bytes(self, path: str) -> bytes:
        if (real := await self._inside(path)) not in self._staged:
            return await self._disk.read_bytes(real)
        if not (node := self._staged[real]) or node.kind != "file":
            raise path_error(errno.EISDIR if node else errno.ENOENT, path)
        return node.data

    async def write_bytes(self, path: str, data: bytes) -> None:
        real, old = await self._inside(path), None
        if await self.exists(real):
            await self.read_bytes(real)  # refuses what is not a file
            _, old = await asyncio.to_thread(lambda: next(self.tree(real)))
        await self._stage({real: (old, Node("file", old.mode if old else None, data))})

    async def stat(self, path: str) -> FileEntry:
        if (real := await self._inside(path)) not in self._staged:
            found = await self._disk.stat(real)
            size = None if found.is_dir else found.size or 0
        elif node := self._staged[real]:
            size = None if node.kind == "folder" else len(node.data)
        else:
            raise path_error(errno.ENOENT, path)
        return entry_at(os.path.join(self._root, path), size)

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        if not (await self.stat(real := await self._inside(path))).is_dir:
            raise path_error(errno.ENOTDIR, path)
        on_disk = await self._disk.list_dir(real) if self._shows_disk(real) else []
        found = {entry.path: entry for entry in on_disk if entry.path not in self._staged}
        for child, node in self._staged.items():
            if node and os.path.dirname(child) == real:
                found[child] = entry_at(child, None if node.kind == "folder" else len(node.data))
        return [found[child] for child in sorted(found)]

    async def make_dir(self, path: str) -> None:
        if not await self.exists(path):
            await self._stage({await self._inside(path): (None, FOLDER)})

    async def remove(self, path: str) -> None:
        nodes = await self._nodes_under(await self._entry(path))
        await self._stage({each: (node, None) for each, node in nodes.items()})

    async def move(self, src: str, dst: str) -> None:
        source, target = await self._entry(src), await self._entry(dst)
        nodes = await self._nodes_under(source)
        replaced = await self._nodes_under(target) if await self.exists(target) else {}
        moved = {target + each.removeprefix(source): node for each, node in nodes.items()}
        await self._stage(
            {each: (node, None) for each, node in nodes.items()}
            | {each: (replaced.get(each), node) for each, node in moved.items()}
        )

    async def exists(self, path: str) -> bool:
        real = await self._inside(path)
        return bool(self._staged[real]) if real in self._staged else await self._disk.exists(real)

    def tree(self, top: str) -> Iterator[tuple[str, Node]]:
        """A path and all that is under it, without following links."""
        node = self._staged[top] if top in self._staged else next(disk.tree(top))[1]
        if node is None:
            raise path_error(errno.ENOENT, top)
        yield top, node
        if node.kind == "folder":
            names = os.listdir(top) if self._shows_disk(top) else []
            children = {os.path.join(top, name) for name in names}
            children |= {path for path in self._staged if os.path.dirname(path) == top}
            for child in sorted(children):
                yield from self.tree(child) if self._staged.get(child, FOLDER) else ()

    def _shows_disk(self, folder: str) -> bool:
        return os.path.isdir(folder) and os.path.realpath(folder) == folder

    def _target_of(self, path: str) -> str:
        if path not in self._staged:
            is_link = os.path.islink(path) and self._shows_disk(os.path.dirname(path))
            return os.readlink(path) if is_link else ""
        node = self._staged[path]
        return os.fsdecode(node.data) if node and node.kind == "link" else ""

    async def _inside(self, path: str) -> str:
        real = await self.realpath(path)
        for parent in map(str, Path(real).parents):
            if parent in self._staged and not (self._staged[parent] and self._shows_disk(parent)):
                self._staged.setdefault(real, None)  # whatever the disk has there is out of sight
        if not Path(real).is_relative_to(self._root):
            raise PermissionError(errno.EACCES, "Outside the working folder", path)
        return real

    async def _entry(self, path: str) -> str:
        """The path with its folder resolved. A link at its end is meant itself."""
        folder, name = os.path.split(os.path.normpath(os.path.join(self._root, path)))
        return os.path.join(await self._inside(folder), name)

    async def _nodes_under(self, top: str) -> dict[str, Node]:
        return await asyncio.to_thread(dict, self.tree(top))

    async def _stage(self, plan: Plan) -> None:
        made: dict[str, tuple[None, Node]] = {}
        parents = {it for path, (_, new) in plan.items() if new for it in Path(path).parents}
        inside = {str(parent) for parent in parents if Path(self._root) in parent.parents}
        for parent in sorted(inside - plan.keys()):
            if not await self.exists(parent):
                made[parent] = None, FOLDER
            elif not (await self.stat(parent)).is_dir:
                raise path_error(errno.ENOTDIR, parent)
        plan = {**made, **plan}
        recorder = Recorder(self._store, self._run_id, self._root, self._masker.private_key())
        await asyncio.to_thread(recorder.log, plan, self._masker, "staged")
        self._staged = self._staged | {path: new for path, (_, new) in plan.items()}
