"""Files in memory."""

import errno
import os
import posixpath
import threading
from collections.abc import Hashable, Mapping, Sequence
from itertools import takewhile

from pydantic_ai.workspaces import FileEntry, WorkspaceRef

from backstay.core import limits
from backstay.store.journal import FileState


def path_error(code: int, path: str) -> OSError:
    """The built-in error for an `errno` code, such as `FileNotFoundError`."""
    return OSError(code, os.strerror(code), path)


def entry_at(path: str, size: int | None) -> FileEntry:
    """The entry of a file of this size, or of a folder if that is None."""
    return FileEntry(name=posixpath.basename(path), path=path, is_dir=size is None, size=size)


class StateBackend:
    """A file tree in memory. Under `Durable`, what a run changes in it is recorded too.

    Args:
        files: What to start with, by path.
    """

    ref = WorkspaceRef(provider="backstay", id="memory")

    def __init__(self, files: Mapping[str, str | bytes] | None = None) -> None:
        self.version = 0
        self._files: dict[str, bytes] = {}
        self._folders: dict[str, set[str]] = {"/": set()}
        self._changed: dict[str, int] = {}  # in order of last change
        self._runs: set[Hashable] = set()
        self._lock = threading.RLock()
        for path, content in (files or {}).items():
            self._write(absolute(path), content.encode() if isinstance(content, str) else content)

    @property
    def files(self) -> dict[str, bytes]:
        """A copy of every file, by relative path."""
        with self._lock:
            return {path[1:]: data for path, data in sorted(self._files.items())}

    async def working_dir(self) -> str:
        return "/"

    async def read_bytes(self, path: str) -> bytes:
        entry = await self.stat(path)
        if entry.is_dir:
            raise path_error(errno.EISDIR, path)
        return self._files[entry.path]

    async def write_bytes(self, path: str, data: bytes) -> None:
        self._write(absolute(path), bytes(data))

    async def stat(self, path: str) -> FileEntry:
        path = absolute(path)
        if not await self.exists(path):
            raise path_error(errno.ENOENT, path)
        return entry_at(path, len(self._files[path]) if path in self._files else None)

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        entry = await self.stat(path)
        if not entry.is_dir:
            raise path_error(errno.ENOTDIR, path)
        return [await self.stat(child) for child in sorted(self._folders[entry.path])]

    async def make_dir(self, path: str) -> None:
        if absolute(path) in self._files:
            raise path_error(errno.EEXIST, path)
        self._make_dir(absolute(path))

    async def remove(self, path: str) -> None:
        if absolute(path) == "/":
            raise ValueError("The root cannot be removed.")
        self._remove((await self.stat(path)).path)

    async def exists(self, path: str) -> bool:
        return absolute(path) in self._files or absolute(path) in self._folders

    def changes_since(self, version: int) -> tuple[int, dict[str, FileState]]:
        """The current version, and the state of each path that changed after `version`."""
        with self._lock:
            paths = takewhile(lambda path: self._changed[path] > version, reversed(self._changed))
            return self.version, {
                path: self._files.get(path, "folder" if path in self._folders else "removed")
                for path in paths
            }

    def join(self, run: Hashable) -> bool:
        """Register a run, and return whether it is new. A known run's files need no restoring."""
        is_new = run not in self._runs
        self._runs.add(run)
        return is_new

    def restore(self, changes: Mapping[str, FileState]) -> None:
        for path, state in sorted(changes.items()):
            if path in self._files or (path in self._folders and state != "folder"):
                self._remove(path)
            if isinstance(state, bytes):
                self._write(path, state)
            elif state == "folder":
                self._make_dir(path)

    def _write(self, path: str, data: bytes) -> None:
        with self._lock:
            if path in self._folders:
                raise path_error(errno.EISDIR, path)
            self._attach(path)
            self._files[path] = data

    def _make_dir(self, path: str) -> None:
        with self._lock:
            if path in self._files:
                raise path_error(errno.ENOTDIR, path)
            if path not in self._folders:
                self._attach(path)
                self._folders[path] = set()

    def _attach(self, path: str) -> None:
        if path.count("/") > limits.FOLDER_DEPTH:
            raise path_error(errno.ENAMETOOLONG, path)
        self._make_dir(parent := posixpath.dirname(path))
        self._folders[parent].add(path)
        self._touch(path)

    def _remove(self, path: str) -> None:
        with self._lock:
            for child in list(self._folders.get(path, ())):
                self._remove(child)
            self._files.pop(path, None)
            self._folders.pop(path, None)
            self._folders[posixpath.dirname(path)].discard(path)
            self._touch(path)

    def _touch(self, path: str) -> None:
        self.version += 1
        self._changed.pop(path, None)
        self._changed[path] = self.version


def absolute(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))
