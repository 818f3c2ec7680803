"""`backstay say` and `backstay stop`."""

import sys
import time

import click

from backstay.cli import common, keys
from backstay.cli.answering import what_next
from backstay.cli.common import actor_option, json_option, print_json, run_id_argument, store_option
from backstay.core import limits
from backstay.store import Store, runs


@click.command()
@run_id_argument
@click.argument("text")
@actor_option
@store_option
@json_option
def say(run_id: str, text: str, actor: str, store: str | None, as_json: bool) -> None:
    """Send a run a message. Its model gets it with the next request."""
    opened = Store(store)
    run = opened.write_sync(runs.send, run_id, keys.mask(text), by=actor)
    if as_json:
        print_json({"id": run_id, "status": run.status})
    elif run.status == "running":
        common.say("Sent. The model gets it with its next request.")
    else:
        common.say("Kept. The model gets it when the run goes on.")
        common.say(what_next(opened, run.root, name_store=bool(store)))


@click.command()
@run_id_argument
@actor_option
@store_option
@json_option
def stop(run_id: str, actor: str, store: str | None, as_json: bool) -> None:
    """Stop a run, wherever it is running, and wait until it has. It can be resumed."""
    opened = Store(store)
    was_running = opened.write_sync(runs.stop, run_id, by=actor)
    deadline = time.monotonic() + limits.STOP_WAIT_SECONDS
    while (run := opened.read_sync(runs.get, run_id)).status == "running":
        if time.monotonic() > deadline:
            break
        time.sleep(0.05)
    if as_json:
        print_json({"id": run_id, "status": run.status, "was_running": was_running})
    elif run.status == "running":
        common.complain(f"Run {run_id} was asked to stop, but is still busy. It stops when it can.")
    elif was_running and run.status != "done":
        common.say(f"Stopped. {what_next(opened, run.root, name_store=bool(store))}")
    else:
        common.say(f"Run {run_id} is not running. Its status is {run.status}.")
    if run.status == "running":
        sys.exit(common.FAILED)
