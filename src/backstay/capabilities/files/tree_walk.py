"""Walking a tree as git sees it."""

import asyncio
import posixpath
from collections.abc import AsyncIterator
from contextlib import suppress

from pydantic_ai.workspaces import FileEntry

from backstay.capabilities.files.paths import Place
from backstay.workspace.ignores import IgnoreRules

_BATCH_FILES = 200


async def walk(place: Place, dependencies: list[str]) -> AsyncIterator[list[FileEntry]]:
    """The files under `place`, in batches. Links to folders are not followed.

    Args:
        dependencies: Receives the folders that were skipped although git does not ignore them.
    """
    start = await place.tree.stat(place.path)
    if not start.is_dir:
        yield [start]
        return
    pending = [(place.path, await _inherited_rules(place))]
    batch: list[FileEntry] = []
    while pending:
        folder, rules = pending.pop()
        try:
            entries = await place.tree.list_dir(folder)
        except OSError:
            continue
        names = {entry.name for entry in entries}
        if folder != place.path and rules.is_dependency(folder, names):
            dependencies.append(place.relative(folder))
            continue
        if names & {".git", ".gitignore"}:
            rules = await _entering(place, folder, rules)
        entries = [entry for entry in entries if entry.name != ".git"]
        kept = [entry for entry in entries if not rules.verdict(entry.path, is_dir=entry.is_dir)]
        if folder == place.path and not kept:  # ignored by a pattern such as build/*
            kept, rules = entries, IgnoreRules()
        batch += [entry for entry in kept if not entry.is_dir]
        if len(batch) >= _BATCH_FILES:
            yield batch
            batch = []
        for entry in reversed(kept):
            if entry.is_dir and await place.tree.realpath(entry.path) == entry.path:
                pending.append((entry.path, rules))
    yield batch


async def _inherited_rules(place: Place) -> IgnoreRules:
    rules = IgnoreRules()
    if place.is_on_disk:
        rules = await asyncio.to_thread(IgnoreRules.above, place.root)
    folder = place.root
    for name in filter(None, place.relative(place.path).split("/")):
        rules = await _entering(place, folder, rules)
        folder = posixpath.join(folder, name)
        if rules.verdict(folder, is_dir=True):
            rules = IgnoreRules()  # whoever names an ignored folder wants to look inside it
    return rules


async def _entering(place: Place, folder: str, rules: IgnoreRules) -> IgnoreRules:
    if place.is_on_disk:
        rules = await asyncio.to_thread(rules.with_excludes, folder)
    with suppress(OSError):
        path = await place.tree.realpath(posixpath.join(folder, ".gitignore"))
        if place.contains(path):
            return rules.with_gitignore(folder, await place.tree.read_bytes(path))
    return rules
