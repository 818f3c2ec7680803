"""Bringing a folder to another state: merging each path with what is there, then all or nothing."""

import errno
import os
import shutil
import stat
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from backstay.core import limits
from backstay.core.entries import WHY_UNKEPT, Unkept
from backstay.core.merging import Clash, merge
from backstay.core.rejections import NotAllowed, VersionConflict
from backstay.store.sqlite import is_store_file
from backstay.workspace import disk
from backstay.workspace.disk import FOLDER, Node

OnClash = Literal["refuse", "skip", "overwrite"]
"""What to do about a path that someone else has changed too."""

Carry = Callable[[Node, Node], Node | None]
"""Merges what a file is to be under its other name with what it is now, or raises `Clash`."""

_DISPOSABLE = ("cache", "special")


@dataclass
class Wish:
    """What is to become of one path."""

    merged: Callable[[Node | None], Node | None]
    """The outcome, given what is there. It may raise `Clash`."""
    forced: Node | None
    """The outcome if others' changes are overwritten."""
    unkept: Unkept = ""
    """Why what is expected there has no copy."""


@dataclass
class Restoration:
    """A plan for the paths of `wishes`, which `apply` carries out."""

    wishes: Mapping[str, Wish]
    on_clash: OnClash
    folder_modes: Mapping[str, int | None] = field(default_factory=dict)
    """For folders that have to be made on the way."""
    renamed: Mapping[str, tuple[str, Carry]] = field(default_factory=dict)
    """For a file that is to get another name, that name and a way to take edits along."""

    def __post_init__(self) -> None:
        self.clashes: dict[str, str] = {}
        self.left: list[str] = []
        """Sentences on what stays as it is, for want of a copy."""
        self._now = {path: _read(path, wish.unkept) for path, wish in self.wishes.items()}
        self._wanted: dict[str, Node | None] = {}
        self._sources: dict[str, str] = {}
        for path, wish in self.wishes.items():
            try:
                self._wanted[path] = wish.merged(self._now[path])
            except Clash as clash:
                self._wanted[path], self.clashes[path] = self._now[path], str(clash)
        self._follow_renames()
        self._settle_clashes()
        self._spare_unkept()
        self._spare_full_folders()
        self._add_parents()
        if self.clashes and self.on_clash == "refuse":
            lines = [f"  {path}: {what}" for path, what in sorted(self.clashes.items())]
            told = "Nothing was changed, because the run and someone else both changed:"
            raise VersionConflict("\n".join([told, *lines]))
        self.left += [f"{path} was left: {what}." for path, what in sorted(self.clashes.items())]
        self.plan = {
            path: (self._now[path], wanted)
            for path, wanted in sorted(self._wanted.items())
            if not is_same(self._now[path], wanted)
        }

    def _follow_renames(self) -> None:
        """Take someone's edits of a renamed file along to its other name."""
        for path in sorted(self.clashes.keys() & self.renamed.keys()):
            (other, carry), now, passed = self.renamed[path], self._now[path], {path}
            while not self._wanted.get(other) and other in self.renamed.keys() - passed:
                passed.add(other)
                other = self.renamed[other][0]
            is_free = not (self.wishes[path].forced or self._now.get(other))
            if is_free and now and (wanted := self._wanted.get(other)):
                with suppress(Clash):
                    self._wanted[other], self._wanted[path] = carry(wanted, now), None
                    del self.clashes[path]

    def _settle_clashes(self) -> None:
        for path in list(self.clashes):
            wish = self.wishes[path]
            if why := wish.unkept or (wish.forced.unkept if wish.forced else ""):
                del self.clashes[path]
                self._leave(path, why)
            elif self.on_clash == "overwrite" and not getattr(self._now[path], "unkept", ""):
                del self.clashes[path]
                self._wanted[path] = wish.forced

    def _spare_unkept(self) -> None:
        """Protect what has no copy: it may be renamed back, but not made again or deleted."""
        leaving = {
            now.identity: path
            for path, now in self._now.items()
            if now and now.identity and not _has_same_content(now, self._wanted[path])
        }
        for path, wanted in self._wanted.items():
            if wanted and wanted.unkept and not _has_same_content(self._now[path], wanted):
                if wanted.identity in leaving:
                    self._sources[path] = leaving.pop(wanted.identity)
                else:
                    self._leave(path, wanted.unkept)
        moved = set(self._sources.values())
        for path, now in self._now.items():
            wanted = self._wanted[path]
            if now and now.unkept and now.unkept not in _DISPOSABLE and path not in moved:
                is_overwritten = wanted and wanted.kind == now.kind == "file"
                if not (is_overwritten or _has_same_content(now, wanted)):
                    self._leave(path, now.unkept)

    def _leave(self, path: str, why: Unkept) -> None:
        self._wanted[path] = self._now[path]
        self._sources.pop(path, None)
        what = "was left as it is" if self._now[path] else "could not be brought back"
        self.left += [f"{path} {what}. No copy was kept: {WHY_UNKEPT[why]}."] * (why != "cache")

    def _spare_full_folders(self) -> None:
        for path in sorted(self._now, reverse=True):
            now, wanted = self._now[path], self._wanted[path]
            if _is_folder(now) and now and not now.unkept and not _is_folder(wanted):
                names = os.listdir(path) if os.access(path, os.R_OK) else ["?"]
                if any(self._wanted.get(os.path.join(path, name), FOLDER) for name in names):
                    self._wanted[path] = now
                    if wanted:
                        self.clashes[path] = "a folder that holds other files now"

    def _add_parents(self) -> None:
        for path in sorted(path for path, wanted in self._wanted.items() if wanted):
            for parent in reversed([str(each) for each in Path(path).parents]):
                if parent not in self._now:
                    self._now[parent] = self._wanted[parent] = _read(parent, "")
                if self._wanted[parent] is None and not self._now[parent]:
                    self._wanted[parent] = Node("folder", self.folder_modes.get(parent))
                elif self._wanted[parent] is None and _is_folder(self._now[parent]):
                    self._wanted[parent] = self._now[parent]
                elif not _is_folder(self._wanted[parent]):
                    self._wanted[path] = self._now[path]
                    self.clashes[path] = f"{parent}, which is now a file or a link"
                    break

    def apply(self, then: Callable[[], object] = lambda: None) -> None:
        """Change the folder and call `then`. If either fails, put back what was changed."""
        with ExitStack() as on_failure:

            def do(action: Callable[[], object], inverse: Callable[[], object]) -> None:
                try:
                    action()
                except OSError as error:
                    where = f"{error.filename}: " if error.filename else ""
                    raise NotAllowed(f"Nothing was changed. {where}{error.strerror}") from error
                on_failure.callback(inverse)

            self._apply(do)
            then()
            on_failure.pop_all()

    def _apply(self, do: Callable[[Callable[[], object], Callable[[], object]], None]) -> None:
        now = dict(self._now)
        moved = set(self._sources.values())

        def put(path: str, node: Node | None) -> None:
            if not is_same(was := now[path], node):
                do(partial(_put, path, was, node), partial(_put, path, node, was))
                now[path] = node

        def clear(spared: set[str]) -> None:
            for path in sorted(self.plan.keys() - spared, reverse=True):
                was, wanted = now[path], self._wanted[path]
                if was and not (wanted and wanted.kind == was.kind != "link"):
                    put(path, None)

        touched = {os.path.dirname(path) for path in self.plan} | self.plan.keys()
        for path in sorted(touched & now.keys()):  # a command may have made a folder read-only
            if (was := now[path]) and was.kind == "folder" and not os.access(path, os.W_OK):
                put(path, was._replace(mode=(was.mode or 0) | stat.S_IRWXU))
        clear(spared={str(each) for path in moved for each in (path, *Path(path).parents)})
        for path, (_, wanted) in self.plan.items():
            if _is_folder(wanted) and not now[path] and path not in self._sources:
                put(path, FOLDER if wanted == FOLDER else Node("folder", stat.S_IRWXU))
        for path, source in self._sources.items():
            put(path, None)
            do(partial(os.rename, source, path), partial(os.rename, path, source))
            now[path], now[source] = now[source], None
        clear(spared=set(self._sources))
        for path, (_, wanted) in self.plan.items():
            put(path, (now[path] or FOLDER) if _is_folder(wanted) else wanted)
        for path in sorted(touched & now.keys(), reverse=True):
            put(path, self._wanted[path])


