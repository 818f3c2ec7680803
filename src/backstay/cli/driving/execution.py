"""Driving one attempt of a run, until it ends or is interrupted."""

import asyncio
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic_ai import AgentRunResult
from pydantic_ai.usage import UsageLimits

from backstay.capabilities.durable import SkipOldEvents
from backstay.capabilities.durable.inbox import translate_cancellation
from backstay.capabilities.subagents import SubAgents
from backstay.cli import launch as launches
from backstay.cli.driving import agents, endings
from backstay.cli.exits import WAITING
from backstay.cli.launch import Launch
from backstay.cli.terminal import advice
from backstay.cli.terminal.outcome import Ending, Reporter
from backstay.cli.terminal.output import complain
from backstay.cli.terminal.progress import Progress
from backstay.cli.terminal.prompt import Prompt
from backstay.core import limits
from backstay.core.errors import BackstayError, RunBusy, RunDeposed, UnpricedModel
from backstay.runtime.drain import Drain, current_drain
from backstay.runtime.stack import find
from backstay.store import runs


def execute(launch: Launch, reporter: Reporter, *, verbose: bool) -> int:
    store, run_id, prompt = reporter.store, reporter.run_id, Prompt()
    prepared = agents.prepare(launch, store, prompt)
    store.write_sync(launches.register, run_id, prepared.launch)
    was_done = store.read_sync(runs.get, run_id).status == "done"
    on_terminal = sys.stdout.isatty() and not reporter.as_json
    progress = Progress(run_id, live=on_terminal) if on_terminal or verbose else None
    if progress:
        prompt.hush = progress.hushed
        progress.note(f"Run {run_id}")
    received: list[int] = []
    try:
        with translate_cancellation():
            asyncio.run(attempt(prepared, run_id, progress, received))
    except (asyncio.CancelledError, KeyboardInterrupt):
        return reporter.ended(endings.interrupted(received))
    except RunBusy as error:
        error.add_note(f"To end that: {advice.command('stop', run_id, store)}")
        raise
    except Exception as error:
        if _is_refusal(error):
            raise
        return reporter.ended(endings.of(error))
    if store.read_sync(runs.get, run_id).status == "waiting":  # and its output says for what
        reason = store.read_sync(runs.detail, run_id, "outcome")["error"]
        return reporter.ended(Ending("waiting", reason, WAITING))
    if was_done:
        complain(f"Run {run_id} was done already. To do the task anew, give another --id.")
    elif progress:
        progress.note(reporter.summary())
    return reporter.done(already_shown=progress is not None and progress.showed_answer)


def _is_refusal(error: Exception) -> bool:
    """An attempt that was refused says nothing about how the run stands."""
    is_bad_input = isinstance(error, BackstayError) and isinstance(error, ValueError)
    return isinstance(error, RunDeposed) or (is_bad_input and not isinstance(error, UnpricedModel))


async def attempt(
    prepared: agents.Prepared,
    run_id: str,
    progress: Progress | None,
    received: list[int],
    **options: Any,
) -> AgentRunResult[Any]:
    """Run until the end, or until a signal, which is added to `received`."""
    follow = progress.follow if progress else None
    for subagents in find(prepared.agent.root_capability, SubAgents) if progress else ():
        subagents.event_stream_handler = follow
    options = prepared.options | options
    if progress:  # which shows nothing of recorded steps
        options["capabilities"] = [*options["capabilities"], SkipOldEvents()]
    with _cancelled_by_signals(received, patient=not prepared.launch.chat):
        try:
            if progress:
                progress.start()
            return await prepared.agent.run(
                prepared.launch.task,
                run_id=run_id,
                usage_limits=UsageLimits(request_limit=None),
                event_stream_handler=follow,
                **options,
            )
        finally:
            if progress:
                progress.close()


@contextmanager
def _cancelled_by_signals(received: list[int], *, patient: bool) -> Iterator[None]:
    """Requests in flight are paid for, so they may land first. In a chat, Ctrl-C does not wait."""
    task, loop, drain = asyncio.current_task(), asyncio.get_running_loop(), Drain()
    assert task is not None
    endings: list[asyncio.Task[None]] = []

    async def end(number: int) -> None:
        if not drain.is_idle and (patient or number != signal.SIGINT):
            if sys.stderr.isatty():
                complain("Letting the requests in flight land. Ctrl-C again ends at once.")
            await drain.close(limits.DRAIN_SECONDS)
        task.cancel()

    def stop(number: int) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
        endings.append(loop.create_task(end(number)))

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    heard = [n for n in numbers if signal.getsignal(n) != signal.SIG_IGN]  # not so under nohup
    for number in heard:
        loop.add_signal_handler(number, stop, number)
    token = current_drain.set(drain)
    try:
        yield
    finally:
        current_drain.reset(token)
        for ending in endings:
            ending.cancel()
        for number in heard:
            loop.remove_signal_handler(number)
