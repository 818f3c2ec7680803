"""`backstay worker` and `backstay signal`."""

import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from backstay.cli import inputs
from backstay.cli.commands import options
from backstay.cli.exits import UsageError
from backstay.cli.terminal import advice
from backstay.cli.terminal.output import complain, log_to_terminal, print_json, say
from backstay.core import limits
from backstay.store import SqlStore, signals

if TYPE_CHECKING:
    from backstay.runner.scheduler import Scheduler


@click.command()
@click.option(
    "--agent",
    "agents",
    metavar="MODULE:NAME",
    multiple=True,
    help="An agent whose runs to drive, or your own Worker. Repeatable.",
)
@options.deps
@options.notify
@options.number("--concurrency", 1, 10**5, None, f"Runs at once, by default {limits.WORKER_RUNS}.")
@options.store_or_new
def worker(agents: Sequence[str], deps: str | None, store: str | None, **settings: Any) -> None:
    """Go on with runs whenever they are due.

    Those are the runs of the given agents, and those that you started with this command on this
    machine. SIGTERM and Ctrl-C let steps finish, and leave the rest to the next worker.
    """
    import asyncio

    built = build(store, list(map(load_agent, agents)), deps and inputs.load(deps), **settings)
    log_to_terminal()
    complain(f"Working on {built.store.name} until Ctrl-C.")
    asyncio.run(built.run())


def build(
    store: SqlStore | str | None, agents: Sequence[Any], deps: Any = None, **settings: Any
) -> "Scheduler":
    """A worker for these agents and for this user's runs of the command."""
    from backstay.cli.background import with_command_driver
    from backstay.runner.notifier import Notifier, Target
    from backstay.runner.scheduler import Scheduler

    settings = {name: value for name, value in settings.items() if value is not None}
    if own := [each for each in agents if isinstance(each, Scheduler)]:
        if len(agents) > 1 or deps or store or any(settings.values()):
            raise UsageError(
                "A Worker has its own agents, deps, store, notify and concurrency. Give it alone."
            )
        return with_command_driver(own[0])
    opened = store if isinstance(store, SqlStore) else _store_for(store, agents)
    if not agents:  # then pydantic-ai need not be loaded
        notifier = Notifier(opened, map(Target.of, settings.pop("notify")))
        return with_command_driver(Scheduler(opened, (), notifier, **settings))
    from backstay.runner.worker import Worker

    return with_command_driver(Worker(opened, agents, deps=deps, **settings))


@click.command()
@click.argument("key")
@click.argument("payload", metavar="[JSON]", default="null")
@click.option("--id", "signal_id", metavar="ID", help="Names the signal, so that it counts once.")
@options.actor
@options.tenant
@options.store_and_json
def signal(
    key: str,
    payload: str,
    signal_id: str | None,
    actor: str,
    tenant: str,
    store: SqlStore,
    as_json: bool,
) -> None:
    """Wake the runs that wait for KEY. If none does, the next one gets it."""
    try:
        value = json.loads(payload)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The payload is not JSON ({error}). Text is written '\"so\"'.") from error
    woken = store.write_sync(signals.send, key, value, by=actor, tenant=tenant, signal_id=signal_id)
    if as_json:
        print_json({"key": key, "runs": woken})
    elif not woken:
        unless = ", unless this --id was sent before" * bool(signal_id)
        say(f"It woke no run. The next one that waits for it gets it{unless}.")
    for run_id in woken if not as_json else ():
        say(f"Woke run {run_id}. {advice.how_to_resume(run_id, store)}")


def load_agent(target: str) -> Any:
    """What `--agent` names: an agent, or a `Worker`."""
    from backstay.cli.driving.agents import import_agent
    from backstay.runner.scheduler import Scheduler

    found = inputs.load(target, os.getcwd())
    return found if isinstance(found, Scheduler) else import_agent(target, os.getcwd())


def _store_for(location: str | None, agents: Sequence[Any]) -> SqlStore:
    """The store that was named, or else the one in which the agents keep their runs."""
    if location or not agents:
        return SqlStore(location)
    from backstay.capabilities.durable import Durable
    from backstay.runtime.run import capabilities_of_type

    engines = (
        it for agent in agents for it in capabilities_of_type(agent.root_capability, Durable)
    )
    stores = {engine.store.name: engine.store for engine in engines}
    if len(stores) > 1:
        raise UsageError("These agents have different stores. Start a worker for each.")
    return next(iter(stores.values()), None) or SqlStore()
