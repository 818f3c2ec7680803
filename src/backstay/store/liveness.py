"""Evidence from the operating system of whether the process that holds a lease has died."""

import errno
import fcntl
import os
import secrets
import socket
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path

from backstay.core.codec import digest

SUFFIX = "-leases"
UNKNOWN = "-"

_lock_files: "weakref.WeakValueDictionary[tuple[int, Path], LockFile]" = (
    weakref.WeakValueDictionary()
)


class LockFile:
    """An empty file beside a SQLite store, in which each process that has leases locks one byte.

    The kernel drops that lock when the process dies, even if it stays a zombie. No child inherits
    it, and it is seen from other containers.
    """

    def __init__(self, store: Path) -> None:
        self._store, self._path = store, f"{store}{SUFFIX}"
        self._descriptor: int | None = None

    @classmethod
    def beside(cls, store: Path) -> "LockFile":
        """This process's one lock file for a store. Closing a second would drop the lock."""
        return _lock_files.setdefault((os.getpid(), store), cls(store))

    def hold(self) -> str | None:
        """Lock this process's byte, and name it. Call this often, in case the lock was dropped."""
        byte = _own_byte(os.getpid())
        try:
            fcntl.lockf(descriptor := self._open(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
            return f"{byte} {self._store.stat().st_ino} {os.fstat(descriptor).st_ino}"
        except OSError:
            return None

    def is_dead(self, holder: str) -> bool:
        try:
            byte, store, file = map(int, holder.split())
            is_copy = store != self._store.stat().st_ino  # which the holder does not drive
            if byte == _own_byte(os.getpid()):
                return is_copy
            fcntl.lockf(descriptor := self._open(), fcntl.LOCK_SH | fcntl.LOCK_NB, 1, byte)
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, byte)
            # If only this file was replaced, the holder may have its lock on the old one.
            return is_copy or file == os.fstat(descriptor).st_ino
        except (OSError, ValueError, OverflowError):
            return False

    def _open(self) -> int:
        with suppress(FileNotFoundError):
            known = self._descriptor
            if known is not None and os.path.samestat(os.fstat(known), os.stat(self._path)):
                return known
        store = self._store.stat()
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        weakref.finalize(self, _close, os.getpid(), descriptor).atexit = False
        with suppress(OSError):  # whoever may use the store may use this, as with SQLite's files
            os.fchmod(descriptor, store.st_mode & 0o666)
            os.fchown(descriptor, store.st_uid, store.st_gid)
        self._descriptor = descriptor
        return descriptor


@cache
def _own_byte(pid: int) -> int:
    return secrets.randbits(62)


def _close(pid: int, descriptor: int) -> None:
    if pid == os.getpid():
        os.close(descriptor)


def this_process() -> str:
    """A name that no other process has had, on Linux: its namespace, id and time of start."""
    return _process(os.getpid())


def has_died(process: str) -> bool | None:
    """Whether the process of this name is gone. None if that cannot be seen from here."""
    try:
        namespace, pid, started = process.split(".")
        if namespace != this_process().partition(".")[0]:
            return None
        with suppress(PermissionError):  # it is another user's, which /proc may hide
            os.kill(int(pid), 0)
        state, started_now = _state(pid)
    except OSError as error:
        return True if error.errno == errno.ESRCH else None
    except (ValueError, OverflowError):
        return None
    return state in "ZX" or started_now != started


@cache
def _process(pid: int) -> str:
    with suppress(OSError):
        if os.readlink("/proc/self") == str(pid):  # or this /proc is another namespace's
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            links = (Path("/proc/self/ns", kind) for kind in ("pid", "time"))
            namespaces = [os.readlink(link) for link in links if link.is_symlink()]
            return f"{digest([socket.gethostname(), boot, namespaces])}.{pid}.{_state(pid)[1]}"
    return UNKNOWN


def _state(pid: int | str) -> tuple[str, str]:
    """Fields 3 and 22 of proc_pid_stat(5). The name before them may hold any bytes."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return fields[0], fields[19]
