"""The `delete` and `move` tools."""

import asyncio
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.exceptions import ToolFailed

from backstay.capabilities.backends.staged import StagedBackend
from backstay.capabilities.builtin_tools import is_builtin
from backstay.capabilities.files import read_tracking, versioned
from backstay.capabilities.files.change_log import logging_changes
from backstay.capabilities.files.paths import Place, backend_of, explaining_errors, locate
from backstay.capabilities.files.writing import check_known, check_writable, lock_of
from backstay.core import limits
from backstay.core.text import counted, text_in
from backstay.workspace import disk
from backstay.workspace.disk import FOLDER, Node


async def delete(ctx: RunContext[Any], file_path: str) -> str:
    """Delete a file that you have read, or a folder of such files."""
    with explaining_errors(file_path):
        place = await locate_entry(ctx, file_path, may_be_new=False)
        if artifacts := versioned.artifacts_of(ctx):
            await check_writable(place, await _nodes_under(ctx, place))
            return await artifacts.delete(place)
        async with lock_of(place):
            nodes = await _nodes_under(ctx, place)
            await check_writable(place, nodes)
            for path, node in nodes.items():
                is_compiled = posixpath.dirname(path).endswith("/__pycache__")
                if node.kind == "file" and node.data and not is_compiled:
                    await check_known(
                        ctx, replace(place, path=path), place.relative(path), node.data
                    )
            async with logging_changes(ctx, {path: (node, None) for path, node in nodes.items()}):
                if nodes != await _nodes_under(ctx, place):
                    raise disk.ChangedMeanwhile
                await ctx.workspace.remove(place.path)
    return f"Deleted {file_path}{_contents(nodes)}"


async def move(ctx: RunContext[Any], file_path: str, new_path: str) -> str:
    """Move or rename a file or folder. new_path must not exist."""
    with explaining_errors(new_path):
        target = await locate_entry(ctx, new_path, may_be_new=True)
        await check_writable(target, [target.path])
        await _check_free(ctx, target, new_path)
    with explaining_errors(file_path):
        source = await locate_entry(ctx, file_path, may_be_new=False)
        await check_writable(source, [source.path])
        if f"{target.path}/".startswith(f"{source.path}/"):
            raise ToolFailed(f"{file_path} cannot be moved into itself.")
        if new_path.endswith("/") and not (await ctx.workspace.stat(source.path)).is_dir:
            raise ToolFailed(f"{new_path} names a folder. Give the file's whole new path.")
        if artifacts := versioned.artifacts_of(ctx):
            await _nodes_under(ctx, source)  # for its limit, past which no guard has judged it
            return await artifacts.move(source, target)
        first, second = sorted([source, target], key=lambda place: place.path)
        async with lock_of(first), lock_of(second):
            nodes = await _nodes_under(ctx, source)
            names = {path: target.path + path.removeprefix(source.path) for path in nodes}
            await check_writable(source, [*names, *names.values()])
            plan: dict[str, tuple[Node | None, Node | None]] = {}
            for path, node in nodes.items():
                plan[path], plan[names[path]] = (node, None), (None, node)
            async with logging_changes(ctx, plan):
                if await ctx.workspace.exists(target.path):
                    raise disk.ChangedMeanwhile
                try:
                    await ctx.workspace.move(source.path, target.path)
                except ValueError as error:  # such as into itself, on a system that ignores case
                    raise OSError(str(error)) from error
            await read_tracking.mark_moved(ctx, names)
    return f"Moved {file_path}{_contents(nodes)} to {new_path}"


def write_tool_for(tool: ToolDefinition) -> str:
    """The name of the `write` tool that goes with `delete` or `move`, or "" for other tools."""
    prefix, mark, name = tool.name.rpartition("_")
    return f"{prefix}{mark}write" if name in ("delete", "move") and is_builtin(tool) else ""


async def as_writes(ctx: RunContext[Any], args: dict[str, Any]) -> list[dict[str, Any]]:
    """The arguments of the `write` calls that a `delete` or `move` amounts to, for rules to judge.

    Each file is emptied, and a move gives its text to the new path.
    """
    old, new, texts = args["file_path"], args.get("new_path"), {}
    with suppress(ToolFailed), explaining_errors(old):  # the tool will refuse it likewise
        place = await locate_entry(ctx, old, may_be_new=False)
        for path, node in (await _nodes_under(ctx, place)).items():
            if node.kind != "folder":
                text = place.masker.mask(text_in(node.data) or "") if new else ""
                texts[path.removeprefix(place.path)] = text
    writes = []
    for below, text in (texts or {"": ""}).items():
        writes.append({"file_path": old.rstrip("/") + below, "content": ""})
        if new:
            writes.append({"file_path": new.rstrip("/") + below, "content": text})
    return writes


async def locate_entry(ctx: RunContext[Any], path: str, *, may_be_new: bool) -> Place:
    """Locate a path without following a link at its end, since the link itself is meant."""
    folder, name = posixpath.split(path.rstrip("/"))
    if name not in ("", ".", "..") and "\0" not in name:
        parent = await locate(ctx, folder or ("/" if path.startswith("/") else "."))
        entry = posixpath.join(parent.path, name)
        if not parent.is_archive and await ctx.workspace.realpath(entry) != entry:
            return replace(parent, path=entry)
    place = await locate(ctx, path, may_be_new=may_be_new)
    if place.path == place.root:
        raise ToolFailed("The working folder itself cannot be deleted, moved or replaced.")
    return place


async def _check_free(ctx: RunContext[Any], place: Place, name: str) -> None:
    is_link = await ctx.workspace.realpath(place.path) != place.path
    if is_link or await ctx.workspace.exists(place.path):
        raise ToolFailed(
            f"{name} exists already, so nothing was moved. Give the whole new path, and delete "
            "first what it is to replace."
        )


async def _nodes_under(ctx: RunContext[Any], place: Place) -> dict[str, Node]:
    """A path and all that is under it."""
    backend = backend_of(ctx.workspace)
    if place.is_on_disk:
        tree = backend.tree if isinstance(backend, StagedBackend) else disk.tree
        found = await asyncio.to_thread(_within_limits, tree(place.path))
        for path in (path for path, node in found.items() if node.kind != "link"):
            await place.tree.stat(path)  # the backend refuses what it hides
        return found
    nodes, pending = {}, [place.path]
    while pending:
        path = pending.pop()
        if await place.tree.realpath(path) != path:
            nodes[path] = Node("link")
        elif (await place.tree.stat(path)).is_dir:
            nodes[path] = FOLDER
            pending += [entry.path for entry in await place.tree.list_dir(path)]
        else:
            nodes[path] = Node("file", data=await replace(place, path=path).read())
        if len(nodes) > limits.MOVED_PATHS:
            raise _too_large()
    return nodes


def _within_limits(found: Iterator[tuple[str, Node]]) -> dict[str, Node]:
    nodes, size = {}, 0
    for path, node in found:
        nodes[path], size = node, size + len(node.data)
        if len(nodes) > limits.MOVED_PATHS or size > limits.FILE_BYTES:
            raise _too_large()
    return nodes


def _too_large() -> ToolFailed:
    return ToolFailed(
        f"The folder holds over {limits.MOVED_PATHS:,} paths or {limits.FILE_BYTES:,} bytes, and "
        "was left as it is. Take it in parts."
    )


def _contents(nodes: dict[str, Node]) -> str:
    top, *rest = nodes.values()
    files = sum(node.kind != "folder" for node in rest)
    return f" with {counted(files, 'file')}" if top.kind == "folder" else ""
