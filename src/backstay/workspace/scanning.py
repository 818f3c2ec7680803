"""Finding what has changed in a folder, by comparing each path's status with the last scan's.

That needs no git, sees ignored files, modes and empty folders, and survives the loss of `.git`.
"""

import os
import stat
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import filterfalse
from operator import attrgetter
from pathlib import PurePath
from typing import NamedTuple

from backstay.core import limits
from backstay.core.entries import Unkept
from backstay.store.scans import Stamped
from backstay.store.sqlite import store_files
from backstay.workspace import disk
from backstay.workspace.ignores import IgnoreRules

UNSURE = 0
"""The stamp of what must be read again next time."""

CACHES = {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"}
# A second change within one tick of the file system's clock would leave the same times.
_FINE_TICK_NS, _COARSE_TICK_NS = 50 * 10**6, 2 * 10**9
_facts = attrgetter("st_mode", "st_size", "st_mtime_ns", "st_ctime_ns", "st_ino")


@dataclass(slots=True)
class Candidate:
    """A path that may have changed."""

    status: os.stat_result
    stamp: int
    unkept: Unkept


class Listing(NamedTuple):
    """What is in a folder. It holds for as long as the folder's own stamp does."""

    stamp: int
    names: list[str]
    paths: list[str]


@dataclass
class Scan:
    """One walk over a folder. Paths are relative to it."""

    root: str
    known: Mapping[str, Stamped]
    listings: dict[str, Listing]
    """Kept from one scan to the next, to save listing each folder again."""
    is_watched: bool
    """Whether a command has been at work. What was kept or left out before it then stays so."""
    written: Mapping[str, bool]
    """What the run's file tools have written or deleted, and whether they left a file there."""
    changed: dict[str, Candidate] = field(default_factory=dict)
    gone: list[str] = field(default_factory=list)
    closed: dict[str, Unkept] = field(default_factory=dict)
    """The folders that were not looked into, and why."""
    repositories: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._began, self._prefix = time.time_ns(), os.path.join(self.root, "")
        self._seen: set[str] = set()
        self._store_files = store_files()
        self._pending: deque[tuple[str, os.stat_result | None, IgnoreRules]] = deque()
        self._pending.append(("", None, IgnoreRules.above(self.root)))
        while self._pending:
            self._visit(*self._pending.popleft())
        self._follow_written()
        locked = {path for path, why in self.closed.items() if why == "unreadable"}
        for path in filterfalse(self._seen.__contains__, self.known):
            parents = map(str, PurePath(path).parents) if locked else ()
            self.gone += [path] * locked.isdisjoint(parents)

    def _follow_written(self) -> None:
        """Look at the run's own files in ignored folders too, so that their log has no gap."""
        paths = [path for path, exists in self.written.items() if not (exists and self.is_watched)]
        paths += filterfalse(self._seen.__contains__, self.known if self.is_watched else ())
        for path in filterfalse(self._seen.__contains__, paths if self.closed else ()):
            if self.closed.keys().isdisjoint(map(str, PurePath(path).parents)):
                continue
            with suppress(OSError):
                status, parent = os.lstat(full := self._prefix + path), os.path.dirname(full)
                if os.path.realpath(parent) == parent:
                    self._seen.add(path)
                    if not stat.S_ISDIR(status.st_mode):
                        self._note(path, status, IgnoreRules())

    def _visit(self, folder: str, status: os.stat_result | None, rules: IgnoreRules) -> None:
        full = self._prefix + folder if folder else self.root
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
                self.changed[folder] = Candidate(status, stamp, why)

    def _why_closed(self, full: str, status: os.stat_result, rules: IgnoreRules) -> Unkept:
        name = full.rpartition("/")[2]
        if name == ".git" or name in CACHES:
            return "git" if name == ".git" else "cache"
        if rules.verdict(full, is_dir=True):
            return "ignored"
        return self._why_moved(status) or ("excess" if self._is_full() else "")

    def _is_full(self) -> bool:
        return len(self._seen) > limits.SCANNED_PATHS

    def _why_moved(self, status: os.stat_result) -> Unkept:
        """Why a path had no copy before a rename. It gets none now, or an undo would delete it."""
        return self._left_out.get(disk.identity(status), "") if self.is_watched else ""

    @cached_property
    def _left_out(self) -> dict[int, Unkept]:
        entries = (entry for _, entry in self.known.values() if entry.identity)
        return {entry.identity: entry.unkept for entry in entries if entry.unkept != "unreadable"}

    def _enter(self, folder: str, full: str, rules: IgnoreRules, *, may_close: bool) -> Unkept:
        descriptor = os.open(full, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            listing = self._listing(folder, descriptor)
            if may_close and rules.is_dependency(full, listing.names):
                return "ignored"
            if ".git" in listing.names:
                self.repositories.append(folder)
            if ".git" in listing.names or ".gitignore" in listing.names:
                rules = rules.entering(full)
            self._compare(listing, descriptor, rules)
        finally:
            os.close(descriptor)
        return ""

    def _listing(self, folder: str, descriptor: int) -> Listing:
        stamp = self._stamp(os.fstat(descriptor))
        if stamp == UNSURE or not (found := self.listings.get(folder)) or found.stamp != stamp:
            names, prefix = os.listdir(descriptor), f"{folder}/" if folder else ""
            found = self.listings[folder] = Listing(stamp, names, [prefix + it for it in names])
        return found

    def _compare(self, listing: Listing, folder: int, rules: IgnoreRules) -> None:
        """Compare a folder's entries with the last scan. Nearly all of a scan's time goes here."""
        known, lstat = self.known.get, os.lstat
        self._seen.update(listing.paths)
        for name, path in zip(listing.names, listing.paths, strict=True):
            try:
                status = lstat(name, dir_fd=folder)
            except FileNotFoundError:
                self._seen.remove(path)
                continue
            if (was := known(path)) and was[0] == hash(_facts(status)):
                continue
            if stat.S_ISDIR(status.st_mode):
                self._pending.append((path, status, rules))
            else:
                self._note(path, status, rules)

    def _stamp(self, status: os.stat_result) -> int:
        tick = _FINE_TICK_NS if status.st_ctime_ns % 10**9 else _COARSE_TICK_NS
        return UNSURE if status.st_ctime_ns > self._began - tick else hash(_facts(status))

    def _note(self, path: str, status: os.stat_result, rules: IgnoreRules) -> None:
        full, size = self._prefix + path, status.st_size
        if full in self._store_files or disk.is_draft(path):
            return
        why = self._why_moved(status)
        is_ignored = size > limits.COPIED_IGNORED_BYTES and rules.verdict(full, is_dir=False)
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            why = "special"
        elif is_ignored or size > limits.COPIED_FILE_BYTES:
            why = "large"
        self.changed[path] = Candidate(status, self._stamp(status), why)
