"""The commands of a run: each goes to a keeper, which holds the sandbox and the jobs in it.

They share a sandbox, so that a later command can reach an earlier one's server. Its rules are
worked out again for each command, since a mount comes off when a person replaces its file.
"""

import asyncio
import errno
import json
import logging
import os
import re
import secrets
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from pydantic_ai.workspaces import (
    CommandResult,
    WorkspaceError,
    WorkspaceOutputLimitError,
    WorkspaceTimeoutError,
)

from backstay.capabilities.shell import layout
from backstay.capabilities.shell.confinement import Confinement
from backstay.capabilities.shell.git_guard import GitGuard
from backstay.capabilities.shell.layout import Layout
from backstay.capabilities.shell.sandbox import Level, Sandbox, confinement, level_for
from backstay.core import limits
from backstay.core.text import one_line

logger = logging.getLogger("backstay")

# Resolved now, since the link in a project's virtual environment can be replaced by a command.
_PYTHON = os.path.realpath(sys.executable)
_KEEPER = Path(__file__).with_name("keeper.py").read_bytes()
_ARGUMENT_BYTES = 100_000  # Linux takes 128 KiB in one argument, and about 2 MB in all
_PREVIEW_CHARS = 65_536

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


@dataclass
class CommandCall:
    """The details of one command that pydantic-ai's workspace interface has no place for."""

    is_approved: bool = False
    """A person has approved the command, so it runs outside the sandbox."""
    notices: list[str] = field(default_factory=list)
    undone: list[str] = field(default_factory=list)
    """The protected files that were put back."""
    kept_in: str = ""
    """The folder that has their changed versions."""
    level: Level = "none"
    rules: Layout | None = None

    def note_undone(self, paths: list[str], kept_in: str) -> None:
        if paths:
            self.undone, self.kept_in = self.undone + paths, kept_in or self.kept_in
            said = "A confined command may not change %s, so that was undone.%s"
            where = f" The changed version is in {kept_in}." * bool(kept_in)
            logger.warning(said, one_line(", ".join(map(repr, paths)), 300), where)


current_call: ContextVar[CommandCall | None] = ContextVar("backstay_call", default=None)
current_session: ContextVar["ShellSession | None"] = ContextVar("backstay_session", default=None)


def in_shell(command: str) -> list[str]:
    """Arguments that run a command in bash, or in `sh` where there is no bash."""
    size = _ARGUMENT_BYTES // 4  # a character takes up to four bytes
    pieces = [command[at : at + size] for at in range(0, len(command), size)]
    if len(pieces) > 1:
        joined = "".join(f"${{{number}}}" for number in range(1, len(pieces) + 1))
        command = f'eval "set --; {joined}"'
    choice = 'for s in bash /bin/sh; do command -v $s >/dev/null && exec $s -c "$0" $s "$@"; done'
    return ["/bin/sh", "-c", choice, command, *pieces * (len(pieces) > 1)]


