"""`backstay diff`, `undo`, `accept` and `discard`: what a run did to its folder."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from backstay.cli import launches
from backstay.cli.commands import options
from backstay.cli.exits import UsageError
from backstay.cli.terminal import advice
from backstay.cli.terminal.output import DIFF_COLOURS, complain, print_json, say
from backstay.core.entries import quoted
from backstay.core.rejections import NotFound, VersionConflict
from backstay.core.text import printable
from backstay.store import SqlStore, folder_log, scans

if TYPE_CHECKING:
    from backstay.workspace.folders import Settled
    from backstay.workspace.restoring import OnClash

_REMARKS = {
    "staged": "These changes are not in the folder yet. Accept or discard them.",
    "undone": "These changes were undone.",
    "discarded": "These changes were discarded.",
}

_paths = click.argument("paths", metavar="[PATH]...", nargs=-1)
_clash_options = options.together(
    click.option("--keep-mine", is_flag=True, help="Skip files whose changes clash with yours."),
    click.option("--force", is_flag=True, help="Overwrite those. `undo --redo` brings yours back."),
)


@click.command()
@options.optional_run_id
@_paths
@options.number("--step", 1, 2**31 - 1, None, "Only the changes of this step.")
@options.store_and_json
def diff(
    run_id: str | None, paths: Sequence[str], step: int | None, store: SqlStore, as_json: bool
) -> None:
    """Show what a run's tools and commands changed.

    With no ID it is this folder's latest run. Piped, the output is a patch.
    """
    root = store.read_sync(launches.find_run, run_id).root
    if store.read_sync(scans.of_run, root, only_open=True):
        from backstay.workspace.recording import catch_up

        catch_up(store, root)
    changes = store.read_sync(folder_log.own_changes, root)
    paths = _located(paths, changes)
    changes = [it for it in changes if step in (None, it.step) and folder_log.is_among(it, paths)]
    standing = [change for change in changes if change.state in ("staged", "written")]
    if standing and not as_json and len(standing) < len(changes):
        complain("Changes that were undone or discarded are left out.")
        changes = standing
    found = store.read_sync(folder_log.diffs_of, changes)
    caveats = store.read_sync(folder_log.caveats, root, changes)
    if as_json:
        commands = store.read_sync(folder_log.commands_run, root)
        files = list(map(asdict, found))
        print_json({"id": root, "files": files, "commands": commands, "caveats": caveats})
        return
    text = "".join(each.header + each.diff for each in found)
    if sys.stdout.isatty():
        for line in text.split("\n")[:-1]:
            click.secho(printable(line.removesuffix("\r")), fg=DIFF_COLOURS.get(line[:1]))
    else:
        print(text, end="")  # as `patch` needs it
    for state in sorted({each.state for each in found} & _REMARKS.keys()):
        complain(_REMARKS[state])
    if not found:
        complain("No change to a folder is on record.")
    for caveat in caveats:
        complain(caveat)


@click.command()
@options.run_id
@_paths
@click.option(
    "--to",
    type=click.IntRange(0),
    default=0,
    metavar="STEP",
    help="Go back to how it was after this step.",
)
@click.option("--redo", "is_redo", is_flag=True, help="Take back the last undo.")
@_clash_options
@options.store_and_json
def undo(
    run_id: str,
    paths: Sequence[str],
    to: int,
    is_redo: bool,
    store: SqlStore,
    as_json: bool,
    **clash: bool,
) -> None:
    """Take back what a run changed, or only each PATH. Your own edits are kept."""
    from backstay.workspace.folders import redo, undo
    from backstay.workspace.recording import catch_up

    if is_redo and (paths or to):
        raise UsageError("--redo takes back the whole of the last undo, so give no PATH or --to.")
    with _clash_policy(**clash) as on_clash:
        if is_redo:
            _report("Brought back", redo(store, run_id, on_clash=on_clash), as_json)
            return
        catch_up(store, run_id)
        paths = _located(paths, store.read_sync(folder_log.log, run_id))
        try:
            settled = undo(store, run_id, to=to, paths=paths, on_clash=on_clash)
        except NotFound as error:
            for caveat in store.read_sync(folder_log.caveats, run_id, []):
                error.add_note(caveat)
            raise
    _report(
        "Took back", settled, as_json, commands=store.read_sync(folder_log.commands_run, run_id)
    )
    if settled and not as_json:
        complain(f"To undo this: {advice.command('undo', run_id, store, '--redo')}")


@click.command()
@options.run_id
@_clash_options
@options.store_and_json
def accept(run_id: str, store: SqlStore, as_json: bool, **clash: bool) -> None:
    """Merge in the changes of a `run --review` or `--worktree`."""
    from backstay.workspace.folders import accept

    with _clash_policy(**clash) as on_clash:
        _report("Merged", accept(store, run_id, on_clash=on_clash), as_json)


@click.command()
@options.run_id
@options.store_and_json
def discard(run_id: str, store: SqlStore, as_json: bool) -> None:
    """Drop the changes of a `run --review` or `--worktree`."""
    from backstay.workspace.folders import discard

    discard(store, run_id)
    print_json({"changed": []}) if as_json else say("Discarded. The folder is as it was.")


def _located(paths: Sequence[str], changes: Sequence[folder_log.LoggedChange]) -> list[str]:
    """Take each path from the current folder if the run changed it there, or else leave it."""

    def located(path: str) -> str:
        folder, name = os.path.split(os.path.abspath(path))
        here = os.path.join(os.path.realpath(folder), name)
        return here if any(folder_log.is_under(change, here) for change in changes) else path

    return list(map(located, paths))


@contextmanager
def _clash_policy(keep_mine: bool, force: bool) -> Iterator["OnClash"]:
    if keep_mine and force:
        raise UsageError("Give --keep-mine or --force, not both.")
    try:
        yield "skip" if keep_mine else "overwrite" if force else "refuse"
    except VersionConflict as error:
        error.add_note("Add --keep-mine to leave those as they are, or --force to overwrite them.")
        raise


def _report(verb: str, settled: "Settled", as_json: bool, **facts: object) -> None:
    if as_json:
        print_json({"changed": list(settled), "caveats": settled.left, **facts})
        return
    if settled:
        say("\n".join([f"{verb} the changes to:", *(f"  {quoted(path)}" for path in settled)]))
    else:
        say("Nothing was changed." if settled.left else "The folder was like that already.")
    for sentence in settled.left:
        complain(sentence)
