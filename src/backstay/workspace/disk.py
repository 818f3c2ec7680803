"""Replacing a file on disk atomically."""

import errno
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from secrets import token_hex
from types import EllipsisType

Expected = bytes | None | EllipsisType
"""What a file must hold to be replaced: `None` for no file, `...` for anything."""

_LOCK_POLLS, _LOCK_POLL_SECONDS = 200, 0.005


class ChangedMeanwhile(OSError):
    """The file no longer holds what the writer expected."""

    def __init__(self) -> None:
        super().__init__(errno.EAGAIN, "Someone changed it just now, and it was left as it is")


def require_file(status: os.stat_result, path: str) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file", path)


def replace(path: str, data: bytes, expected: Expected = ...) -> None:
    """Swap in a complete new file, with the old one's mode and owner."""
    folder = os.path.dirname(path)
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None
        os.makedirs(folder, exist_ok=True)
    if old is not None:
        require_file(old, path)
        if not os.access(path, os.W_OK):  # a rename would not ask
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    draft = os.path.join(folder, f".backstay-{token_hex(6)}.tmp")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            if old is not None:
                with suppress(PermissionError):
                    os.fchown(descriptor, old.st_uid, old.st_gid)
                os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
            os.fsync(descriptor)
        with _folder_lock(folder):  # after the slow part, so that little can come between these two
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
def _folder_lock(folder: str) -> Iterator[None]:
    """Lock a folder against Backstay's other processes. After a short wait, go on without."""
    with ExitStack() as held:
        with suppress(OSError):  # not every file system has locks
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            for _ in range(_LOCK_POLLS):
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(_LOCK_POLL_SECONDS)
        yield


def _sync_folder(folder: str) -> None:
    """Sync a rename to disk, so that a power cut cannot undo what the journal records."""
    with suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
