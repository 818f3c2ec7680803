"""`--detach`: leaving a run to its keeper."""

from dataclasses import replace
from decimal import Decimal

from backstay.cli import background, exits
from backstay.cli.driving.agents import PreparedLaunch
from backstay.cli.driving.permissions import adopt
from backstay.cli.exits import UsageError
from backstay.cli.terminal import advice
from backstay.cli.terminal.output import complain, print_json, say
from backstay.cli.terminal.reporter import Reporter
from backstay.core import limits
from backstay.core.errors import RunBusy
from backstay.core.money import format_usd
from backstay.store import ledger, runs
from backstay.store.database import Transaction


def require_price(prepared: PreparedLaunch) -> None:
    if not prepared.has_price:
        raise UsageError(
            f"A detached run has a budget, and the price of {prepared.model.model_name} is not "
            "known. Give it with --price IN,OUT in USD per million tokens; 0,0 if it is free."
        )


def detach(prepared: PreparedLaunch, reporter: Reporter) -> int:
    store, run_id, launch = reporter.store, reporter.run_id, prepared.launch
    budget = (store.read_sync(ledger.run_usd, run_id) or Decimal(0)) + limits.DETACHED_USD
    if not prepared.has_budget:
        launch = replace(launch, budget=str(budget))

    def hand_over(tx: Transaction) -> None:
        run = runs.lock(tx, run_id)
        if run.status == "running":
            raise RunBusy(f"Run {run_id!r} is running already.")
        if not run.title:
            runs.set_task(tx, run_id, launch.task)
        adopt(tx, run_id, launch)

    store.write_sync(hand_over)
    background.start_keeper(store, run_id, "keep")
    if reporter.as_json:
        print_json({"id": run_id, "status": "detached", "budget": launch.budget})
    else:
        say(run_id)
    if not prepared.has_budget:
        complain(f"It has no --budget, so it stops at {format_usd(budget)}.")
    complain(f"To watch it: {advice.command('show', run_id, store, '--follow')}")
    return exits.DONE
