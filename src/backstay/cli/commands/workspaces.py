"""`backstay workspace`: look into a shared workspace, fill it, and review its proposals."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from backstay.cli.commands import options
from backstay.cli.inputs import load
from backstay.cli.terminal.output import (
    complain,
    iso_time,
    local_time,
    print_json,
    print_table,
    say,
)
from backstay.core import limits
from backstay.core.rejections import NotFound
from backstay.core.text import as_text, one_line

if TYPE_CHECKING:
    from backstay.workspace import Proposal, Revision, Store, Workspace

_NONE = "No workspaces yet. Make one with: backstay workspace import NAME FOLDER"

Command = Callable[..., Awaitable[None]]

id_argument = click.argument("number", metavar="ID", type=click.IntRange(1, 2**62))
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace what differs.")


@click.group()
def workspace() -> None:
    """List, show, import, export and review shared workspaces."""


def on_workspace(*, existing: bool = True) -> Callable[[Command], Callable[..., None]]:
    """Give a command the shared options, and call it with a handle in their place."""
    store = options.store_location if existing else options.store_or_new
    shared = options.together(options.as_json, store, options.tenant, options.actor, options.types)

    def decorate(command: Command) -> Callable[..., None]:
        async def call(
            name: str | None,
            store: str | None,
            tenant: str,
            actor: str,
            types: list[str],
            **rest: Any,
        ) -> None:
            from backstay.workspace import Store  # pydantic is too slow to load for every command

            opened = Store(store)
            if name is None:
                return await _list_workspaces(opened, tenant, **rest)
            kinds = list(map(load, types))
            ws = opened.workspace(name, actor=actor, tenant=tenant, types=kinds)
            if existing and name not in await opened.workspaces(tenant=tenant):
                raise NotFound(f"There is no workspace {name!r} in {opened.name}.")
            return await command(ws, **rest)

        @wraps(command)
        def run(**rest: Any) -> None:
            asyncio.run(call(**rest))

        return shared(run)

    return decorate


@workspace.command("list")
@click.argument("name", metavar="[WORKSPACE]", required=False)
@click.argument("prefix", default="")
@click.option("--archived", is_flag=True, help="Include archived artifacts.")
@on_workspace()
async def list_(ws: "Workspace", prefix: str, archived: bool, as_json: bool) -> None:
    """List the workspaces, or the artifacts of one."""
    _print_revisions(await ws.list(prefix, archived=archived), as_json)


@workspace.command()
@options.workspace
@click.argument("path")
@click.option("--version", metavar="N", type=int, help="By default the latest.")
@click.option("--diff", is_flag=True, help="Show what that version changed.")
@on_workspace()
async def show(ws: "Workspace", path: str, version: int | None, diff: bool, as_json: bool) -> None:
    """Print an artifact. Piped, it gives the exact bytes."""
    if diff:
        change = await ws.diff(path, new=version)
        print_json({"diff": change}) if as_json else say(change.removesuffix("\n"))
        return
    found = await ws.read(path, version=version)
    if as_json:
        facts = {
            name: value for name, value in _plain(found).items() if name not in ("data", "_types")
        }
        print_json({**facts, "text": (file := as_text(found.data)) and file.text})
    elif sys.stdout.isatty():
        say(found.text.removesuffix("\n"))
    else:
        sys.stdout.buffer.write(found.data)


@workspace.command()
@options.workspace
@click.argument("path")
@on_workspace()
async def history(ws: "Workspace", path: str, as_json: bool) -> None:
    """List an artifact's versions."""
    _print_revisions(await ws.history(path), as_json)


@workspace.command("import")
@options.workspace
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@overwrite_option
@on_workspace(existing=False)
async def import_(ws: "Workspace", folder: Path, overwrite: bool, as_json: bool) -> None:
    """Copy a folder's files in, all or none. Skips links and what git ignores."""
    from backstay.cli.commands.workspace_transfer import import_folder

    _print_transfer("Imported", await import_folder(ws, folder, overwrite=overwrite), as_json)


@workspace.command()
@options.workspace
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@overwrite_option
@on_workspace()
async def export(ws: "Workspace", folder: Path, overwrite: bool, as_json: bool) -> None:
    """Copy the latest versions out to a folder."""
    from backstay.cli.commands.workspace_transfer import export_folder

    _print_transfer("Exported", await export_folder(ws, folder, overwrite=overwrite), as_json)


@workspace.command()
@options.workspace
@click.option("--all", "everything", is_flag=True, help="Include decided proposals.")
@on_workspace()
async def proposals(ws: "Workspace", everything: bool, as_json: bool) -> None:
    """List the open proposals, with their diffs."""
    found = await ws.proposals(None if everything else "open")
    if as_json:
        print_json(list(map(_plain, found)))
        return
    for each in found:
        say(f"Proposal {each.id} by {each.author} for {each.path}: {each.status}")
        say(f"Why: {one_line(each.rationale, 2_000)}\n{each.diff}")
    if not found:
        say("No proposals." if everything else "No open proposals.")


@workspace.command()
@options.workspace
@id_argument
@click.option("--with", "changed", type=click.File("rb"), help="Accept this file in its place.")
@click.option(
    "--base",
    metavar="N",
    type=int,
    help="The version that the file is from, if not the proposal's.",
)
@on_workspace()
async def accept(
    ws: "Workspace", number: int, changed: BinaryIO | None, base: int | None, as_json: bool
) -> None:
    """Accept a proposal, merging it with later changes."""
    content = changed.read(limits.ARTIFACT_BYTES + 1) if changed else None
    done = await ws.accept(number, content, base=base)
    said = f"Accepted. {done.path} is at version {done.version}."
    print_json(_plain(done)) if as_json else say(said)


@workspace.command()
@options.workspace
@id_argument
@click.option("--reason", required=True, help="What to tell its author.")
@on_workspace()
async def reject(ws: "Workspace", number: int, reason: str, as_json: bool) -> None:
    """Reject a proposal."""
    done = await ws.reject(number, reason=reason)
    print_json(_plain(done)) if as_json else say(f"Rejected. {done.path} is unchanged.")


async def _list_workspaces(store: "Store", tenant: str, *, as_json: bool, **_: object) -> None:
    names = await store.workspaces(tenant=tenant)
    print_json(names) if as_json else say("\n".join(names) or _NONE)


def _print_revisions(found: "list[Revision]", as_json: bool) -> None:
    if as_json:
        print_json(list(map(_plain, found)))
        return
    rows = [
        [r.path, str(r.version), f"{r.size:,}", r.action, r.actor, local_time(r.at)] for r in found
    ]
    print_table(["PATH", "VERSION", "BYTES", "CHANGE", "BY", "AT"], rows)


def _print_transfer(verb: str, report: dict[str, list[str]], as_json: bool) -> None:
    if as_json:
        print_json(report)
        return
    for path in report["skipped"]:
        complain(f"Skipped {path}")
    say(f"{verb}: {len(report['written']):,} written, {len(report['unchanged']):,} unchanged.")


def _plain(record: "Revision | Proposal") -> dict[str, Any]:
    return {**vars(record), "at": iso_time(record.at)}
