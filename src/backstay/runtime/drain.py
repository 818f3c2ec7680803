"""Graceful shutdown: requests in flight may finish and be recorded, and nothing new begins."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Drain:
    """Counts the model requests in flight, in a run and in the runs inside it."""

    def __init__(self) -> None:
        self.is_closed = False
        self.requests = 0

    async def close(self, seconds: float) -> None:
        """Let nothing more begin, and wait for the requests in flight. Cancel the run next."""
        self.is_closed, deadline = True, time.monotonic() + seconds
        while self.requests and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def admit(self) -> None:
        """Call this before new work. Once the drain is closed, it waits for the cancellation."""
        if self.is_closed:
            await asyncio.Future()

    @asynccontextmanager
    async def in_flight(self) -> AsyncIterator[None]:
        """Count a model request, and the recording of its response."""
        await self.admit()
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1
