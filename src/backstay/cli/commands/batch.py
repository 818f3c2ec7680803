"""`backstay batch`."""

import sys
from typing import Any

import click

from backstay.cli import exits
from backstay.cli.commands import launch_options, options
from backstay.cli.launches import Launch
from backstay.cli.terminal.output import complain
from backstay.core import limits
from backstay.store import SqlStore


@click.command()
@click.argument("file")
@click.option("--prompt", metavar="TEXT", required=True, help="With {column} for a row's cell.")
@click.option("--out", metavar="FILE", required=True, help="The results: .csv, or JSON Lines.")
@click.option("--id", metavar="ID", required=True, help="Names it. The same id again resumes it.")
@click.option("--model", "-m", metavar="PROVIDER:NAME", help="The default depends on your keys.")
@launch_options.agent_options
@click.option("--budget", metavar="USD", help="A hard cap on all rows together.")
@launch_options.price_option
@options.number("--concurrency", 1, 10**4, None, f"Rows at once. By default {limits.BATCH_RUNS}.")
@options.number("--rate", 1, 10**7, None, "The most requests to the model in a minute.")
@click.option("--batch-api", is_flag=True, help="Half the price, and up to a day's wait.")
@click.option("--retry-failed", is_flag=True, help="Go on with the rows that failed, too.")
@click.option("--overwrite", is_flag=True, help="Replace an output that it did not write.")
@click.option("--notify", metavar="URL", multiple=True, help="Tell this URL when the batch ends.")
@options.store_or_new
@options.as_json
def batch(file: str, store: str | None, as_json: bool, **given: Any) -> None:
    """Run an agent on each row of a CSV or JSON Lines file.

    \b
      backstay batch reviews.csv --prompt "Happy or not? {text}" --out moods.csv --id moods

    Kill it and start it again, and only the unfinished rows run. For FILE, - is the pipe.
    """
    of_agent = {name: given.pop(name) for name in ("model", "agent", "spec", "budget", "price")}
    launch = launch_options.LaunchOptions(**of_agent).applied_to(Launch(task="", folder="."))
    try:
        from backstay.cli.driving.batches import execute

        rows = "/dev/stdin" if file == "-" else file
        sys.exit(execute(launch, rows, SqlStore(store), given, as_json=as_json))
    except KeyboardInterrupt:
        complain("Interrupted.")
        sys.exit(exits.by_signal())
