"""Retrying a model request, also after its stream has begun."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from pydantic_ai.messages import ModelRequestAttempt
from pydantic_ai.models import StreamedResponse

from backstay.runtime.model_layer import OpenStream
from backstay.runtime.side_requests import JOURNAL, opened
from backstay.runtime.upstream import RejectedEvent, StreamProxy

T = TypeVar("T")
ShouldRetry = Callable[[Exception], Awaitable[bool]]


async def retried(send: Callable[[], Awaitable[T]], should_retry: ShouldRetry) -> T:
    """Send a request until it succeeds, or `should_retry` gives up on its error."""
    while True:
        try:
            return await send()
        except Exception as error:
            if not await should_retry(error):
                raise


@asynccontextmanager
async def restarted(
    open_stream: Callable[[], OpenStream], should_retry: ShouldRetry, step: int
) -> AsyncIterator["RestartingStream"]:
    """`retried` for a stream. pydantic-ai itself retries none that has begun to arrive."""
    async with AsyncExitStack() as stack:

        def reopen() -> Awaitable[StreamedResponse]:
            return retried(
                lambda: stack.enter_async_context(opened(open_stream(), JOURNAL)), should_retry
            )

        yield RestartingStream(await reopen(), reopen, stack, should_retry, step)


class RestartingStream(StreamProxy):
    """A stream that after a failure sends a rejection event, then a new response's events."""

    def __init__(
        self,
        source: StreamedResponse,
        reopen: Callable[[], Awaitable[StreamedResponse]],
        stack: AsyncExitStack,
        should_retry: ShouldRetry,
        step: int,
    ) -> None:
        super().__init__(source)
        self._reopen, self._stack, self._should_retry = reopen, stack, should_retry
        self._step = step
        self.has_begun = False

    async def events(self) -> AsyncIterator[Any]:
        attempt = 1
        while True:
            began = time.monotonic()
            try:
                async for event in self.source:
                    self.has_begun = True
                    yield event
                await self._stack.aclose()  # the layers inside judge a response as they close
                return
            except Exception as error:
                failure = error
                await self._stack.__aexit__(type(error), error, error.__traceback__)
                if self.cancelled or not await self._should_retry(error):
                    raise
            if self.has_begun:
                yield self._rejection(failure, attempt, time.monotonic() - began)
            self.source, attempt = await self._reopen(), attempt + 1

    def _rejection(self, error: Exception, attempt: int, seconds: float) -> object:
        duration = timedelta(seconds=seconds)
        reason = ModelRequestAttempt(
            model_name=self.model_name,
            outcome="error",
            error=type(error).__name__,
            timestamp=datetime.now(UTC) - duration,
            duration=duration,
        )
        return RejectedEvent(
            response=self.source.get(), reason=reason, run_step=self._step, attempt=attempt
        )
