"""`backstay cost`."""

from dataclasses import asdict
from datetime import datetime
from typing import Any, get_args

import click

from backstay.cli.common import json_option, print_json, print_table, say, store_option
from backstay.core.money import Spend, format_usd
from backstay.store import Store, ledger

_SHOWN = 10


@click.command()
@click.option("--by", type=click.Choice(get_args(ledger.Grouping)), help="One grouping, in full.")
@click.option("--since", type=click.DateTime(["%Y-%m-%d"]), help="From this UTC day on.")
@store_option
@json_option
def cost(
    by: ledger.Grouping | None, since: datetime | None, store: str | None, as_json: bool
) -> None:
    """Show what was spent, by run, model and day."""
    day = since.date().isoformat() if since else ""
    groupings: list[ledger.Grouping] = [by] if by else ["run", "model", "day"]
    tables = Store(store).read_sync(
        lambda tx: {name: ledger.totals(tx, name, since=day) for name in groupings}
    )
    total = Spend.total(tables[groupings[-1]].values())
    if as_json:
        listed = {
            f"by_{name}": [{name: key, **as_fields(spend)} for key, spend in table.items()]
            for name, table in tables.items()
        }
        print_json({"total": as_fields(total), **listed})
        return
    if not total.requests:
        say("Nothing was spent.")
        return
    for name, table in tables.items():
        rows = [_row(key or "(none)", spend) for key, spend in table.items()]
        shown = rows if by else rows[:_SHOWN]
        print_table([name.upper(), "REQUESTS", "INPUT", "CACHED", "OUTPUT", "COST"], shown)
        say(f"({len(rows) - len(shown):,} more: --by {name})\n" if shown != rows else "")
    say(f"Total: {describe(total)}")


def describe(spend: Spend) -> str:
    text = _amount(spend)
    if spend.unconfirmed_usd:
        text += (
            f", of which {format_usd(spend.unconfirmed_usd)} is reserved for unanswered requests"
        )
    return text


def as_fields(spend: Spend) -> dict[str, Any]:
    fields = {"usd": spend.usd, **asdict(spend)}
    return {k: float(v) if k.endswith("usd") and v is not None else v for k, v in fields.items()}


def _amount(spend: Spend) -> str:
    if spend.usd is None and spend.priced_usd:
        return f"{format_usd(spend.priced_usd)} + unknown"
    return format_usd(spend.usd)


def _row(name: str, spend: Spend) -> list[str]:
    counts = (spend.requests, spend.input_tokens, spend.cache_read_tokens, spend.output_tokens)
    return [name, *(f"{count:,}" for count in counts), _amount(spend)]
