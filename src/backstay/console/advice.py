"""How a run that is not done can go on: here, by which worker, or with which command."""

import shlex
import time
from decimal import Decimal
from typing import Any, Literal

from pydantic import BaseModel

from backstay.console.access import Access
from backstay.core.text import well_formed
from backstay.store import launches, run_info, runs, schedule, threads, turn_queue
from backstay.store.database import Transaction
from backstay.store.run_info import RunInfo
from backstay.store.turn_queue import Address

DriverKind = Literal["command", "agent", "chat", "batch"]

# The kind of a driver, by the start of its name in the schedule.
_DRIVERS: dict[str, DriverKind] = {
    "command": "command",
    "agent": "agent",
    turn_queue.DRIVER: "chat",
    "rows": "batch",
}
_NO_WORKER: dict[DriverKind, str] = {
    "command": "No worker for it is alive. Only the user who started it can drive it, on that "
    "machine, with `backstay worker{store}`.",
    "agent": "No worker for the agent `{agent}` is alive. Start one, by giving the agent to "
    "`backstay serve` or `backstay worker`, or run it again from its program.",
    "chat": "No server with the chat's agent is alive. Give it to `backstay serve`.",
    "batch": "Only its batch can drive it, and that is not running. Run the batch again.",
}
_NO_DRIVER = (
    "Only its program can go on with it, by running it again under the same id. For a worker to "
    "do that, give the agent a name."
)
_NEEDED_FIRST = {
    "hint": "It needs a hint, or it ends in the same way.",
    "change": "Something must change first, in its agent or its input, or it ends in the same way.",
}


class WayOn(BaseModel):
    """`cause` is why the last attempt ended, and `needs` what lets the run go on, if recorded.

    `driver` is the kind of worker that can drive it. `is_here` says that this server is one.
    It `goes_on` unasked once it has its answers or `due_at` has come, if it `has_worker`.
    `suggested_usd` is a higher budget. `command` goes on with it from a terminal.
    """

    cause: str | None
    needs: str | None
    driver: DriverKind | None
    is_here: bool
    has_worker: bool
    goes_on: bool
    due_at: float | None
    can_resume: bool
    takes_budget: bool
    takes_price: bool
    suggested_usd: str | None
    advice: str = ""
    command: str | None = None


def store_option(access: Access) -> str:
    """The option that leads to this store. Other tenants are not told where it is."""
    return f" --store {shlex.quote(access.store.name)}" if access.is_operator else ""


def way_on(tx: Transaction, access: Access, run_id: str) -> WayOn:
    """How a top-level run goes on."""
    run, outcome = run_info.get(tx, run_id), runs.detail(tx, run_id, "outcome") or {}
    name, launch = schedule.driver_of(tx, run_id), launches.load(tx, run_id)
    is_overtaken = name == turn_queue.DRIVER and _is_overtaken(tx, run_id)
    driver = None if is_overtaken else _DRIVERS.get(str(name).partition(":")[0])
    # A command in the foreground is woken by answers, but not by the time.
    is_answerable = any(wait.kind != "sleep" for wait in run.waits)
    goes_on = run.due_at is not None or (is_answerable and schedule.is_active(tx, run_id))
    is_parked = not run.waits and (run.due_at or 0) > time.time()
    is_amendable = driver == "command" and name in access.drivers
    # A chat of the command has an account of its own, which `--budget` caps.
    is_own_cap = "budget_usd" in outcome and bool(launch.get("chat") or not outcome["account"])
    doubled = max(2 * Decimal(outcome.get("budget_usd", 0)), Decimal(1))
    way = WayOn(
        cause=outcome.get("cause"),
        needs=outcome.get("way_on"),
        driver=driver,
        is_here=name in access.drivers,
        has_worker=schedule.has_worker(tx, run_id),
        goes_on=goes_on,
        due_at=run.due_at,
        can_resume=bool(driver)
        and run.status not in ("running", "done")
        and (is_parked or not goes_on),
        takes_budget=access.is_operator
        and (is_amendable or (is_own_cap and driver in ("agent", "chat"))),
        takes_price=access.is_operator and is_amendable,
        suggested_usd=f"{doubled:.2f}" if is_own_cap else None,
    )
    if is_overtaken:
        way.advice = "A later turn has gone on in its thread, so write there instead."
    elif run.status != "running":
        said = [
            _who_drives(way, run, bool(launch), store_option(access)),
            _what_it_needs(way, outcome, bool(launch)),
        ]
        way.advice = " ".join(filter(None, said))
        if launch and not way.is_here and not (goes_on and way.has_worker):
            way.command = well_formed(_command(way, run_id, launch.get("chat"), access))
    return way


def _is_overtaken(tx: Transaction, run_id: str) -> bool:
    thread = Address(*schedule.start_of(tx, run_id))
    return threads.runs(tx, *thread.key, limit=1) != [run_id]


def _who_drives(way: WayOn, run: RunInfo, is_launched: bool, store: str) -> str:
    if way.driver is None:
        return "Only a terminal on its machine can go on with it." if is_launched else _NO_DRIVER
    if not way.has_worker:
        return _NO_WORKER[way.driver].format(agent=run.agent, store=store)
    who = "This server" if way.is_here else "A worker that is alive elsewhere"
    if not way.goes_on:
        return f"{who} goes on with it once it is resumed."
    if run.waits:
        is_asked = any(wait.is_for_people for wait in run.waits)
        return f"{who} goes on with it once {'it is answered' if is_asked else 'the wait is over'}."
    return f"{who} tries again later." if way.can_resume else f"{who} is about to go on with it."


def _what_it_needs(way: WayOn, outcome: dict[str, Any], is_launched: bool) -> str:
    if way.goes_on:
        return ""
    if way.needs == "budget" and way.driver == "batch":
        return "It needs a higher budget, which is set where the batch is started."
    if way.needs == "budget" and not way.suggested_usd:
        return (
            f"The cap is that of the account `{outcome['account']}`, which other runs share, so it "
            "can be raised only in the agent's code. Resume the run then, or in the next period."
        )
    if way.needs == "budget" and not way.takes_budget:
        where = "with `--budget`, by its user" if is_launched else "in its agent's code"
        return f"Its budget cannot be raised from here, only {where}."
    if way.needs == "price" and not way.takes_price:
        if is_launched:
            return "Add its model's prices in USD per million tokens, as in `--price 3,15`."
        return "Declare its model's price in the agent's `CostTracking` first."
    return _NEEDED_FIRST.get(str(way.needs), "")


def _command(way: WayOn, run_id: str, chat: str | None, access: Access) -> str:
    options = ["--budget", way.suggested_usd] if way.suggested_usd else []
    options += shlex.split(store_option(access))
    if chat:
        return shlex.join(["backstay", "chat", "--continue", "--id", chat, *options])
    hint = ["Try another way."] * (way.needs == "hint")
    words = [*options, "--", run_id, *hint] if run_id.startswith("-") else [run_id, *hint, *options]
    return shlex.join(["backstay", "resume", *words])
