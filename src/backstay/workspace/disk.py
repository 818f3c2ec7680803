"""Reading what a path on disk holds, and replacing a file atomically."""

import errno
import fcntl
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from secrets import token_hex
from types import EllipsisType
from typing import NamedTuple

from backstay.core import limits
from backstay.core.entries import FileEntry, Kind, Unkept
from backstay.store.sqlite import is_store_file

Expected = bytes | None | EllipsisType
"""What a file must hold to be replaced: `None` for no file, `...` for anything."""

LOCK_POLL_SECONDS = 0.005
_DRAFT = re.compile(r"(?:.*/)?\.backstay-[0-9a-f]{12}\.tmp", re.DOTALL)
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFLNK: "link", stat.S_IFDIR: "folder"}


class Node(NamedTuple):
    """A `FileEntry` with its content in place of a digest. A link's content is its target."""

    kind: Kind
    mode: int | None = None
    data: bytes = b""
    unkept: Unkept = ""
    identity: int = 0

    def entry(self, copy: str) -> FileEntry:
        return FileEntry(self.kind, self.mode, len(self.data), copy, self.unkept, self.identity)

    @property
    def has_data(self) -> bool:
        return self.kind in ("file", "link") and not self.unkept


FOLDER = Node("folder")

locked_folder: ContextVar[str] = ContextVar("backstay_locked_folder", default="")
"""The folder whose lock the calling code holds already."""


class ChangedMeanwhile(OSError):
    """The file no longer holds what the writer expected."""

    def __init__(self) -> None:
        super().__init__(errno.EAGAIN, "Someone changed it just now, and it was left as it is")


def node_at(path: str, status: os.stat_result, unkept: Unkept = "") -> Node:
    """What is at a real path that has this `lstat`. With `unkept`, its content is not read."""
    kind = _KINDS.get(stat.S_IFMT(status.st_mode), "other")
    mode = None if kind == "link" else stat.S_IMODE(status.st_mode)
    if unkept := "special" if kind == "other" else unkept:
        return Node(kind, mode, b"", unkept, _identity_of_unkept(path, status, unkept))
    if kind != "file":
        return Node(kind, mode, os.readlink(os.fsencode(path)) if kind == "link" else b"")
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:  # a file object would cost twice as many system calls, for each of a folder's files
        _check_not_led_away(descriptor, path)
        data = os.read(descriptor, status.st_size + 1)
        while len(data) != status.st_size and (more := os.read(descriptor, len(data) + 1)):
            data += more
    finally:
        os.close(descriptor)
    return Node(kind, mode, data)


def _check_not_led_away(descriptor: int, path: str) -> None:
    """Refuse a file that was opened through a link, which has just taken a folder's place."""
    try:
        opened = os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return  # only Linux has that, and only there are jobs confined
    if opened != path and os.path.dirname(opened).casefold() != os.path.dirname(path).casefold():
        raise ChangedMeanwhile


def _identity_of_unkept(path: str, status: os.stat_result, unkept: Unkept) -> int:
    """Caches and `.git` change all the time. The latter is known by a file that git writes once."""
    if unkept == "git":
        with suppress(OSError):
            return -identity(os.lstat(f"{path}/description"))
    return 0 if unkept in ("cache", "git") else identity(status)


def identity(status: os.stat_result) -> int:
    """A number that a rename keeps. An inode alone would not do, as it is soon used again."""
    return hash((status.st_ino, status.st_size, status.st_mtime_ns)) or 1


def tree(top: str) -> Iterator[tuple[str, Node]]:
    """A path and all that is under it, without following links."""
    status = os.lstat(top)
    if is_store_file(top):
        raise PermissionError(errno.EACCES, "This is, or holds, the run's own store", top)
    if status.st_size > limits.FILE_BYTES:
        raise OSError(errno.EFBIG, f"File too large: over {limits.FILE_BYTES:,} bytes", top)
    yield top, (node := node_at(top, status))
    for name in sorted(os.listdir(top)) if node.kind == "folder" else ():
        yield from tree(os.path.join(top, name))


def is_draft(path: str) -> bool:
    return path.endswith(".tmp") and bool(_DRAFT.fullmatch(path))


def require_file(status: os.stat_result, path: str) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file", path)


def replace(path: str, data: bytes, expected: Expected = ..., mode: int | None = None) -> None:
    """Swap in a complete new file, with the old one's owner, and its mode unless one is given."""
    folder = os.path.dirname(path)
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None
        os.makedirs(folder, exist_ok=True)
    if old is not None:
        require_file(old, path)
        if mode is None and not os.access(path, os.W_OK):  # a rename would not ask
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        mode = stat.S_IMODE(old.st_mode) if mode is None else mode
    draft = os.path.join(folder, f".backstay-{token_hex(6)}.tmp")
    descriptor = os.open(
        draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else 0o600
    )
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            if old is not None:
                with suppress(PermissionError):
                    os.fchown(descriptor, old.st_uid, old.st_gid)
            if mode is not None:
                os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        with folder_lock(folder):  # after the slow part, so that little can come between these two
            if expected is not ... and not _holds(path, expected):
                raise ChangedMeanwhile
            os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise
    _sync_folder(folder)


def _holds(path: str, expected: bytes | None) -> bool:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return expected is not None and file.read(len(expected) + 1) == expected
    except FileNotFoundError:
        return expected is None


@contextmanager
def folder_lock(folder: str, seconds: float = 1) -> Iterator[bool]:
    """Lock a folder against other runs. After the wait, go on without and give False."""
    with ExitStack() as held:
        is_free, deadline = True, time.monotonic() + seconds
        with suppress(OSError):  # not every file system has locks
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            is_own = (own := locked_folder.get()) and os.path.samefile(own, folder)
            while not is_own and not (is_free := _lock(descriptor, held)):
                if time.monotonic() >= deadline:
                    break
                time.sleep(LOCK_POLL_SECONDS)
        yield is_free


def _lock(descriptor: int, held: ExitStack) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child may have it open too
    return True


def _sync_folder(folder: str) -> None:
    """Sync a rename to disk, so that a power cut cannot undo what the journal records."""
    with suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
