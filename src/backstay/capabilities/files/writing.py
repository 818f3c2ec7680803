"""The `write` and `edit` tools."""

import asyncio
import os
import stat
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ToolFailed

from backstay.capabilities.backends.archive import FOLDER
from backstay.capabilities.backends.local import expecting
from backstay.capabilities.files import read_tracking, redacted_edits, versioned
from backstay.capabilities.files.change_log import logging_changes
from backstay.capabilities.files.paths import Place, explaining_errors, locate
from backstay.core import limits, notebooks
from backstay.core.edits import EditRefused
from backstay.core.paging import UNREAD
from backstay.core.text import TextFile, counted
from backstay.workspace import config_files, disk, git_files
from backstay.workspace.disk import Node

_READ_FIRST = "Read all of it, and then decide."
_locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()


async def write(ctx: RunContext[Any], file_path: str, content: str) -> str:
    """Create a file, or replace one that you have read. To change part of a file, use edit."""
    async with _changing(ctx, file_path, may_be_new=True) as place:
        if artifacts := versioned.artifacts_of(ctx):
            return await artifacts.write(place, content)
        try:
            old = await place.read()
        except FileNotFoundError:
            old = None
        file = TextFile.decode(old or b"") or TextFile("")
        unmask = partial(redacted_edits.rewritten, place.masker)
        data = file.rewritten(notebooks.rewritten(place.path, file.text, content, unmask))
        if old and old != data:
            await check_known(ctx, place, file_path, old)
        await _replace(ctx, place, old, data)
        await read_tracking.mark_written(ctx, place, data, after=None)
    return f"Wrote {counted(len(data), 'byte')} to {file_path}"


async def edit(
    ctx: RunContext[Any],
    file_path: str,
    old_string: str,
    new_string: str,
    replace_all: bool = False,
) -> str:
    """Replace text in a file. old_string must match exactly, and only once unless replace_all."""
    async with _changing(ctx, file_path, may_be_new=False) as place:
        if artifacts := versioned.artifacts_of(ctx):
            return await artifacts.edit(place, old_string, new_string, replace_all=replace_all)
        old = await place.read()
        current = await read_tracking.is_current(ctx, place, old)
        changed = f"{file_path} has changed since you read it"
        if current is False and replace_all:
            raise ToolFailed(f"{changed}, and was left as it is. {_READ_FIRST}")
        try:
            data, count = await asyncio.to_thread(
                _edited, place, old, old_string, new_string, replace_all
            )
        except EditRefused as error:
            raise ToolFailed(f"{changed if current is False else file_path}: {error}") from error
        await _replace(ctx, place, old, data)
        await read_tracking.mark_written(ctx, place, data, after=old)
    done = f"Replaced {counted(count, 'occurrence')} in {file_path}"
    done += " (its outputs are still those of the last run)" * notebooks.is_named(place.path)
    return f"{done}. Note that {changed}; those changes are kept." if current is False else done


def _edited(place: Place, data: bytes, old: str, new: str, every: bool) -> tuple[bytes, int]:
    file = TextFile.decode(data)
    if file is None:
        raise EditRefused("It is a binary file, which cannot be edited.")
    edit = partial(redacted_edits.edited, place.masker, replace_all=every)
    text, count = notebooks.edited(place.path, file.text, old, new, edit)
    return file.edited(text), count


async def check_known(ctx: RunContext[Any], place: Place, name: str, data: bytes) -> None:
    if not (current := await read_tracking.is_current(ctx, place, data)):
        problem = "exists already" if current is None else "has changed since you read it"
        raise ToolFailed(f"{name} {problem}, and was left as it is. {_READ_FIRST}")
    if await read_tracking.has_unread(ctx, place):
        raise ToolFailed(f"{name} {UNREAD}")


@asynccontextmanager
async def _changing(
    ctx: RunContext[Any], file_path: str, *, may_be_new: bool
) -> AsyncIterator[Place]:
    """Locate a file, and keep other runs of this process from changing it meanwhile."""
    with explaining_errors(file_path):
        place = await locate(ctx, file_path, may_be_new=may_be_new)
        if file_path.endswith("/"):
            raise ToolFailed(f"{file_path} names a folder. Writing a file creates its folders.")
        await check_writable(place, [place.path])
        async with lock_of(place):
            yield place


async def check_writable(place: Place, paths: Collection[str]) -> None:
    """Refuse the context archive, git's and Backstay's own files, and paths that are too deep."""
    if any(place.relative(path).count("/") >= limits.FOLDER_DEPTH for path in paths):
        raise ToolFailed(f"A path has at most {limits.FOLDER_DEPTH} parts.")
    if place.is_archive:
        raise ToolFailed(f"{FOLDER}/ is read-only.")
    own = set(filter(git_files.has_dot_git, paths))
    if place.is_on_disk:
        await asyncio.to_thread(config_files.check, place.root, paths)
        own = await asyncio.to_thread(git_files.among, place.root, paths)
    if own:
        raise git_files.GitFile(min(own))


def lock_of(place: Place) -> asyncio.Lock:
    return _locks.setdefault((asyncio.get_running_loop(), place.path), asyncio.Lock())


async def _replace(ctx: RunContext[Any], place: Place, old: bytes | None, new: bytes) -> None:
    """Write a file, unless someone has changed it since it was read as `old`."""
    before, after = None, Node("file", data=new)
    if old is not None:
        is_here = place.is_on_disk and os.path.exists(place.path)
        before = Node("file", stat.S_IMODE(os.stat(place.path).st_mode) if is_here else None, old)
        after = before._replace(data=new)
    plan = {place.path: (before, after)} if old != new else {}
    async with logging_changes(ctx, plan) as is_logged:
        if is_logged:  # that took a moment, and not every backend heeds `expecting`
            now = await place.read() if await ctx.workspace.exists(place.path) else None
            if now != old:
                raise disk.ChangedMeanwhile
        with expecting(place.path, old):
            await ctx.workspace.write_bytes(place.path, new)
