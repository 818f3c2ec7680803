"""What the commands share: options, exit codes and plain output."""

import getpass
import json
import os
import shlex
import sys

import click

from backstay.core.text import printable
from backstay.store import Store

DONE, FAILED, USAGE, WAITING, STOPPED = range(5)

run_id_argument = click.argument("run_id", metavar="ID")
_MAY_CREATE_A_STORE = ("chat", "import", "issue", "mcp", "run", "serve")


def _check_store(ctx: click.Context, option: click.Parameter, location: str | None) -> str | None:
    """A mistyped path must not look like an empty store."""
    is_file = location and "://" not in location and ctx.command.name not in _MAY_CREATE_A_STORE
    if is_file and not os.path.exists(os.path.expanduser(str(location))):
        raise UsageError(f"There is no store at {location}.")
    return location


store_option = click.option(
    "--store",
    callback=_check_store,
    help="A SQLite file or a postgresql:// URL. By default $BACKSTAY_STORE, "
    "or a file in your data folder.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class UsageError(ValueError):
    """The command was given something that it cannot work with."""


def user_name() -> str:
    try:
        return os.environ.get("BACKSTAY_ACTOR") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"user {os.getuid()}"


actor_option = click.option(
    "--actor", default=user_name, help="Who you are. By default $BACKSTAY_ACTOR, or your user name."
)


def say(text: str) -> None:
    print(printable(text), flush=True)


def complain(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def command_for(verb: str, run_id: str, store: Store, *, name_store: bool) -> str:
    """A command about a run, ready to paste."""
    options = ["--store", store.name] if name_store else []
    words = [*options, "--", run_id] if run_id.startswith("-") else [run_id, *options]
    return shlex.join(["backstay", verb, *words])