def merged(base: Node | None, ours: Node | None, theirs: Node | None) -> Node | None:
    """Make the change from `base` to `ours` on `theirs`. Raises `Clash`."""
    if is_same(base, ours):
        return theirs
    if _has_same_content(base, theirs):
        content = ours
    elif _has_same_content(ours, theirs) or _has_same_content(base, ours):
        content = theirs
    elif theirs is None:
        raise Clash("whether it exists")
    elif base and theirs.kind != base.kind:
        raise Clash(f"the path, which is now a {theirs.kind}")
    elif not (base and ours):
        raise Clash("a file that the run created or deleted")
    elif any(each.unkept or each.kind != "file" for each in (base, ours, theirs)):
        raise Clash(f"the {theirs.kind}")
    else:
        content = theirs._replace(data=merge(base.data, ours.data, theirs.data))
    if content and base and ours and theirs and base.kind == ours.kind == theirs.kind:
        is_ours = ours.mode not in (None, base.mode) and base.mode in (None, theirs.mode)
        return content._replace(
            mode=ours.mode if is_ours and base.mode is not None else theirs.mode
        )
    return content


def is_same(one: Node | None, other: Node | None) -> bool:
    modes = {node.mode for node in (one, other) if node} - {None}
    return _has_same_content(one, other) and len(modes) < 2


