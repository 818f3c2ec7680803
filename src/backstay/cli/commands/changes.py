"""`backstay diff`, `undo`, `accept` and `discard`: what a run did to its folder."""

import sys
from dataclasses import asdict

import click

from backstay.cli import launch as launches
from backstay.cli.commands import options
from backstay.cli.terminal.output import DIFF_COLOURS, complain, print_json, say
from backstay.core.rejections import Rejected
from backstay.core.text import counted, printable
from backstay.store import SqlStore, folders

_REMARKS = {
    "staged": "These changes are not in the folder yet. Accept or discard them.",
    "undone": "Changes that were undone are shown too.",
    "discarded": "Changes that were discarded are shown too.",
}


@click.command()
@options.optional_run_id
@options.store_and_json
def diff(run_id: str | None, store: SqlStore, as_json: bool) -> None:
    """Show what a run's file tools changed.

    With no ID it is this folder's latest run. Piped, the output is a patch.
    """
    root = store.read_sync(launches.find_run, run_id).root
    found = store.read_sync(folders.diffs, root)
    commands = store.read_sync(folders.commands_run, root)
    if as_json:
        print_json({"id": root, "files": list(map(asdict, found)), "commands": commands})
        return
    text = "".join(each.diff for each in found)
    if sys.stdout.isatty():
        for line in text.split("\n")[:-1]:
            click.secho(printable(line.removesuffix("\r")), fg=DIFF_COLOURS.get(line[:1]))
    else:
        print(text, end="")  # as `patch` needs it
    for state in sorted({each.state for each in found} & _REMARKS.keys()):
        complain(_REMARKS[state])
    if not found:
        complain("The run's file tools changed nothing in a folder.")
    if commands:
        complain(_unrecorded(commands))


@click.command()
@options.run_id
@options.store_and_json
def undo(run_id: str, store: SqlStore, as_json: bool) -> None:
    """Take back what a run's file tools changed. Later edits are kept."""
    from backstay.workspace.folders import undo

    commands = store.read_sync(folders.commands_run, run_id)
    try:
        _report("Took back", undo(store, run_id), as_json, commands=commands)
    except Rejected as error:
        if commands:
            error.add_note(_unrecorded(commands))
        raise
    if commands:
        complain(_unrecorded(commands))


@click.command()
@options.run_id
@options.store_and_json
def accept(run_id: str, store: SqlStore, as_json: bool) -> None:
    """Merge the changes of a `run --review` into its folder."""
    from backstay.workspace.folders import accept

    _report("Merged", accept(store, run_id), as_json)


@click.command()
@options.run_id
@options.store_and_json
def discard(run_id: str, store: SqlStore, as_json: bool) -> None:
    """Drop the changes of a `run --review`."""
    from backstay.workspace.folders import discard

    discard(store, run_id)
    print_json({"changed": []}) if as_json else say("Discarded. The folder is as it was.")


def _report(verb: str, paths: list[str], as_json: bool, **facts: object) -> None:
    if as_json:
        print_json({"changed": paths, **facts})
    elif paths:
        say("\n".join([f"{verb} the changes to:", *(f"  {path}" for path in paths)]))
    else:
        say("The folder was like that already.")


def _unrecorded(commands: int) -> str:
    count = counted(commands, "command")
    return f"The run also executed {count}. What commands do is not recorded or undone."
