"""What a person gives the command besides options: a task, files, Python objects and a name."""

import fcntl
import getpass
import os
import stat
import sys
import termios
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

from backstay.cli import process
from backstay.cli.exits import UsageError
from backstay.core import limits
from backstay.core.text import TextFile, well_formed, with_newlines


def user_name() -> str:
    try:
        return os.environ.get("BACKSTAY_ACTOR") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"user {os.getuid()}"


def read_task(argument: str | None, file: str | None) -> str:
    """The argument, followed by the file. `-` for either is standard input."""
    if file is None and (argument == "-" or (argument is None and not sys.stdin.isatty())):
        argument, file = None, "-"
    parts = [well_formed(argument or "")]
    if file == "-":
        parts.append(_decode(sys.stdin.buffer, "Standard input"))
    elif file is not None:
        parts.append(read_text(Path(file)))
    if not (task := with_newlines("\n\n".join(parts)).strip()):
        raise UsageError("Give a task: as an argument, with --file, or on standard input.")
    return task


def has_unread_input() -> bool:
    """Whether something was piped in. It is left there: it may be meant for a later command."""
    with suppress(OSError, ValueError):
        if stat.S_IFMT(os.fstat(0).st_mode) in (stat.S_IFIFO, stat.S_IFREG):
            return any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    return False


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return _decode(file, str(path))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error


def load(target: str, folder: str = ".") -> Any:
    """What `module:name` or `path/file.py:name` names, looking in `folder` first."""
    module, _, name = target.rpartition(":")
    if not module or not name:
        raise UsageError(f"{target!r} is not written as MODULE:NAME or FILE.py:NAME.")
    if module.endswith(".py"):
        if not (file := Path(folder, module)).is_file():
            raise UsageError(f"{target} cannot be loaded: there is no file {file}.")
        folder, module = str(file.parent), file.stem
    sys.path.insert(0, os.path.abspath(folder))
    process.collect_at_exit()
    with reporting_load_errors(target):
        return getattr(import_module(module), name)


@contextmanager
def reporting_load_errors(target: str) -> Iterator[None]:
    """Turn an error in the person's own code into one line, which says where it is."""
    try:
        yield
    except Exception as error:
        ours = (str(Path(__file__).parents[1]), sys.base_prefix + "/lib", sys.prefix + "/lib", "<")
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
        place = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
        cause = f"{type(error).__name__}: {error}{place}"
        raise UsageError(f"{target} cannot be loaded: {cause}") from error


def _decode(source: BinaryIO, name: str) -> str:
    data = source.read(limits.TASK_BYTES + 1)
    if len(data) > limits.TASK_BYTES:
        raise UsageError(f"{name} is over the limit of {limits.TASK_BYTES:,} bytes.")
    file = TextFile.decode(data)
    if file is None:
        raise UsageError(f"{name} is not text. Save it as UTF-8.")
    return file.text
