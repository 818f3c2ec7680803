"""Running a coroutine from a task, so that a signal can cancel it."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from typing import TypeVar

from airflow.sdk.exceptions import AirflowException

from backstay.core import limits

T = TypeVar("T")


class LoopThread:
    """Runs a coroutine on an event loop in a thread of its own.

    Airflow's timeout is an exception from a signal handler. Raised inside the loop, it could land
    in any callback, and be swallowed there.
    """

    def __init__(self) -> None:
        self._killed = False

    def cancel(self) -> None:
        self._killed = True  # this is a signal handler's work, so it takes no lock

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        outcome: Future[T] = Future()

        async def watched() -> None:
            task = asyncio.ensure_future(work())
            while not task.done() and not self._killed:
                await asyncio.wait([task], timeout=limits.KILL_POLL_SECONDS)
            task.cancel()
            try:
                outcome.set_result(await task)
            except BaseException as error:
                outcome.set_exception(error)

        thread = threading.Thread(
            target=copy_context().run, args=(asyncio.run, watched()), name="backstay", daemon=True
        )
        thread.start()
        try:
            while not outcome.done() and not self._killed:
                thread.join(limits.KILL_POLL_SECONDS)
        finally:
            was_killed, self._killed = not outcome.done(), True
            if was_killed:
                with suppress(TimeoutError):
                    outcome.exception(limits.KILL_SECONDS)
        if was_killed or isinstance(outcome.exception(), asyncio.CancelledError):
            raise AirflowException("The task was told to stop, so its run was cancelled.")
        return outcome.result()
