"""Walking a tree as git sees it."""

import posixpath
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import TYPE_CHECKING

from pydantic_ai.workspaces import FileEntry

from backstay.agent.files.places import Place
from backstay.core.text import TextFile

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_BATCH_FILES = 200

Rules = list[tuple[str, "GitIgnoreSpec"]]
"""Each .gitignore that applies, with its folder, innermost first."""


async def walk(place: Place) -> AsyncIterator[list[FileEntry]]:
    """The files under `place`, in batches. Links to folders are not followed."""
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
        if any(entry.name == ".gitignore" for entry in entries):
            rules = await _rules_of(place, folder) + rules
        kept = [e for e in entries if e.name != ".git" and not _ignored(e.path, e.is_dir, rules)]
        batch += [entry for entry in kept if not entry.is_dir]
        if len(batch) >= _BATCH_FILES:
            yield batch
            batch = []
        for entry in reversed(kept):
            if entry.is_dir and await place.tree.realpath(entry.path) == entry.path:
                pending.append((entry.path, rules))
    yield batch


async def _inherited_rules(place: Place) -> Rules:
    rules: Rules = []
    folder = place.root
    for name in filter(None, place.relative(place.path).split("/")):
        rules = await _rules_of(place, folder) + rules
        folder = posixpath.join(folder, name)
        if _ignored(folder, True, rules):
            rules = []  # whoever names an ignored folder wants to look inside it
    return rules


async def _rules_of(place: Place, folder: str) -> Rules:
    from pathspec import GitIgnoreSpec

    with suppress(OSError):
        path = await place.tree.realpath(posixpath.join(folder, ".gitignore"))
        if place.contains(path) and (file := TextFile.decode(await place.tree.read_bytes(path))):
            lines = filter(_is_pattern, file.text.splitlines())
            return [(posixpath.join(folder, ""), GitIgnoreSpec.from_lines(lines))]
    return []


def _is_pattern(line: str) -> bool:
    """git skips a malformed line and keeps the rest."""
    from pathspec import GitIgnoreSpec

    try:
        GitIgnoreSpec.from_lines([line], backend="simple")
    except ValueError:
        return False
    return True


def _ignored(path: str, is_dir: bool, rules: Rules) -> bool:
    for folder, spec in rules:
        name = path.removeprefix(folder).encode(errors="replace").decode()
        verdict = spec.check_file(name + "/" * is_dir).include
        if verdict is not None:
            return verdict
    return False
