"""Confining with Landlock, and with seccomp for the network.

Landlock only grants, and a grant holds for all below its path. So a path is hidden by granting its
siblings, and nothing in the working folder can be hidden or made read-only.
"""

import errno
import os
import socket
import stat
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import IO

import py_landlock
from py_landlock import AccessFs, LandlockError, PathBeneathAttr, RulesetAttr
from py_landlock.abi import ABIVersion, get_supported_fs, get_supported_scope
from py_landlock.libc import get_prctl
from py_landlock.prctl import set_no_new_privs

from backstay.capabilities.shell.confinement import ROOT_KEEPS, Confinement
from backstay.capabilities.shell.layout import Layout, stat_field

_RESOLVE_UNIX, _RESOLVE_UNIX_ABI = 1 << 16, 9
_READ = int(AccessFs.READ_FILE | AccessFs.EXECUTE)
_ON_FILES = _READ | int(AccessFs.WRITE_FILE | AccessFs.TRUNCATE | AccessFs.IOCTL_DEV)
_WRITE = ~int(AccessFs.MAKE_CHAR | AccessFs.MAKE_BLOCK) & ~_RESOLVE_UNIX
_DEVICES = [f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty", "shm")]
_CAPBSET_DROP = 24


class Landlock(Confinement):
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._listed: dict[str, int | None] = {}
        """The folders whose entries were granted one by one, and when each last changed."""
        self._inodes = {
            p: stat_field(p, "st_ino") for p, it in layout.rules.items() if it == "write"
        }

    def start(
        self, arguments: Sequence[str], stdin: IO[bytes], descriptors: Sequence[int]
    ) -> subprocess.Popen[bytes]:
        def confined() -> subprocess.Popen[bytes]:
            try:
                self._restrict_thread()
            except LandlockError as error:
                raise OSError(errno.EPERM, f"Landlock failed: {error}") from error
            return Confinement.start(self, arguments, stdin, descriptors)

        # The limits hold for one thread and what it starts. That thread has ended on return.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(confined).result()

    def holds(self, layout: Layout) -> bool:
        new = layout.secrets - self._layout.rules.keys()
        is_replaced = any(
            stat_field(path, "st_ino") != known for path, known in self._inodes.items()
        )
        return not is_replaced and all(self._layout.access(path) != "read" for path in new)

    def is_current(self, layout: Layout) -> bool:
        unchanged = (stat_field(path, "st_ctime_ns") == at for path, at in self._listed.items())
        return layout == self._layout and all(unchanged)

    def _restrict_thread(self) -> None:
        version = abi()
        handled = int(get_supported_fs(version)) | _RESOLVE_UNIX * (version >= _RESOLVE_UNIX_ABI)
        ruleset = py_landlock.create_ruleset(RulesetAttr(handled, 0, get_supported_scope(version)))
        try:
            for path, rights in self._grants():
                with suppress(FileNotFoundError, PermissionError):
                    _grant(ruleset, path, rights & handled)
            for capability in set(range(64)) - ROOT_KEEPS.keys() if os.getuid() == 0 else ():
                get_prctl()(_CAPBSET_DROP, capability, 0, 0, 0)
            set_no_new_privs()
            if not self._layout.network:
                _refuse_sockets(but_unix=version >= _RESOLVE_UNIX_ABI)
            py_landlock.restrict_self(ruleset, None)
        finally:
            os.close(ruleset)

    def _grants(self) -> Iterator[tuple[str, int]]:
        layout = self._layout
        hidden = ["/dev", *(path for path, access in layout.rules.items() if access == "none")]
        yield "/", AccessFs.READ_DIR
        yield from ((device, _WRITE) for device in _DEVICES)
        for path, access in layout.rules.items():
            if path in layout.caches:
                yield from self._without(list(layout.secrets), path, _WRITE)
            elif access == "write":
                yield path, _WRITE | _RESOLVE_UNIX * (path in layout.granted)
            elif access == "read" and (path == "/" or layout.around(path) == "none"):
                yield from self._without(hidden, os.path.realpath(path), _READ)

    def _without(self, hidden: list[str], path: str, rights: int) -> Iterator[tuple[str, int]]:
        """Grants that cover `path`, but for what is hidden below it."""
        prefix = os.path.join(path, "")
        below = [each for each in hidden if each.startswith(prefix)]
        if path in hidden or os.path.islink(path):
            return
        if not below:
            yield path, rights
            return
        self._listed[path] = stat_field(path, "st_ctime_ns")
        names = {each.removeprefix(prefix).partition("/")[0] for each in below}
        with suppress(OSError):  # a folder such as /home may not be listed
            names.update(os.listdir(path))
        for name in names:
            yield from self._without(below, prefix + name, rights)


def abi() -> ABIVersion:
    with suppress(LandlockError):
        return py_landlock.get_abi_version()
    return ABIVersion(0)


def obstacle() -> str | None:
    """Why Landlock cannot be used here."""
    if abi() < 2:  # the first version cannot move a file to another folder
        return "it needs Linux 5.19 or newer, with Landlock enabled"
    return None if _has_seccomp() else "it needs libseccomp"


@cache
def _has_seccomp() -> bool:
    with suppress(RuntimeError, OSError):
        import pyseccomp  # noqa: F401

        return True
    return False


def _refuse_sockets(*, but_unix: bool) -> None:
    """Landlock's own rules cover only ports, and not all protocols."""
    from pyseccomp import ALLOW, EQ, ERRNO, GT, Arg, SyscallFilter

    rules, refuse = SyscallFilter(ALLOW), ERRNO(errno.EACCES)
    rules.add_rule(refuse, "socket", Arg(0, GT, socket.AF_NETLINK))
    for family in range(socket.AF_UNIX + but_unix, socket.AF_NETLINK):
        rules.add_rule(refuse, "socket", Arg(0, EQ, family))
    rules.add_rule(ERRNO(errno.ENOSYS), "io_uring_setup")  # which can open sockets too
    rules.load()


def _grant(ruleset: py_landlock.RulesetFd, path: str, rights: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= _ON_FILES | _RESOLVE_UNIX
        py_landlock.add_rule(ruleset, PathBeneathAttr(rights, descriptor))
    finally:
        os.close(descriptor)
