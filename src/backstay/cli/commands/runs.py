"""`backstay runs`."""

from dataclasses import asdict
from decimal import Decimal
from typing import Any, get_args

import click

from backstay.cli.commands import options
from backstay.cli.terminal.output import iso_time, local_time, print_json, print_table, say
from backstay.core.money import format_usd
from backstay.core.text import one_line
from backstay.store import SqlStore, overview
from backstay.store.checks import Check
from backstay.store.database import Transaction
from backstay.store.runs import RunRow, Status, descendants, recent

SHOWN_SUBAGENTS = 5

Family = list[tuple[RunRow, overview.Listed]]
"""A run, and then its sub-agents. Each one's cost includes that of its own sub-agents."""


@click.command()
@options.number("--limit", 1, 10**9, 20, "How many.")
@click.option(
    "--status",
    metavar="STATUS",
    type=click.Choice(get_args(Status)),
    help=f"Only those that are one of: {', '.join(get_args(Status))}.",
)
@options.store_and_json
def runs(limit: int, status: Status | None, store: SqlStore, as_json: bool) -> None:
    """List runs, newest first."""
    found = store.read_sync(_families, limit, status)
    if as_json:
        print_json(
            [
                _with_cost(*head) | {"subagents": [_with_cost(*child) for child in children]}
                for head, *children in found
            ]
        )
    elif found:
        rows = [row for family in found for row in _rows(family)]
        print_table(["ID", "STATUS", "STEPS", "COST", "STARTED", "TASK"], rows)
    elif status:
        say(f"No run is {status}.")
    else:
        say('No runs yet. Start one with: backstay run "your task"')


def run_fields(run: RunRow, check: Check | None) -> dict[str, Any]:
    fields = asdict(run) | {"check": check and asdict(check)}
    times = {"created_at": iso_time(run.created_at), "updated_at": iso_time(run.updated_at)}
    return {"id": run.id, "task": fields.pop("title"), **fields, **times}


def _families(tx: Transaction, limit: int, status: Status | None) -> list[Family]:
    return [
        [
            (each, listed)
            for each in (run, *descendants(tx, run.id))
            if (listed := overview.one(tx, each.tenant, each.id))
        ]
        for run in recent(tx, limit, status=status)
    ]


def _with_cost(run: RunRow, listed: overview.Listed) -> dict[str, Any]:
    cost = {"usd": listed.usd, "unconfirmed_usd": listed.unconfirmed_usd}
    return run_fields(run, listed.check) | cost


def _cost(run: overview.Listed) -> str:
    if run.usd is None:
        return "unknown" if run.steps and run.attempts else "-"  # a new fork has steps too
    spent, held = (format_usd(Decimal(str(usd))) for usd in (run.usd, run.unconfirmed_usd))
    return f"{spent} + {held} unconfirmed" if run.unconfirmed_usd else spent


def _rows(family: Family) -> list[list[str]]:
    rows = [
        [
            "  " * bool(run.parent) + run.id,
            run.status + ", checked" * bool(run.status == "done" and it.check and it.check.passed),
            str(run.steps),
            _cost(it),
            local_time(run.created_at),
            one_line(run.title, 50),
        ]
        for run, it in family[: 1 + SHOWN_SUBAGENTS]
    ]
    if more := len(family) - len(rows):
        rows.append([f"  ({more:,} more)", *[""] * 5])
    return rows
