"""Files in a folder on disk."""

import asyncio
import errno
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from pathlib import Path

from pydantic_ai.workspaces import FileEntry, LocalWorkspaceBackend

from backstay.capabilities.backends.state import path_error
from backstay.core import limits
from backstay.runtime.context_vars import bound
from backstay.store.sqlite import is_store_file
from backstay.workspace import disk, git_files

# Passed to commands beside pydantic-ai's own PATH, HOME and locale. No other variable is.
_HARMLESS = ("CONDA_PREFIX", "LOGNAME", "SSL_CERT_FILE", "TMPDIR", "TZ", "USER", "VIRTUAL_ENV")

_expected: ContextVar[tuple[str, bytes | None]] = ContextVar("expected", default=("", None))


def expecting(path: str, content: bytes | None) -> AbstractContextManager[None]:
    """Have a write to `path` refused unless it holds `content`, whatever wraps the backend."""
    return bound(_expected, (path, content))


class LocalBackend:
    """A folder on disk. File operations stay inside it and off git's own files. Writes are atomic.

    Args:
        root: The folder, which must exist.
        commands: Let the agent run shell commands. They start in `root`, but are not confined.
        env: Variables for commands, which inherit little more than PATH and HOME.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        commands: bool = False,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.root = Path(root).expanduser().resolve()
        if not self.root.is_dir():
            raise NotADirectoryError(f"{self.root} is not a folder.")
        inherited = {name: os.environ[name] for name in _HARMLESS if name in os.environ}
        self._host = LocalWorkspaceBackend(self.root, env={**inherited, **(env or {})})
        self._prefix = os.path.join(self.root, "")
        self.ref = self._host.ref
        if not isinstance(commands, bool):  # such as "false", from a variable
            raise TypeError(f"commands is True or False, not {commands!r}.")
        if commands:
            self.run = self._host.run  # pydantic-ai takes a backend with `run` to have commands

    def __repr__(self) -> str:
        return f"LocalBackend({str(self.root)!r})"

    async def working_dir(self) -> str:
        return str(self.root)

    async def realpath(self, path: str) -> str:
        return os.path.realpath(os.path.join(self.root, path))

    async def read_bytes(self, path: str) -> bytes:
        return await asyncio.to_thread(self.read_sync, path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        real, (watched, content) = self._inside(path), _expected.get()

        def write() -> None:
            if not self.root.is_dir():  # or the write would create it again
                raise path_error(errno.ENOENT, str(self.root))
            git_files.check(str(self.root), real)
            disk.replace(real, data, content if real == watched else ...)

        await asyncio.to_thread(write)

    async def stat(self, path: str) -> FileEntry:
        self._inside(path)
        return await self._host.stat(os.path.join(self.root, path))

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        self._inside(path)
        return await self._host.list_dir(os.path.join(self.root, path))

    async def make_dir(self, path: str) -> None:
        await self._host.make_dir(self._inside(path))

    async def remove(self, path: str) -> None:
        folder, name = os.path.split(os.path.normpath(os.path.join(self.root, path)))
        if self.root.is_relative_to(os.path.join(folder, name)):
            raise ValueError("The root cannot be removed.")
        entry = os.path.join(self._inside(folder), name)
        await asyncio.to_thread(git_files.check, str(self.root), entry)
        await self._host.remove(entry)

    async def exists(self, path: str) -> bool:
        return await self._host.exists(self._inside(path))

    def read_sync(self, path: str) -> bytes:
        """`read_bytes` for a worker thread, where a search reads thousands of files in one go."""
        # Opening a named pipe would otherwise wait for a writer.
        descriptor = os.open(self._inside(path), os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            status = os.fstat(descriptor)
            disk.require_file(status, path)
            if status.st_size > limits.FILE_BYTES:
                raise path_error(errno.EFBIG, path)
            with open(descriptor, "rb", buffering=0, closefd=False) as file:
                return file.readall()
        finally:
            os.close(descriptor)

    def _inside(self, path: str) -> str:
        real = os.path.realpath(os.path.join(self._prefix, path))
        if not (real + os.sep).startswith(self._prefix):
            raise PermissionError(errno.EACCES, "Outside the working folder", path)
        if is_store_file(real):
            raise PermissionError(errno.EACCES, "This is the run's own store", path)
        return real
