"""Finding what has changed in a folder, by comparing each path's status with the last scan's."""

import os
import stat
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath

from backstay.core import limits
from backstay.core.entries import Unkept
from backstay.store.scans import Stamped
from backstay.store.sqlite import is_store_file
from backstay.workspace import disk
from backstay.workspace.ignores import IgnoreRules

UNSURE = 0
"""The stamp of what must be read again next time."""

_CACHES = {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"}
# A second change within one tick of the file system's clock would leave the same times.
_FINE_TICK_NS, _COARSE_TICK_NS = 50 * 10**6, 2 * 10**9


@dataclass(slots=True)
class Found:
    """A path that may have changed."""

    status: os.stat_result
    stamp: int
    unkept: Unkept


@dataclass
class Scan:
    """One walk over a folder. Paths are relative to it."""

    root: str
    known: Mapping[str, Stamped]
    is_watched: bool
    """Whether a command has been at work. What was kept or left out before it then stays so."""
    changed: dict[str, Found] = field(default_factory=dict)
    gone: list[str] = field(default_factory=list)
    closed: dict[str, Unkept] = field(default_factory=dict)
    """The folders that were not looked into, and why."""
    repositories: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._began = time.time_ns()
        self._seen: set[str] = set()
        self._pending: deque[tuple[str, os.stat_result | None, IgnoreRules]] = deque()
        self._pending.append(("", None, IgnoreRules.above(self.root)))
        self._left_out = {
            entry.identity: entry.unkept for _, entry in self.known.values() if entry.identity
        }
        while self._pending:
            self._visit(*self._pending.popleft())
        locked = {path for path, why in self.closed.items() if why == "unreadable"}
        for path in self.known.keys() - self._seen:
            parents = map(str, PurePath(path).parents) if locked else ()
            self.gone += [path] * locked.isdisjoint(parents)

    def _visit(self, folder: str, status: os.stat_result | None, rules: IgnoreRules) -> None:
        full = os.path.join(self.root, folder) if folder else self.root
        was = self.known.get(folder) if self.is_watched else None
        is_decided = status is None or bool(was and was[1].kind == "folder")
        why: Unkept = ""
        if status is not None:
            why = was[1].unkept if was and is_decided else self._why_closed(full, status, rules)
        try:
            if not why:
                why = self._enter(folder, full, rules, may_close=not is_decided)
        except (FileNotFoundError, NotADirectoryError):
            self._seen.discard(folder)
            return
        except OSError:
            # If a command has locked it, what was in it is still known.
            self.closed[folder or "."], why = "unreadable", "" if is_decided else "unreadable"
        if why:
            self.closed[folder] = why
        if status is not None:
            stamp = hash((status.st_mode, disk.identity(status) if why else 0))
            known = self.known.get(folder)
            if not known or known[0] != stamp:
                self.changed[folder] = Found(status, stamp, why)

    def _why_closed(self, full: str, status: os.stat_result, rules: IgnoreRules) -> Unkept:
        name = full.rpartition("/")[2]
        if name == ".git" or name in _CACHES:
            return "git" if name == ".git" else "cache"
        if rules.verdict(full, is_dir=True):
            return "ignored"
        return self._why_moved(status) or ("excess" if self._is_full() else "")

    def _is_full(self) -> bool:
        return len(self._seen) > limits.SCANNED_PATHS

    def _why_moved(self, status: os.stat_result) -> Unkept:
        """What had no copy gets none under a new name, or an undo would delete it as new."""
        return self._left_out.get(disk.identity(status), "") if self.is_watched else ""

    def _enter(self, folder: str, full: str, rules: IgnoreRules, *, may_close: bool) -> Unkept:
        descriptor = os.open(full, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            names = os.listdir(descriptor)
            if may_close and rules.is_dependency(full, names):
                return "ignored"
            if ".git" in names:
                self.repositories.append(folder)
            if ".git" in names or ".gitignore" in names:
                rules = rules.entering(full)
            self._compare(f"{folder}/" if folder else "", descriptor, names, rules)
        finally:
            os.close(descriptor)
        return ""

    def _compare(self, prefix: str, folder: int, names: list[str], rules: IgnoreRules) -> None:
        known, see, lstat, is_folder = self.known.get, self._seen.add, os.lstat, stat.S_ISDIR
        for name in names:  # nearly all the time of a scan is spent here
            try:
                it = lstat(name, dir_fd=folder)
            except FileNotFoundError:
                continue
            see(path := prefix + name)
            stamp = hash(
                (mode := it.st_mode, it.st_size, it.st_mtime_ns, it.st_ctime_ns, it.st_ino)
            )
            if is_folder(mode):
                self._pending.append((path, it, rules))
            elif not (was := known(path)) or was[0] != stamp:
                self._note(path, it, stamp, rules)

    def _note(self, path: str, status: os.stat_result, stamp: int, rules: IgnoreRules) -> None:
        full = f"{self.root.rstrip('/')}/{path}"
        if is_store_file(full) or disk.is_draft(path):
            return
        why = self._why_moved(status) if self._left_out else ""
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            why = "special"
        elif status.st_size > limits.COPIED_FILE_BYTES or (
            status.st_size > limits.COPIED_IGNORED_BYTES and rules.verdict(full, is_dir=False)
        ):
            why = "large"
        tick = _FINE_TICK_NS if status.st_ctime_ns % 10**9 else _COARSE_TICK_NS
        is_recent = status.st_ctime_ns > self._began - tick
        self.changed[path] = Found(status, UNSURE if is_recent else stamp, why)
