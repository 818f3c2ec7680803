"""Driving one attempt of a run until it ends or is interrupted, or detaching the run."""

import asyncio
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal

from pydantic_ai.messages import ModelMessage

from backstay.capabilities.durable.starts import Start
from backstay.cli import background, exits, launches
from backstay.cli.driving import agents
from backstay.cli.driving.permissions import adopt
from backstay.cli.exits import UsageError
from backstay.cli.launches import CHAT_ACCOUNT, Launch
from backstay.cli.terminal import advice
from backstay.cli.terminal.approval_prompt import ApprovalPrompt
from backstay.cli.terminal.output import complain, print_json, say
from backstay.cli.terminal.progress import Progress
from backstay.cli.terminal.reporter import Exit, Reporter
from backstay.core import limits
from backstay.core.errors import RunBusy, Unverified
from backstay.core.money import format_usd
from backstay.core.requests import RunPaused
from backstay.runner.drive import Outcome, drive
from backstay.runner.notifier import Target
from backstay.runtime import endings
from backstay.runtime.drain import Drain
from backstay.store import branching, ledger, notifications, runs, schedule
from backstay.store.database import Transaction

DRAINING = "Letting the requests in flight land. Ctrl-C again ends at once."


def execute(launch: Launch, reporter: Reporter, *, verbose: bool, ticket: str | None = None) -> int:
    """Make an attempt, or detach the run, and return the exit code. A worker gives a `ticket`."""
    store, run_id, prompt = reporter.store, reporter.run_id, ApprovalPrompt()
    targets = list(map(Target.of, launch.notify))
    prepared = agents.prepare(launch, store, prompt)
    if launch.detach and not ticket:
        _require_price(prepared)  # first, so that a refusal leaves no run or worktree behind
    store.write_sync(launches.register, run_id, prepared.launch)
    prepared.spec = replace(prepared.spec, ticket=ticket)
    for target in targets:
        own = launches.driver(), target.sealed()
        store.write_sync(notifications.subscribe, notifications.run_topic(run_id), target.id, *own)
    was_done = store.read_sync(runs.get, run_id).status == "done"
    if launch.detach and not (ticket or was_done):
        return _detach(prepared, reporter)
    on_terminal = sys.stdout.isatty() and not reporter.as_json
    progress = Progress(run_id, live=on_terminal) if on_terminal or verbose else None
    if progress:
        prompt.suspend_output = progress.suspended
        progress.note(f"Run {run_id}")
    signals: list[int] = []
    try:
        outcome = asyncio.run(attempt(prepared, run_id, progress, signals))
    except KeyboardInterrupt:
        outcome = Outcome(endings.INTERRUPTED, [])
    if not ticket:
        background.await_notifications(store, run_id)
    if outcome.error and outcome.ending.cause in ("taken", "refused"):
        if isinstance(outcome.error, RunBusy):
            outcome.error.add_note(f"To end that: {advice.command('stop', run_id, store)}")
        raise outcome.error  # the attempt never had the run, so it has no ending to report
    if outcome.ending.cause != "done":
        return reporter.ended(exit_for(outcome, signals))
    if was_done:
        complain(f"Run {run_id} was done already. To do the task anew, give another --id.")
    elif progress:
        progress.note(reporter.summary())
    return reporter.done(already_shown=progress is not None and progress.showed_answer)


def _require_price(prepared: agents.PreparedLaunch) -> None:
    if not prepared.has_price:
        raise UsageError(
            f"A detached run has a budget, and the price of {prepared.model.model_name} is not "
            "known. Give it with --price IN,OUT in USD per million tokens; 0,0 if it is free."
        )


def _detach(prepared: agents.PreparedLaunch, reporter: Reporter) -> int:
    """Leave the run to a dedicated worker. One that has no budget gets a default."""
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
    background.start_dedicated_worker(store, run_id, drives=True)
    if reporter.as_json:
        print_json({"id": run_id, "status": "detached", "budget": launch.budget})
    else:
        say(run_id)
    if not prepared.has_budget:
        complain(f"It has no --budget, so it stops at {format_usd(budget)}.")
    complain(f"To watch it: {advice.command('show', run_id, store, '--follow')}")
    return exits.DONE