class ShellSession:
    """All the commands of a top-level run and its sub-agents. Closing it ends their jobs.

    Args:
        name: Lets another attempt at the run find its temporary folder and saved `GitGuard`s.
    """

    def __init__(self, name: str | None = None) -> None:
        self._name, self._temp = name, ""
        self._guard_folder = layout.data_folder() / "guards" / name if name else None
        self._shells: dict[tuple[str, Sandbox | None], _Shell] = {}
        self._numbers = count(1)
        self._pid = os.getpid()

    @property
    def is_used(self) -> bool:
        return bool(self._shells)

    @property
    def has_jobs(self) -> bool:
        return any(keeper.has_jobs for shell in self._shells.values() for keeper in shell.keepers)

    @property
    def was_cut_off(self) -> bool:
        """Whether an earlier attempt was killed while a confined command was alive."""
        return bool(self._guard_folder and os.path.isdir(self._guard_folder))

    def recover(self, until: float) -> CommandCall:
        """Put back the protected files that those commands changed, up to a time."""
        assert self._guard_folder
        call = CommandCall()
        for file in self._guard_folder.glob("*"):
            with suppress(SyntaxError):  # the kill came while this was written
                call.note_undone(*GitGuard.loads(file.read_text()).restore((), until))
        shutil.rmtree(self._guard_folder, ignore_errors=True)
        return call

    async def run(
        self,
        root: str,
        sandbox: Sandbox | None,
        arguments: Sequence[str],
        env: Mapping[str, str],
        timeout: float | None,
    ) -> CommandResult:
        call = current_call.get() or CommandCall()
        self._temp = self._temp or self._open_temp(call)
        shell = self._shell(root, None if call.is_approved else sandbox)
        confined = self._shell(root, sandbox)
        env = {"TMPDIR": self._temp, **env}
        if shell.is_confined and not os.path.isdir(os.path.expanduser("~/.npm")):
            env.setdefault("npm_config_cache", os.path.join(self._temp, "npm"))
        log = os.path.join(self._temp, f"job-{next(self._numbers)}.log")
        command = {"arguments": arguments, "env": env, "folder": root, "log": log}
        if shell is not confined:
            await asyncio.to_thread(confined.check, call)
        try:
            answer = await shell.run(command | {"limit": limits.OUTPUT_BYTES}, timeout, call)
        finally:
            if shell is not confined:
                confined.accept()
        if answer.get("has_job"):
            call.notices.append(f"A job goes on in the background. Commands can read its log {log}")
        return _result(answer, timeout)

    def close(self, *, keep_temp: bool = False) -> None:
        if self._pid != os.getpid():
            return
        had_shells = self.is_used
        while self._shells:
            self._shells.popitem()[1].close()
        if had_shells and self._guard_folder:
            shutil.rmtree(self._guard_folder, ignore_errors=True)
        if self._name and not keep_temp:
            self._temp = self._temp or self._named_temp() or ""
        if self._temp and not (keep_temp and self._name):
            shutil.rmtree(self._temp, ignore_errors=True)
        self._temp = ""

    def _shell(self, root: str, sandbox: Sandbox | None) -> "_Shell":
        if (root, sandbox) not in self._shells:
            self._shells[root, sandbox] = _Shell(root, sandbox, self._temp, self._guard_folder)
        return self._shells[root, sandbox]

    def _open_temp(self, call: CommandCall) -> str:
        with suppress(FileExistsError):
            if self._name:
                os.mkdir(os.path.join(tempfile.gettempdir(), f"backstay-{self._name}"), 0o700)
        temp = self._named_temp() or os.path.realpath(tempfile.mkdtemp(prefix="backstay-"))
        if logs := re.findall(r"job-(\d+)\.log", " ".join(os.listdir(temp))):
            self._numbers = count(max(map(int, logs)) + 1)
            call.notices.append("The run was interrupted, which ended all earlier background jobs")
        return temp

    def _named_temp(self) -> str | None:
        """The folder of this name, unless someone else has made it."""
        path = os.path.join(os.path.realpath(tempfile.gettempdir()), f"backstay-{self._name}")
        with suppress(FileNotFoundError):
            status = os.lstat(path)
            is_private = stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o077
            if is_private and status.st_uid == os.getuid():
                return path
        return None


