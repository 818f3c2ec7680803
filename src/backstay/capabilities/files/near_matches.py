"""Finding what a model meant by a path that does not exist as it was typed.

Only a name that looks the same, and that a model may be unable to type, is used in its place. Any
other near match is named in an error, because it may well be another file.
"""

import os
import posixpath
import time
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from errno import ENOENT
from typing import TYPE_CHECKING

from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.workspaces import FileEntry, Workspace

from backstay.core.lookalikes import appearance, escaped, likeness, spellings, unaccented, unescaped
from backstay.core.text import one_line, well_formed

if TYPE_CHECKING:
    from backstay.capabilities.files.paths import Place

Choose = Callable[[str, list[str]], str | None]
"""Picks, for a typed name, one of the names in a folder."""

_CLOSE_SCORE = 80
_SEARCH_SECONDS = 0.5


async def meant(workspace: Workspace, place: "Place", typed: str, *, may_be_new: bool) -> str:
    """The path to use for `typed`, which led to `place`. Raises `ToolFailed` at a near match."""
    parts = place.relative(place.path).split("/")
    existing: list[str] = []
    for part in parts[:-1]:
        if not await workspace.exists(posixpath.join(place.root, *existing, part)):
            break
        existing.append(part)
    search = _Search(workspace, place, existing, may_be_new)
    found = await search.follow(parts, _identical)
    if len(found) < len(parts):
        real, rest = await search.nearest(typed, _alike)
        if rest and not may_be_new and not (slip := await search.nearest(typed, _close))[1]:
            real, rest = slip
        if rest and not may_be_new and (moved := await _elsewhere(place, parts)):
            raise ToolFailed(_suggestion(typed, moved, may_be_new))
        if len(real) > len(found):
            raise ToolFailed(_suggestion(typed, [*real, *rest], may_be_new))
    return posixpath.join(place.root, *found, *parts[len(found) :])


async def as_listed(workspace: Workspace, place: "Place") -> str:
    """The relative path as its folders spell it, which differs on a disk that ignores case."""
    names = place.relative(place.path).split("/")
    for depth, name in enumerate([] if place.is_archive else names):
        folder = posixpath.join(place.root, *names[:depth])
        with suppress(OSError):
            may_differ = not name.isascii() or await workspace.exists(
                posixpath.join(folder, name.swapcase())
            )
            if name and may_differ and await workspace.exists(posixpath.join(folder, name)):
                listed = [entry.name for entry in await workspace.list_dir(folder)]
                names[depth] = name if name in listed else _alike(name, listed) or name
    return "/".join(names)


@dataclass
class _Search:
    """Follows a typed path through the workspace's folders, caching their listings."""

    workspace: Workspace
    place: "Place"
    existing: list[str]
    """The typed path's first folders, which exist, so that their parents need not be listed."""
    may_be_new: bool
    _listings: dict[str, Sequence[FileEntry]] = field(default_factory=dict)

    async def nearest(self, typed: str, choose: Choose) -> tuple[list[str], list[str]]:
        """The real names and the missing ones, for the spelling of `typed` that leads furthest."""
        paths = (posixpath.normpath(posixpath.join(self.place.root, s)) for s in spellings(typed))
        results: list[tuple[list[str], list[str]]] = []
        for path in sorted(filter(self.place.contains, paths), key=len):
            real = await self.follow(parts := self.place.relative(path).split("/"), choose)
            results.append((real, parts[len(real) :]))
        return max(results, key=lambda each: (not each[1], len(each[0])), default=([], [typed]))

    async def follow(self, parts: list[str], choose: Choose) -> list[str]:
        """The real names for as many of the parts as have one."""
        found: list[str] = []
        for depth, part in enumerate(parts, 1):
            if [*found, part] == self.existing[:depth]:
                found.append(part)
                continue
            entries = await self._list(posixpath.join(self.place.root, *found))
            if depth < len(parts):
                entries = [entry for entry in entries if entry.is_dir]
            elif self.may_be_new:  # a new file BUILD does not clash with a folder build
                entries = [entry for entry in entries if not entry.is_dir]
            names = [entry.name for entry in entries]
            if not (name := part if part in names else choose(part, names)):
                break
            found.append(name)
        return found

    async def _list(self, folder: str) -> Sequence[FileEntry]:
        if folder not in self._listings:
            self._listings[folder] = []
            with suppress(OSError):
                if self.place.contains(await self.workspace.realpath(folder)):
                    self._listings[folder] = await self.workspace.list_dir(folder)
        return self._listings[folder]


async def _elsewhere(place: "Place", typed: list[str]) -> list[str] | None:
    """Find the file's name in another folder: one with a similar path, or the only one."""
    from backstay.capabilities.files.tree_walk import walk  # it imports this module, by `paths`

    found: set[tuple[str, ...]] = set()
    deadline = time.monotonic() + _SEARCH_SECONDS
    async for batch in walk(replace(place, path=place.root), []):
        paths = (place.relative(entry.path).split("/") for entry in batch)
        found |= {tuple(p[: p.index(typed[-1]) + 1]) for p in paths if typed[-1] in p}
        if time.monotonic() > deadline:
            break
    near = [path for path in found if {*path} <= {*typed} or {*path} >= {*typed}]
    if not near and len(found) != 1:
        return None
    return list(min(near or found, key=lambda path: (len({*path} ^ {*typed}), path)))


def _identical(typed: str, names: list[str]) -> str | None:
    """The one name that looks the same, of which `typed` is a plainer or escaped form."""
    names, typed = [name for name in names if not name.isascii()], unescaped(typed)
    if typed in names:
        return typed
    plain = appearance(typed)
    same = [name for name in names if appearance(name) == plain]
    is_plainer = len(same) == 1 and set(_decomposed(typed)) <= set(_decomposed(same[0] + plain))
    return same[0] if is_plainer else None


def _alike(typed: str, names: list[str]) -> str | None:
    """A name that differs in case or spacing, or else in that only one of the two has accents."""
    wanted, by_likeness = likeness(typed), {likeness(name): name for name in reversed(names)}
    accented = (name for like, name in by_likeness.items() if unaccented(like) == wanted)
    return by_likeness.get(wanted) or by_likeness.get(unaccented(wanted)) or next(accented, None)


def _close(typed: str, names: list[str]) -> str | None:
    from rapidfuzz import fuzz, process

    best = process.extractOne(
        typed, names, scorer=fuzz.ratio, processor=_letters, score_cutoff=_CLOSE_SCORE
    )
    return best[0] if best else None


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, _decomposed(likeness(name))))


def _decomposed(name: str) -> str:
    return unicodedata.normalize("NFD", name)


def _suggestion(typed: str, parts: list[str], may_be_new: bool) -> str:
    path = "/".join(parts)
    named = f'"{path}"'
    if path != appearance(path):  # two names in one folder may look the same
        named += f" (with escapes: {escaped(path)})"
    problem = (
        "Not written: it nearly matches a name that exists" if may_be_new else os.strerror(ENOENT)
    )
    return well_formed(f"{one_line(typed, 300)}: {problem}. Did you mean {named}?")
