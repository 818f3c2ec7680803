"""Running a batch on a terminal: its agent, its progress bar, and what to do next."""

import asyncio
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from pydantic_ai import Agent
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from backstay.capabilities import specs
from backstay.capabilities.cost import Price
from backstay.capabilities.files import StateBackend
from backstay.cli import exits, launches, providers
from backstay.cli.driving import agents, execution
from backstay.cli.exits import UsageError
from backstay.cli.launches import Launch
from backstay.cli.terminal.output import complain, log_to_terminal, print_json, say
from backstay.core.money import format_usd
from backstay.guards import Redact
from backstay.runner.batch.batch import Batch
from backstay.store import SqlStore, batches
from backstay.store.batches import BatchInfo


def execute(
    launch: Launch, rows: str, store: SqlStore, options: dict[str, Any], *, as_json: bool
) -> int:
    agent = _agent(launch)
    _, model = agents.choose_model(launch, agent)
    has_deps = agent.deps_type not in (object, type(None))
    if has_deps:
        agents.deps_for(agent, StateBackend())  # so that it is refused now, and not for each row
    batch = Batch(
        agent,
        rows,
        store=store,
        model=model,
        budget_usd=launch.budget,
        prices={model.model_name: Price(*launch.price)} if launch.price else {},
        deps=(lambda _: agents.deps_for(agent, StateBackend())) if has_deps else None,
        capabilities=[Redact(providers.keys())],
        **options,
    )
    batch.owner, batch.deps_read_rows = launches.driver(), False
    signals: list[int] = []
    with _progress_bar(batch):
        log_to_terminal(logging.WARNING)
        info = asyncio.run(_run_until_signal(batch, signals))
    if info is None:
        complain("Interrupted. The same command goes on from here.")
        return exits.by_signal(*signals[:1])
    if as_json:
        print_json({**asdict(info), "status": info.status, "out": options["out"]})
    else:
        say(f"{info.summary()} The results are in {options['out']}.")
    for line in _advice(info):
        complain(line)
    return exits.STOPPED if info.halted_by else exits.of_status(info.status)


def _agent(launch: Launch) -> Agent[Any, Any]:
    """The person's own agent, or one with no tools: each row would pay for their descriptions."""
    if launch.agent:
        return agents.import_agent(launch.agent, launch.import_from)
    if launch.spec is None:
        return Agent()
    try:
        spec = specs.load(specs.parse(launch.spec, launch.spec_file), (), None)
        names = specs.with_ours(None)
        return Agent.from_spec(spec, capability_namespace=names, defer_model_check=True)
    except Exception as error:  # templates and each capability have errors of their own
        raise UsageError(f"The spec file is not valid. {error}") from error


async def _run_until_signal(batch: Batch, signals: list[int]) -> BatchInfo | None:
    running, loop = asyncio.create_task(batch.run()), asyncio.get_running_loop()

    def stop(number: int) -> None:
        signals.append(number)
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
        if sys.stderr.isatty():
            complain(execution.DRAINING)
        running.cancel()

    for number in execution.stop_signals():
        loop.add_signal_handler(number, stop, number)
    await asyncio.wait([running])
    return None if running.cancelled() else running.result()


@contextmanager
def _progress_bar(batch: Batch) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    said = TextColumn("{task.description}", markup=False)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), said
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Reading the rows", total=None)

        def show(info: BatchInfo) -> None:
            notable = (*batches.FAILED, "waiting", "parked")
            facts = [f"{n:,} {status}" for status in notable if (n := info.counts[status])]
            spent = None if info.usd is None else info.usd - info.unconfirmed_usd
            text = ", ".join([format_usd(spent), *facts])
            bar.update(task, total=info.rows, completed=info.ended, description=text)

        batch.on_progress = show
        yield


def _advice(info: BatchInfo) -> Iterator[str]:
    if info.halted_by:
        yield info.halted_by
        is_own_budget = repr(batches.account(info.id)) in info.halted_by
        yield "To go on, run it again " + (
            "with a higher --budget." if is_own_budget else "once that is mended."
        )
    if info.counts["waiting"]:
        yield "Some rows wait: `backstay pending` lists why. Answer, and then run it again."
    if info.counts["failed"] or info.counts["unverified"]:
        yield "To try the failed rows again, add --retry-failed."