class _Shell:
    """The commands in one folder under one sandbox. They share a keeper for as long as it fits."""

    def __init__(
        self, root: str, sandbox: Sandbox | None, temp: str, guard_folder: Path | None
    ) -> None:
        self._root, self._sandbox, self._temp = root, sandbox or Sandbox(), temp
        self._level: Level = level_for(root) if sandbox else "none"
        self._writable = self._sandbox.writable_from(root)
        read_only = [*layout.own_settings(root), *map(str, self._sandbox.read_only)]
        self._guard = GitGuard(root, self._writable, read_only)
        self._guard_file = guard_folder and guard_folder / secrets.token_hex(4)
        self._named: set[str] = set()
        self._may_have_changed = False
        """Whether a command or a job has been alive since the guard last looked."""
        self._lock = threading.RLock()
        self.keepers: list[_Keeper] = []
        self.is_confined = self._level != "none"

    async def run(
        self, command: dict[str, Any], timeout: float | None, call: CommandCall
    ) -> dict[str, Any]:
        ours, theirs = _socket_pair()
        channel = _Channel(ours)
        try:
            with theirs:
                keeper = await asyncio.to_thread(self._keeper_for, command, channel, call)
                socket.send_fds(keeper.control, [b"+"], [theirs.fileno()])
            answer = await channel.ask(command, timeout)
        except BaseException:
            channel.end()
            self.check(call)
            raise
        if not answer.get("has_job"):
            channel.end()
        await asyncio.to_thread(self.check, call)
        return answer

    def check(self, call: CommandCall) -> None:
        """Put back the protected files that commands have changed."""
        with self._lock:
            if not (self._may_have_changed and self.keepers and os.path.isdir(self._root)):
                return
            self._may_have_changed = any(keeper.is_busy for keeper in self.keepers)
            call.note_undone(*self._guard.restore(self.keepers[-1].confinement.read_only))
            self._save_guard()

    def accept(self) -> None:
        """Let stand what an approved command has done to the protected files."""
        with self._lock:
            if self._may_have_changed:
                self._guard.remember()
                self._save_guard()

    def _save_guard(self) -> None:
        """Keep the guard on disk for as long as a kill would leave its work undone."""
        if file := self._guard_file:
            with suppress(OSError):  # such as without a home folder
                if self._may_have_changed:
                    file.write_text(self._guard.dumps())
                else:
                    file.unlink()

    def close(self) -> None:
        with self._lock:
            for keeper in self.keepers:
                keeper.close()
            self.check(CommandCall())

    def _keeper_for(
        self, command: dict[str, Any], channel: "_Channel", call: CommandCall
    ) -> "_Keeper":
        with self._lock:
            rules = self._rules(command, call) if self.is_confined else None
            if not (self.keepers and self._fits(self.keepers[-1], rules, call)):
                self.keepers.append(self._start(rules))
            *older, keeper = self.keepers
            for each in older:
                if not each.is_busy:
                    each.close()
                    self.keepers.remove(each)
            keeper.channels = [*(each for each in keeper.channels if each.is_open), channel]
            self._may_have_changed = self.is_confined
            self._save_guard()
            call.level, call.rules = self._level, rules
            return keeper

    def _rules(self, command: dict[str, Any], call: CommandCall) -> Layout:
        self.check(call)
        if not self._may_have_changed:
            self._guard.remember()
        if not self.keepers:
            layout.make_folders(self._guard_file and self._guard_file.parent)
        self._named |= layout.named_in([*command["arguments"], _PYTHON], command["env"])
        return layout.build(
            self._root,
            self._temp,
            writable=self._writable,
            git_dirs=self._guard.git_dirs,
            read_only=self._guard.paths,
            named=self._named,
            network=self._sandbox.network,
        )

    def _fits(self, keeper: "_Keeper", rules: Layout | None, call: CommandCall) -> bool:
        if keeper.is_alive and (rules is None or keeper.confinement.holds(rules)):
            return rules is None or keeper.is_busy or keeper.confinement.is_current(rules)
        if keeper.has_jobs:
            call.notices.append("The sandbox had to be set up again, which ended background jobs")
            for channel in keeper.channels:
                if channel.is_job:
                    channel.end()
        return False

    def _start(self, rules: Layout | None) -> "_Keeper":
        if rules is None:
            return _Keeper(Confinement())
        with suppress(WorkspaceError):  # a socket that was to be covered may just have gone
            return _Keeper(confinement(self._level, self._root, rules))
        return _Keeper(confinement(self._level, self._root, rules))


