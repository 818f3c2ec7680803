"""`backstay prune` and `backstay backup`."""

from pathlib import Path

import click

from backstay.cli.common import json_option, print_json, say, store_option
from backstay.store import Store, pruning

_DAY_SECONDS = 86_400


@click.command()
@click.option(
    "--days",
    type=click.IntRange(0, 100_000),
    default=30,
    show_default=True,
    help="Remove runs that have not changed for this long.",
)
@click.option("--unfinished", is_flag=True, help="Also those that could still be resumed.")
@click.option("--dry-run", is_flag=True, help="List them, and remove nothing.")
@store_option
@json_option
def prune(days: int, unfinished: bool, dry_run: bool, store: str | None, as_json: bool) -> None:
    """Remove old finished runs, and free their space. Spending and workspaces are kept."""
    opened, age = Store(store), days * _DAY_SECONDS
    if dry_run:
        found = opened.read_sync(pruning.old_runs, age, unfinished=unfinished)
    else:
        found = pruning.prune(opened, age, unfinished=unfinished)
    if as_json:
        return print_json({"runs": found, "removed": not dry_run})
    count = f"{len(found):,} run{'s' * (len(found) != 1)}"
    return say("\n".join([*found, f"Would remove {count}."]) if dry_run else f"Removed {count}.")


@click.command()
@click.argument("file", type=Path)
@store_option
def backup(file: Path, store: str | None) -> None:
    """Copy a SQLite store to a new FILE, also while runs are using it."""
    Store(store).backup(file)
    say(f"Saved. To use the copy: --store {file}")
