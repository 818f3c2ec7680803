"""`backstay cost`."""

from datetime import datetime
from typing import get_args

import click

from backstay.cli.commands import options
from backstay.cli.commands.runs import SHOWN_SUBAGENTS
from backstay.cli.exits import UsageError
from backstay.cli.terminal.output import format_spend, print_json, print_table, say, spend_fields
from backstay.core.days import Days
from backstay.core.money import Spend, format_usd
from backstay.store import SqlStore, ledger
from backstay.store.database import Transaction

_SHOWN = 10
_DAY = click.DateTime(["%Y-%m-%d"])


@click.command()
@click.option("--by", type=click.Choice(get_args(ledger.Grouping)), help="One grouping, in full.")
@click.option("--since", metavar="YYYY-MM-DD", type=_DAY, help="From this UTC day on.")
@click.option("--until", metavar="YYYY-MM-DD", type=_DAY, help="Up to and including this UTC day.")
@click.option(
    "--release", is_flag=True, help="Count what is unconfirmed as not spent, and free it."
)
@click.option("--run", "run_id", metavar="ID", help="Release only what this run holds.")
@options.store_and_json
def cost(
    by: ledger.Grouping | None,
    since: datetime | None,
    until: datetime | None,
    release: bool,
    run_id: str | None,
    store: SqlStore,
    as_json: bool,
) -> None:
    """Show what was spent, by run (the dearest first), model and day."""
    if (run_id is not None and not release) or (release and (by or since or until)):
        raise UsageError("--release goes with --run, and not with --by, --since or --until.")
    if release:
        usd = store.write_sync(ledger.release, run_id)
        idle = "Nothing is held, but for requests that may be in flight."
        said = f"Released {format_usd(usd)}." if usd else idle
        print_json({"released_usd": usd}) if as_json else say(said)
        return
    days = Days.between(since.date() if since else None, until.date() if until else None)
    groupings: list[ledger.Grouping] = [by] if by else ["run", "model", "day"]
    tables = store.read_sync(
        lambda tx: {name: ledger.totals(tx, name, days=days) for name in groupings}
    )
    total = Spend.total(tables[groupings[-1]].values())
    roots = list(tables.get("run", ()))[: None if by or as_json else _SHOWN]
    inside = store.read_sync(lambda tx: {root: _subagents(tx, root, days) for root in roots})
    if as_json:
        listed = {
            f"by_{name}": [{name: key, **spend_fields(spend)} for key, spend in table.items()]
            for name, table in tables.items()
        }
        for run in listed.get("by_run", ()):
            run["subagents"] = [
                {"run": k, **spend_fields(v)} for k, v in inside[run["run"]].items()
            ]
        print_json({"total": spend_fields(total), **listed})
        return
    if not total.requests:
        say("Nothing was spent.")
        return
    for name, table in tables.items():
        rows, shown = [], list(table)[: None if by else _SHOWN]
        for key in shown:
            rows.append(_row(key or "(none)", table[key]))
            children = list(inside[key].items()) if name == "run" else []
            if len(children) > SHOWN_SUBAGENTS and not by:
                children = [(f"{len(children):,} sub-agents", Spend.total(inside[key].values()))]
            rows += [_row(f"  {child}", spend) for child, spend in children]
        print_table([name.upper(), "REQUESTS", "INPUT", "CACHED", "OUTPUT", "COST"], rows)
        say(f"({len(table) - len(shown):,} more: --by {name})\n" if len(shown) < len(table) else "")
    say(f"Total: {format_spend(total)}")
    if total.unconfirmed_usd:
        say(
            "What is unconfirmed is held for requests that are in flight or never came back. "
            "If the provider did not bill those, --release frees it."
        )


def _subagents(tx: Transaction, root: str, days: Days) -> dict[str, Spend]:
    spent = ledger.of_run(tx, root, root, "run", days=days)
    return {run: spend for run, spend in spent.items() if run != root}


def _row(name: str, spend: Spend) -> list[str]:
    counts = (spend.requests, spend.input_tokens, spend.cache_read_tokens, spend.output_tokens)
    return [name, *(f"{count:,}" for count in counts), format_spend(spend)]