class _Keeper:
    """Our end of a `keeper.py` process."""

    def __init__(self, confinement: Confinement) -> None:
        self.confinement = confinement
        self.channels: list[_Channel] = []
        self.control, theirs = _socket_pair()
        # From standard input, its command line has nothing that `pkill -f backstay` would find.
        with theirs, tempfile.TemporaryFile() as script:
            script.write(_KEEPER)
            script.seek(0)
            arguments = [_PYTHON, "-I", "-S", "-X", "utf8", "-", str(theirs.fileno())]
            self._process = confinement.start(arguments, script, [theirs.fileno()])
        assert self._process.stderr is not None
        with self._process.stderr as errors:
            if not self.control.recv(1):
                said = one_line(errors.read().decode(errors="replace"), 500)
                self.close()
                raise WorkspaceError(f"The shell could not be started. {said}")

    @property
    def is_alive(self) -> bool:
        return _is_open(self.control)

    @property
    def is_busy(self) -> bool:
        return any(channel.is_open for channel in self.channels)

    @property
    def has_jobs(self) -> bool:
        return any(channel.is_job and channel.is_open for channel in self.channels)

    def close(self) -> None:
        for channel in self.channels:
            channel.end()
        self.control.close()
        try:
            self._process.wait(limits.GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()


class _Channel:
    """The connection to one command's supervisor. It stays open while the command has a job."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self.is_job, self._is_waiting = connection, False, True
        connection.setblocking(False)

    @property
    def is_open(self) -> bool:
        return self._is_waiting or _is_open(self._socket)

    async def ask(self, command: dict[str, Any], timeout: float | None) -> dict[str, Any]:
        loop, data = asyncio.get_running_loop(), bytearray()

        async def read(seconds: float | None) -> None:
            with suppress(TimeoutError, ConnectionError):
                async with asyncio.timeout(seconds):
                    # JSON takes up to six bytes for one. More than that is no answer of the keeper.
                    while not data.endswith(b"\n") and len(data) < 8 * limits.OUTPUT_BYTES:
                        if not (chunk := await loop.sock_recv(self._socket, 2**20)):
                            return
                        data.extend(chunk)

        await loop.sock_sendall(self._socket, json.dumps(command).encode() + b"\n")
        await read(timeout)
        if not data.endswith(b"\n") and (data or _is_open(self._socket)):
            if not data:
                self._socket.shutdown(socket.SHUT_WR)
            await read(limits.KILL_SECONDS)
        if not data.endswith(b"\n"):
            raise WorkspaceError("The process that watched the command was killed or stopped.")
        answer: dict[str, Any] = json.loads(data)
        self.is_job, self._is_waiting = bool(answer.get("has_job")), False
        return answer

    def end(self) -> None:
        """Kill all that is left of the command, and wait the moment that this takes."""
        if self._is_waiting or self.is_job:
            with suppress(OSError):
                self._socket.settimeout(limits.GRACE_SECONDS)
                self._socket.shutdown(socket.SHUT_WR)
                while self._socket.recv(2**20):
                    pass
        self._is_waiting = False
        self._socket.close()


def _result(answer: dict[str, Any], timeout: float | None) -> CommandResult:
    stdout, stderr = str(answer["stdout"]), str(answer["stderr"])
    if "errno" in answer:
        raise OSError(number := answer["errno"] or errno.EIO, os.strerror(number))
    if answer.get("is_flood"):
        raise WorkspaceOutputLimitError(
            f"The command printed over {limits.OUTPUT_BYTES:,} bytes, and was killed.",
            limit=limits.OUTPUT_BYTES,
            stdout=stdout[:_PREVIEW_CHARS],
            stderr=stderr[:_PREVIEW_CHARS],
        )
    if answer["code"] is None:
        said = f"The command timed out after {timeout} s, and was killed."
        raise WorkspaceTimeoutError(said, stdout=stdout, stderr=stderr)
    return CommandResult(exit_code=int(answer["code"]), stdout=stdout, stderr=stderr)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.setblocking(True)  # whatever default timeout the program has set
        _sockets.add(end)
    return ours, theirs


def _close_sockets() -> None:
    """A forked child that kept them open would keep the commands of its killed parent alive."""
    for each in list(_sockets):
        each.close()


os.register_at_fork(after_in_child=_close_sockets)


def _is_open(connection: socket.socket) -> bool:
    try:
        return bool(connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    except OSError as error:
        return isinstance(error, BlockingIOError)
