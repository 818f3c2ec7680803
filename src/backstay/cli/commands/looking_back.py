"""`backstay fork`, `compare` and `export`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from backstay.cli import inputs, launches, providers
from backstay.cli.commands import launch_options, options
from backstay.cli.commands.launch_options import LaunchOptions
from backstay.cli.commands.run import execute_and_exit, masked_hint
from backstay.cli.exits import UsageError
from backstay.cli.terminal import step_view
from backstay.cli.terminal.output import complain, print_json, say
from backstay.cli.terminal.reporter import Reporter
from backstay.store import SqlStore, runs, schedule


@click.command()
@options.run_id
@click.argument("hint", required=False)
@click.option("--at", type=int, metavar="N", required=True, help="The last step to share.")
@click.option("--id", "new_id", metavar="NEW", help="Names the new run.")
@click.option(
    "--dir",
    "folder",
    metavar="FOLDER",
    help="A new folder for it. By default, one beside the run's.",
)
@launch_options.agent_options
@launch_options.resume_options
@launch_options.unattended_options
@options.store_and_json
def fork(
    run_id: str,
    hint: str | None,
    at: int,
    new_id: str | None,
    folder: str | None,
    verbose: bool,
    store: SqlStore,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Try again from step N, in a new run and a copy of the files.

    The shared steps cost nothing, and no tool runs again. The model gets HINT as your message.
    """
    from backstay.workspace import forking

    given = LaunchOptions(**chosen)
    store.read_sync(runs.get, run_id)
    if given:
        _check_options(store, run_id, given)
    text, by = masked_hint(hint), inputs.user_name()
    made = forking.fork(store, run_id, at=at, id=new_id, hint=text, by=by, folder=folder)
    place = made.folder or (made.workspace and f"the workspace {made.workspace}")
    said = f"Run {made.id} is a fork of {run_id} at step {at}{f', in {place}' * bool(place)}."
    said = "\n".join([said, *made.caveats])
    if launch := store.read_sync(launches.load, made.id):
        complain(said)
        execute_and_exit(given.applied_to(launch), Reporter(store, made.id, as_json), verbose)
    if as_json:
        print_json(asdict(made))
    else:
        there = ", and its files there" * bool(place)
        say(f"{said}\nTo go on, make the same call with run_id={made.id!r}{there}.")
        if store.read_sync(schedule.driver_of, made.id):
            say(f"Or leave it to a worker, with store.resume({made.id!r}).")


def _check_options(store: SqlStore, run_id: str, given: LaunchOptions) -> None:
    """Refuse a bad option before a run and a folder are made."""
    if not (known := store.read_sync(launches.load, run_id)):
        raise UsageError(f"Run {run_id!r} was started from Python, so its program has the options.")
    launch = given.applied_to(replace(known, folder=known.origin or known.folder, origin=None))

    from backstay.cli.driving import agents
    from backstay.cli.terminal.approval_prompt import ApprovalPrompt

    agents.prepare(launch, store, ApprovalPrompt())


@click.command()
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@options.store_and_json
def compare(first: str, second: str, store: SqlStore, as_json: bool) -> None:
    """Show where two runs part, and how each came out."""
    from backstay.workspace import looking_back

    found = store.read_sync(looking_back.compare, first, second, providers.masker().mask)
    step_view.print_comparison(found, as_json)


@click.command()
@options.optional_run_id
@click.option("--out", metavar="FILE", type=Path, help="Write it here, not to standard output.")
@options.store
def export(run_id: str | None, out: Path | None, store: SqlStore) -> None:
    """Write a run, masked, as JSON Lines, to replay it in a test.

    With no ID it is this folder's latest run.
    """
    from backstay.runner import exports

    found = store.read_sync(launches.find_run, run_id)
    text = store.read_sync(exports.export, found.id, providers.masker())
    if out is None:
        print(text, end="")
        return
    try:
        out.write_text(text, encoding="ascii")
    except OSError as error:
        raise UsageError(f"{out} cannot be written: {error.strerror}") from error
