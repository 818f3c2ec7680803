"""Graceful shutdown: requests in flight may finish and be recorded, and nothing new begins."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any


class Drain:
    """Counts the requests and calls in flight, in a run and in the runs inside it."""

    def __init__(self) -> None:
        self.is_closed = False
        self.requests = 0
        self.calls: set[asyncio.Task[Any]] = set()
        """The running calls of tools that must not be repeated."""

    async def close(self, seconds: float, *, with_calls: bool = False) -> None:
        """Let nothing more begin, and wait for what is in flight. Cancel the run next."""
        self.is_closed, deadline = True, time.monotonic() + seconds
        while (self.requests or (with_calls and self.calls)) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def admit(self) -> None:
        """Call this before new work. Once the drain is closed, it waits for the cancellation."""
        if self.is_closed:
            await cancellation()

    @asynccontextmanager
    async def in_flight(self) -> AsyncIterator[None]:
        """Count a model request, and the recording of its response."""
        await self.admit()
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1


async def cancellation() -> None:
    """Wait until this task is cancelled. If a hook has swallowed that already, raise it again."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError
    await asyncio.Future()