def exit_for(outcome: Outcome, signals: list[int]) -> Exit:
    """An outcome in the command's terms: its exit code, and the option that lets the run go on."""
    status, way_on, reason = outcome.ending.status, outcome.ending.way_on, outcome.reason
    if status == "interrupted":
        return Exit(status, "Interrupted.", exits.by_signal(*signals[:1]))
    if way_on == "price":  # the error's own advice is for Python
        how = "Give USD per million tokens of input and of output, as in --price 3,15."
        reason = f"{reason.partition(' Declare')[0]} {how}"
        return Exit(status, reason, exits.USAGE, "--price IN,OUT")
    if isinstance(outcome.error, Unverified):
        return Exit(status, reason, exits.UNVERIFIED, "--verify COMMAND" * outcome.error.is_broken)
    account = getattr(outcome.error, "account", None) or CHAT_ACCOUNT
    needs = {"budget": "--budget MORE" * account.startswith(CHAT_ACCOUNT), "hint": '"a hint"'}
    if isinstance(paused := outcome.error, RunPaused):
        needs["answer"] = "--detach" * any(not it.is_for_people for it in paused.requests)
    return Exit(status, reason, exits.of_status(status), needs.get(str(way_on), ""))


async def attempt(
    prepared: agents.PreparedLaunch,
    run_id: str,
    progress: Progress | None,
    signals: list[int],
    history: Sequence[ModelMessage] | None = None,
) -> Outcome:
    """Run until the end, or until a signal, which is added to `signals`."""
    launch, follow = prepared.launch, progress.follow if progress else None
    store, ticket = prepared.spec.store, prepared.spec.ticket
    conversation = launch.chat
    if branch := await store.read(branching.of, run_id):  # a fork or a follow-up
        start = await store.read(schedule.start_of, run_id)
        history = Start.read(start, prepared.masker).history if start else None
        conversation = branch.conversation

    async def on_start() -> None:
        # Only with the lease: a refused attempt must not change what the run may do.
        await store.write(adopt, run_id, launch)
        if not ticket and await store.read(
            notifications.has_own_targets, run_id, launches.driver()
        ):
            background.start_dedicated_worker(store, run_id, drives=False)

    spec = replace(
        prepared.spec,
        run_id=run_id,
        prompt=launch.task,
        history=history,
        conversation_id=conversation,
        on_start=on_start,
        on_event=follow,
        on_subagent_event=follow,
        on_report=progress.show_report if progress else None,
    )
    with _cancelled_by_signals(signals, patient=not launch.chat, hands_over=bool(ticket)) as drain:
        try:
            if progress:
                progress.start()
            return await drive(spec, drain)
        finally:
            if progress:
                progress.close()


@contextmanager
def _cancelled_by_signals(
    signals: list[int], *, patient: bool, hands_over: bool
) -> Iterator[Drain]:
    """Cancel the task on a signal, after the requests in flight. Ctrl-C waits only if `patient`.

    Under a worker the attempt `hands_over`: tool calls in flight may finish too.
    """
    task, loop, drain = asyncio.current_task(), asyncio.get_running_loop(), Drain()
    assert task is not None
    ends: list[asyncio.Task[None]] = []

    async def end(number: int) -> None:
        waits = drain.requests and (patient or number != signal.SIGINT)
        if waits and sys.stderr.isatty():
            complain(DRAINING)
        seconds = limits.HANDOVER_SECONDS if hands_over else limits.DRAIN_SECONDS * bool(waits)
        await drain.close(seconds, with_calls=hands_over)
        task.cancel()

    def stop(number: int) -> None:
        if not signals:
            ends.append(loop.create_task(end(number)))
        signals.append(number)
        # A second one ends the process at once. Not so under a worker, which passes on a SIGTERM
        # that systemd has sent to both.
        if not hands_over:
            signal.signal(number, signal.SIG_DFL)

    heard = stop_signals()
    for number in heard:
        loop.add_signal_handler(number, stop, number)
    try:
        yield drain
    finally:
        for each in ends:
            each.cancel()
        for number in heard:
            loop.remove_signal_handler(number)


def stop_signals() -> list[signal.Signals]:
    """The signals that end a command, apart from any that it is to ignore, as under nohup."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
