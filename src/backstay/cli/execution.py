"""Driving one attempt of a run, until it ends or is interrupted."""

import asyncio
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic_ai import AgentRunResult
from pydantic_ai.capabilities import TRANSIENT_MODEL_ERRORS
from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelAuthenticationError,
    ModelConnectionError,
    UsageLimitExceeded,
)
from pydantic_ai.usage import UsageLimits

from backstay.agent.durable import SkipOldEvents
from backstay.agent.durable.steering import naming_stops
from backstay.agent.stack import find
from backstay.agent.subagents import SubAgents
from backstay.cli import agents
from backstay.cli import launch as launches
from backstay.cli.common import FAILED, STOPPED, USAGE
from backstay.cli.launch import Launch
from backstay.cli.outcome import Reporter
from backstay.cli.progress import Progress
from backstay.cli.prompt import Prompt
from backstay.core import limits
from backstay.core.errors import (
    BackstayError,
    BudgetExceeded,
    RunBusy,
    RunDeposed,
    RunStopped,
    StuckLoopError,
    UnpricedModel,
)
from backstay.core.requests import RunPaused
from backstay.core.text import one_line
from backstay.store import runs


def execute(launch: Launch, reporter: Reporter, *, verbose: bool) -> int:
    prompt = Prompt()
    prepared = agents.prepare(launch, reporter.store, prompt)
    reporter.store.write_sync(launches.register, reporter.run_id, prepared.launch)
    on_terminal = sys.stdout.isatty() and not reporter.as_json
    progress = Progress(reporter.run_id, live=on_terminal) if on_terminal or verbose else None
    if progress:
        prompt.hush = progress.hushed
        progress.note(f"Run {reporter.run_id}")
    received: list[int] = []
    try:
        with naming_stops():
            asyncio.run(attempt(prepared, reporter.run_id, progress, received))
    except RunPaused:
        return reporter.waiting()
    except (asyncio.CancelledError, KeyboardInterrupt):
        return reporter.ended("interrupted", "Interrupted.", 128 + (received or [signal.SIGINT])[0])
    except (RunStopped, UsageLimitExceeded) as error:
        return reporter.ended("stopped", str(error), STOPPED, add=_what_it_needs(error))
    except UnpricedModel as error:
        reason = f"{str(error).partition(' Declare')[0]} Give it in USD per million tokens."
        return reporter.ended("failed", reason, USAGE, add="--price IN,OUT")
    except Exception as error:
        if isinstance(error, RunBusy | RunDeposed) or (
            isinstance(error, BackstayError) and isinstance(error, ValueError)
        ):
            raise  # this attempt was refused, which says nothing about how the run stands
        return reporter.ended("failed", explain(error), FAILED)
    if reporter.store.read_sync(runs.get, reporter.run_id).status == "waiting":
        return reporter.waiting()
    if progress:
        progress.sum_up(reporter.store)
    return reporter.done(already_shown=progress is not None and progress.showed_answer)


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
    attempts_left = limits.MODEL_ATTEMPTS
    with _cancelled_by_signals(received):
        while True:
            attempts_left -= 1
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
            except TRANSIENT_MODEL_ERRORS as error:
                # pydantic-ai retries no stream that has begun to arrive. Resuming does just that.
                if not (progress and progress.mid_response and attempts_left):
                    raise
                progress.close()
                progress.note(f"The response broke off ({one_line(str(error), 80)}). Asking again.")
                await asyncio.sleep(1)
            finally:
                if progress:
                    progress.close()


@contextmanager
def _cancelled_by_signals(received: list[int]) -> Iterator[None]:
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert task is not None

    def stop(number: int) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
        task.cancel()

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    heard = [n for n in numbers if signal.getsignal(n) != signal.SIG_IGN]  # not so under nohup
    for number in heard:
        loop.add_signal_handler(number, stop, number)
    try:
        yield
    finally:
        for number in heard:
            loop.remove_signal_handler(number)


def _what_it_needs(stop: Exception) -> str:
    if isinstance(stop, StuckLoopError) or getattr(stop, "stage", None) == "output":
        return '"a hint"'
    return "--budget MORE" if isinstance(stop, BudgetExceeded) else ""


def explain(error: Exception) -> str:
    if isinstance(error, ModelAuthenticationError):
        return (
            f"The provider of {error.model_name} rejected the API key. Check the key that is set."
        )
    if isinstance(error, ModelConnectionError):
        return f"The provider of {error.model_name} cannot be reached: {error}"
    if isinstance(error, ModelAPIError | BackstayError):
        return one_line(str(error), 1_000)
    return f"{type(error).__name__}: {error}"
