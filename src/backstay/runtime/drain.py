"""Ending gently: what is in flight may finish and be recorded, and nothing new begins."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar

current_drain: ContextVar["Drain | None"] = ContextVar("backstay_drain", default=None)


class Drain:
    """Counts the requests and tool calls in flight, in a run and in its sub-agents."""

    def __init__(self) -> None:
        self.is_closed = False
        self._requests = 0
        self._idle = asyncio.Event()
        self._idle.set()

    @property
    def is_idle(self) -> bool:
        return self._idle.is_set()

    async def close(self, seconds: float) -> None:
        """Let nothing more begin, and wait for the requests in flight. Cancel the run next."""
        self.is_closed = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), seconds)


async def wait_if_draining() -> None:
    """Once the run is being ended, hold new work until it is cancelled."""
    if (drain := current_drain.get()) and drain.is_closed:
        await asyncio.Future()


@asynccontextmanager
async def in_flight() -> AsyncIterator[None]:
    """Around a model request, and the recording of its response."""
    await wait_if_draining()
    drain = current_drain.get() or Drain()
    drain._requests += 1
    drain._idle.clear()
    try:
        yield
    finally:
        drain._requests -= 1
        if not drain._requests:
            drain._idle.set()
