"""`backstay prune` and `backstay backup`."""

import shlex
from pathlib import Path

import click

from backstay.cli.commands import options
from backstay.cli.exits import UsageError
from backstay.cli.terminal.output import complain, print_json, say
from backstay.core.text import counted
from backstay.store import SqlStore, pruning
from backstay.workspace import worktrees

_DAY_SECONDS = 86_400


@click.command()
@options.number("--days", 0, 100_000, 30, "Remove runs that have not changed for this long.")
@click.option("--unfinished", is_flag=True, help="Also those that could still be resumed.")
@click.option("--dry-run", is_flag=True, help="List them, and remove nothing.")
@options.store_and_json
def prune(days: int, unfinished: bool, dry_run: bool, store: SqlStore, as_json: bool) -> None:
    """Remove old finished runs, and free their space. Spending and workspaces are kept."""
    age, unsettled = days * _DAY_SECONDS, store.read_sync(worktrees.by_run)
    if dry_run:
        found = store.read_sync(pruning.old_runs, age, unfinished=unfinished)
    else:
        found = pruning.prune(store, age, unfinished=unfinished)
    for run_id in sorted(unsettled.keys() & found):  # it may hold the only copy of their work
        tree = unsettled[run_id]
        removal = shlex.join(["git", "-C", tree.repository, "worktree", "remove", "-f", tree.top])
        complain(f"The worktree and branch of run {run_id} stay. To remove the first: {removal}")
    if as_json:
        print_json({"runs": found, "removed": not dry_run})
    elif not found:
        kind = "run that has ended" if unfinished else "finished run"
        say(f"Nothing to remove: no {kind} is over {counted(days, 'day')} old.")
    elif dry_run:
        say("\n".join([*found, f"Would remove {counted(len(found), 'run')}."]))
    else:
        say(f"Removed {counted(len(found), 'run')}.")


@click.command()
@click.argument("file", type=Path)
@options.store
def backup(file: Path, store: SqlStore) -> None:
    """Copy a SQLite store to a new FILE. Runs may go on meanwhile."""
    if file.exists():
        raise UsageError(f"{file} exists already, and a backup replaces nothing.")
    if not file.expanduser().parent.is_dir():
        raise UsageError(f"There is no folder {file.parent} to put the backup in.")
    store.backup(file)
    say(f"Saved. To use the copy: --store {file}")
