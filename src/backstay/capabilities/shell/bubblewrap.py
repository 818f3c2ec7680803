"""Confining with bubblewrap: mounts, process ids and a network of the run's own."""

import json
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import IO

from backstay.capabilities.shell.confinement import ROOT_KEEPS, Confinement
from backstay.capabilities.shell.layout import Access, Layout, is_within
from backstay.core.text import one_line

_OPTIONS = ("--unshare-pid", "--unshare-ipc", "--as-pid-1", "--cap-drop", "ALL")
_SYSTEM = ("--dev", "/dev", "--proc", "/proc")


class Bubblewrap(Confinement):
    def __init__(self, layout: Layout, program: str) -> None:
        self._layout, self._program, self._mounts = layout, program, _mounts(layout)
        self._pid = 0
        self.read_only = {path for path, access in self._mounts.items() if access == "read"}

    def start(
        self, arguments: Sequence[str], stdin: IO[bytes], descriptors: Sequence[int]
    ) -> subprocess.Popen[bytes]:
        options = [*_OPTIONS, *["--unshare-net"] * (not self._layout.network)]
        for capability in ROOT_KEEPS.values() if os.getuid() == 0 else ():
            options += ["--cap-add", capability]
        reader, writer = os.pipe()
        with open(reader, "rb") as info:
            with ExitStack() as stack:
                passed = [writer]
                stack.callback(lambda: list(map(os.close, passed)))
                options += [*self._mounting(passed), "--info-fd", str(writer), "--"]
                line = [self._program, *options, *arguments]
                process = super().start(line, stdin, [*descriptors, *passed])
            self._pid = json.loads(info.read() or "{}").get("child-pid", 0)
        return process

    def holds(self, layout: Layout) -> bool:
        """A mount comes off when its file is replaced from outside, as `git config` does it."""
        wanted = _mounts(layout).keys() & {*self._mounts, *layout.secrets}
        with suppress(OSError):
            lines = Path(f"/proc/{self._pid}/mountinfo").read_bytes().splitlines()
            points = (line.split(b" ")[4] for line in lines)
            plain = (re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), p) for p in points)
            return {path for path in wanted if os.path.realpath(path) == path} <= {
                *map(os.fsdecode, plain)
            }
        return False

    def is_current(self, layout: Layout) -> bool:
        return _mounts(layout) == self._mounts

    def _mounting(self, passed: list[int]) -> Iterator[str]:
        """The options for all mounts. The descriptors that they name are added to `passed`."""
        covered = []
        for path, access in sorted(self._mounts.items()):
            if access == "write":
                yield from ("--dev-bind" if path.startswith("/dev/") else "--bind", path, path)
            elif access == "read":
                yield from ("--ro-bind", path, path)
            elif path == "/tmp":
                yield from ("--bind", self._layout.temp, path)
            elif os.path.isdir(path):
                covered.append(path)
                yield from ("--tmpfs", path)
            else:  # an empty file, since `git add -A` fails on a device
                passed.append(os.open(os.devnull, os.O_RDONLY))
                yield from ("--ro-bind-data", str(passed[-1]), path)
            yield from _SYSTEM * (path == "/")
        for path in covered:
            yield from ("--remount-ro", path)


def find(root: str) -> str | None:
    """The program. One in the working folder may have been put there by a command."""
    places = [p for p in os.get_exec_path() if os.path.isabs(p) and not is_within(p, [root])]
    return shutil.which("bwrap", path=os.pathsep.join(places))


@cache
def obstacle(program: str | None) -> str | None:
    """Why bubblewrap cannot be used here."""
    if program is None:
        return "it is not installed"
    line = [program, *_OPTIONS, "--unshare-net", "--ro-bind", "/", "/", *_SYSTEM, "true"]
    try:
        tried = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    said = one_line(tried.stderr.decode(errors="replace"), 200)
    return f"it may not make namespaces here ({said})" if tried.returncode else None


def _mounts(layout: Layout) -> dict[str, Access]:
    rules = {path: access for path, access in layout.rules.items() if os.path.exists(path)}
    # A read-only mount does not stop a connection to a socket.
    rules |= {path: "none" for path in _sockets() if not is_within(path, layout.granted)}
    mounts: dict[str, Access] = {
        path: access for path, access in rules.items() if access != "none" or _shows(layout, path)
    }
    for secret in layout.secrets & mounts.keys():  # its folders cannot be renamed once mounted
        parents = map(str, Path(secret).parents)
        mounts |= {folder: "write" for folder in parents if layout.access(folder) == "write"}
    return mounts


def _shows(layout: Layout, path: str) -> bool:
    """Whether the path would be seen if nothing were mounted on it."""
    return layout.around(path) != "none" and not is_within(path, [layout.temp, "/dev"])


def _sockets() -> Iterator[str]:
    """The Unix sockets that programs outside have bound."""
    listed = os.fsdecode(Path("/proc/net/unix").read_bytes())
    for path in set(re.findall(r"(?m)^(?:\S+ +){7}(/.*)$", listed)):
        with suppress(OSError):
            if stat.S_ISSOCK(os.stat(path).st_mode):
                yield os.path.realpath(path)
