"""Files in a folder on disk."""

import asyncio
import errno
import os
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from pydantic_ai.workspaces import CommandResult, FileEntry, LocalWorkspaceBackend, WorkspaceCommand

from backstay.capabilities.backends.state import path_error
from backstay.capabilities.shell import environment, layout
from backstay.capabilities.shell.sandbox import Sandbox
from backstay.capabilities.shell.session import ShellSession, current_session, in_shell
from backstay.core import limits
from backstay.runtime.context_vars import bound
from backstay.store.sealed import key_file
from backstay.store.sqlite import is_store_file, store_files
from backstay.workspace import disk, git_files

T = TypeVar("T")

_HAS_PROC = os.path.isdir("/proc/self/fd")

_expected: ContextVar[tuple[str, bytes | None]] = ContextVar("backstay_expected")


def expecting(path: str, content: bytes | None) -> AbstractContextManager[None]:
    """Have a write to `path` refused unless it holds `content`, whatever wraps the backend."""
    return bound(_expected, (path, content))


class LocalBackend:
    """A folder on disk. File operations stay inside it and off git's own files. Writes are atomic.

    Args:
        root: The folder, which must exist.
        commands: Let the agent run shell commands. They start in `root`.
        env: Variables for commands, which inherit this process's settings but not its secrets.
        sandbox: What commands may reach, unless a person approves one. False does not confine them.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        commands: bool = False,
        env: Mapping[str, str] | None = None,
        sandbox: Sandbox | bool = True,
    ) -> None:
        self.root = Path(root).expanduser().resolve()
        if not self.root.is_dir():
            raise NotADirectoryError(f"{self.root} is not a folder.")
        if not isinstance(sandbox, Sandbox | bool):
            raise TypeError(f"sandbox is True, False or a Sandbox(...), not {sandbox!r}.")
        self.sandbox = Sandbox() if sandbox is True else sandbox or None
        self._env = {**environment.inherited(), **(env or {})}
        self._host = LocalWorkspaceBackend(self.root)
        self._prefix = os.path.join(self.root, "")
        self.ref = self._host.ref
        if not isinstance(commands, bool):  # such as "false", from a variable
            raise TypeError(f"commands is True or False, not {commands!r}.")
        if commands:
            self.run = self.run_own  # pydantic-ai takes a backend with `run` to have commands

    def __repr__(self) -> str:
        return f"LocalBackend({str(self.root)!r})"

    async def run_own(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        """Run a command. The program's own, such as a check, can run even if the agent's cannot."""
        if isinstance(command, str) != shell:
            raise TypeError("A command is a string with shell=True, or else a list of arguments.")
        arguments = in_shell(command) if isinstance(command, str) else list(command)
        variables = {**self._env, **(env or {})}
        if "\0" in "".join([*arguments, *variables, *variables.values()]):
            raise ValueError("A command and its variables cannot contain NUL.")
        session = current_session.get() or self._session
        await self._host.working_dir()  # which raises if the folder is gone
        done = await session.run(str(self.root), self.sandbox, arguments, variables, timeout)
        await self._host.working_dir()
        return done

    @cached_property
    def _session(self) -> ShellSession:
        """For commands outside any run. Their jobs end with this object, or with the process."""
        weakref.finalize(self, (session := ShellSession()).close)
        return session

    async def working_dir(self) -> str:
        return str(self.root)

    async def realpath(self, path: str) -> str:
        return os.path.realpath(os.path.join(self.root, path))

    async def read_bytes(self, path: str) -> bytes:
        return await asyncio.to_thread(self.read_sync, path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        real, (watched, content) = self._inside(path), _expected.get(("", None))

        def write() -> None:
            self._check_change(real)
            self._make_folder(os.path.dirname(real))
            with self._pinned(real) as pinned:
                disk.replace(pinned, data, content if real == watched else ...)

        await asyncio.to_thread(write)

    async def stat(self, path: str) -> FileEntry:
        self._inside(path)
        return await self._host.stat(os.path.join(self.root, path))

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        entries = await self._on_pinned(self._host.list_dir, os.path.join(self._inside(path), "."))
        return [replace(each, path=str(self.root / path / each.name)) for each in entries]

    async def make_dir(self, path: str) -> None:
        await asyncio.to_thread(self._make_folder, real := self._inside(path))
        if not os.path.isdir(real):
            raise path_error(errno.EEXIST, path)

    async def remove(self, path: str) -> None:
        await self._on_pinned(self._host.remove, await self._entry(path))

    async def move(self, src: str, dst: str) -> None:
        source, target = await self._entry(src), await self._entry(dst)
        await asyncio.to_thread(self._make_folder, os.path.dirname(target))
        await self._on_pinned(self._host.move, source, target)

    async def exists(self, path: str) -> bool:
        return await self._host.exists(self._inside(path))

    def read_sync(self, path: str) -> bytes:
        """`read_bytes` for a worker thread, where a search reads thousands of files in one go."""
        # Opening a named pipe would otherwise wait for a writer.
        with self._pinned(self._inside(path)) as pinned:
            descriptor = os.open(pinned, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            status = os.fstat(descriptor)
            disk.require_file(status, path)
            if status.st_size > limits.FILE_BYTES:
                raise path_error(errno.EFBIG, path)
            with open(descriptor, "rb", buffering=0, closefd=False) as file:
                return file.readall()
        finally:
            os.close(descriptor)

    async def _entry(self, path: str) -> str:
        """A path that may be removed or renamed. A link at its end is meant itself."""
        folder, name = os.path.split(os.path.normpath(os.path.join(self.root, path)))
        if self.root.is_relative_to(os.path.join(folder, name)):
            raise ValueError("The root cannot be removed.")
        entry = os.path.join(self._inside(folder), name)
        await asyncio.to_thread(self._check_change, entry)
        return entry

    def _inside(self, path: str) -> str:
        real = os.path.realpath(os.path.join(self._prefix, path))
        if not (real + os.sep).startswith(self._prefix):
            raise PermissionError(errno.EACCES, "Outside the working folder", path)
        if is_store_file(real):
            raise PermissionError(errno.EACCES, "This is the run's own store", path)
        if self._hidden and layout.is_within(real, self._hidden):
            raise PermissionError(errno.EACCES, "This holds credentials", path)
        return real

    @cached_property
    def _hidden(self) -> list[str]:
        """What the sandbox hides in the folder, since file tools must be no way around it."""
        root, sandbox = str(self.root), self.sandbox
        paths = layout.hidden_paths([root, *sandbox.writable_from(root)]) if sandbox else set()
        paths = {*paths, os.path.realpath(key_file())}
        return [path for path in paths if layout.is_within(path, [root])]

    def _check_change(self, real: str) -> None:
        """Refuse to change a protected path, or to remove or move a folder that holds one."""
        git_files.check(str(self.root), real)
        fixed = [os.path.realpath(path) for path in self.sandbox.read_only] if self.sandbox else []
        kept = (path for path in (*fixed, *self._hidden, *store_files()) if os.path.lexists(path))
        if layout.is_within(real, fixed) or any(layout.is_within(path, [real]) for path in kept):
            raise PermissionError(errno.EACCES, "This is read-only, or holds what is", real)

    def _make_folder(self, real: str) -> None:
        if not self.root.is_dir():  # or this would create it again
            raise path_error(errno.ENOENT, str(self.root))
        for folder in (*reversed(Path(real).parents), Path(real)):
            if not os.path.lexists(folder):
                with self._pinned(str(folder)) as pinned, suppress(FileExistsError):
                    os.mkdir(pinned)

    async def _on_pinned(self, action: Callable[..., Awaitable[T]], *paths: str) -> T:
        async def act() -> T:
            with ExitStack() as stack:
                return await action(*(stack.enter_context(self._pinned(path)) for path in paths))

        return await asyncio.shield(act())  # its thread needs the names even if we are cancelled

    @contextmanager
    def _pinned(self, real: str) -> Iterator[str]:
        """Pin a checked path by its open folder, so that no job can redirect it with a link."""
        folder, name = os.path.split(real)
        if not (_HAS_PROC and hasattr(self, "run") and name):
            yield real
            return
        descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        try:
            if os.readlink(pinned := f"/proc/self/fd/{descriptor}").casefold() != folder.casefold():
                raise disk.ChangedMeanwhile
            yield f"{pinned}/{name}"
        finally:
            os.close(descriptor)
