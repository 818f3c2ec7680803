"""`backstay say` and `backstay stop`."""

import sys
import time

import click

from backstay.cli import providers
from backstay.cli.commands import options
from backstay.cli.exits import FAILED
from backstay.cli.terminal import advice
from backstay.cli.terminal.output import complain, print_json, say
from backstay.core import limits
from backstay.core.errors import RunFinished
from backstay.store import SqlStore, runs, schedule


@click.command("say")
@options.run_id
@click.argument("text")
@options.actor
@options.store_and_json
def send(run_id: str, text: str, actor: str, store: SqlStore, as_json: bool) -> None:
    """Send a run a message. Its model gets it with the next request."""
    try:
        run = store.write_sync(runs.send, run_id, providers.masker().mask(text), by=actor)
    except RunFinished as error:
        raise RunFinished(f"{error} {advice.how_to_follow_up(run_id, store)}") from None
    if as_json:
        print_json({"id": run_id, "status": run.status})
    elif run.status == "running":
        say("Sent. The model gets it with its next request.")
    else:
        say("Kept. The model gets it when the run goes on.")
        say(advice.how_to_resume(run.root, store))


@click.command()
@options.run_id
@options.actor
@options.store_and_json
def stop(run_id: str, actor: str, store: SqlStore, as_json: bool) -> None:
    """Stop a run, wherever it is running, and wait until it has. It can be resumed."""
    was_running = store.write_sync(schedule.stop, run_id, by=actor)
    deadline = time.monotonic() + limits.STOP_WAIT_SECONDS
    while (run := store.read_sync(runs.get, run_id)).status == "running":
        if time.monotonic() > deadline:
            break
        time.sleep(0.05)
    if as_json:
        print_json({"id": run_id, "status": run.status, "was_running": was_running})
    elif run.status == "running":
        complain(f"Run {run_id} was asked to stop, but is still busy. It stops when it can.")
    elif was_running and run.status != "done":
        say(f"Stopped. {advice.how_to_resume(run.root, store)}")
    else:
        say(f"Run {run_id} is not running. Its status is {run.status}.")
    if run.status == "running":
        sys.exit(FAILED)