def _has_same_content(one: Node | None, other: Node | None) -> bool:
    if one is None or other is None:
        return one is other
    return (one.kind, one.identity, one.data) == (other.kind, other.identity, other.data)


def _is_folder(node: Node | None) -> bool:
    return node is not None and node.kind == "folder"


def _read(path: str, unkept: Unkept) -> Node | None:
    """What is at a path. Nothing is at one that leads through a link."""
    if os.path.realpath(parent := os.path.dirname(path)) != parent:
        return None
    try:
        status = os.lstat(path)
    except PermissionError:
        return Node("other", unkept="unreadable")
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise NotAllowed(f"Nothing was changed. {path}: {error.strerror}") from error
    if status.st_size > limits.FILE_BYTES or is_store_file(path):
        unkept = unkept or "large"
    try:
        return disk.node_at(path, status, unkept)
    except OSError:
        return disk.node_at(path, status, "unreadable")


def _put(path: str, now: Node | None, wanted: Node | None) -> None:
    """Change one path on disk. If `now` exists, `wanted` is of the same kind or None."""
    if now and wanted and _has_same_content(now, wanted):
        if wanted.mode is not None:
            os.chmod(path, wanted.mode)
    elif wanted is None:
        _remove(path, now)
    elif wanted.kind == "folder":
        os.mkdir(path)
        if wanted.mode is not None:
            os.chmod(path, wanted.mode)
    elif wanted.kind == "link":
        os.symlink(wanted.data, os.fsencode(path))
    elif not wanted.unkept:
        expected: disk.Expected = now and (... if now.unkept else now.data)
        disk.replace(path, wanted.data, expected, wanted.mode)


def _remove(path: str, now: Node | None) -> None:
    if now and now.kind == "folder":
        shutil.rmtree(path) if now.unkept == "cache" else os.rmdir(path)
    elif now and not _has_same_content(now, _read(path, now.unkept)):
        raise disk.ChangedMeanwhile
    else:
        os.unlink(path)
