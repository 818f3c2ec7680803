"""`backstay diff`, `undo`, `accept` and `discard`: what a run did to its folder."""

import sys
from dataclasses import asdict

import click

from backstay.cli.common import (
    complain,
    json_option,
    print_json,
    run_id_argument,
    say,
    store_option,
)
from backstay.core.text import printable
from backstay.store import Store, folders, runs

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_REMARKS = {
    "staged": "These changes are not in the folder yet. Accept or discard them.",
    "undone": "Changes that were undone are shown too.",
    "discarded": "Changes that were discarded are shown too.",
}


@click.command()
@run_id_argument
@store_option
@json_option
def diff(run_id: str, store: str | None, as_json: bool) -> None:
    """Show what a run's file tools changed."""
    opened = Store(store)
    root = opened.read_sync(runs.get, run_id).root
    found, commands = (
        opened.read_sync(folders.diffs, root),
        opened.read_sync(folders.commands_run, root),
    )
    if as_json:
        return print_json({"id": root, "files": list(map(asdict, found)), "commands": commands})
    text = "".join(each.diff for each in found)
    if sys.stdout.isatty():
        for line in text.split("\n")[:-1]:
            click.secho(printable(line.removesuffix("\r")), fg=_COLOURS.get(line[:1]))
    else:
        print(text, end="")  # as `patch` needs it
    for state in sorted({each.state for each in found} & _REMARKS.keys()):
        complain(_REMARKS[state])
    if not found:
        complain("The run's file tools changed nothing in a folder.")
    return _mention(commands)


@click.command()
@run_id_argument
@store_option
@json_option
def undo(run_id: str, store: str | None, as_json: bool) -> None:
    """Take back what a run's file tools changed. Later edits are kept."""
    from backstay.workspace.folders import undo

    opened = Store(store)
    commands = opened.read_sync(folders.commands_run, run_id)
    try:
        _report("Took back", undo(opened, run_id), as_json, commands=commands)
    finally:
        _mention(commands)


@click.command()
@run_id_argument
@store_option
@json_option
def accept(run_id: str, store: str | None, as_json: bool) -> None:
    """Merge the changes of a `run --review` into its folder."""
    from backstay.workspace.folders import accept

    _report("Merged", accept(Store(store), run_id), as_json)


@click.command()
@run_id_argument
@store_option
def discard(run_id: str, store: str | None) -> None:
    """Drop the changes of a `run --review`."""
    from backstay.workspace.folders import discard

    discard(Store(store), run_id)
    say("Discarded. The folder is as it was.")


def _report(verb: str, paths: list[str], as_json: bool, **facts: object) -> None:
    if as_json:
        print_json({"changed": paths, **facts})
    elif paths:
        say("\n".join([f"{verb} the changes to:", *(f"  {path}" for path in paths)]))
    else:
        say("The folder was like that already.")


def _mention(commands: int) -> None:
    if commands:
        count = f"{commands} command{'s' * (commands > 1)}"
        complain(f"The run also executed {count}. What commands do is not recorded or undone.")
