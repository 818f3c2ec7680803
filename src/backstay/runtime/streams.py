"""Streams that stand in for a provider's own, and asking a model again from inside one."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic_ai.messages import (
    ModelRequestAttempt,
    ModelResponse,
    ModelResponseRejectedEvent,
    ModelResponseStreamEvent,
)
from pydantic_ai.models import StreamedResponse
from pydantic_ai.usage import RequestUsage

from backstay.runtime.model_layer import OpenStream
from backstay.runtime.side_requests import JOURNAL, opened

ShouldRetry = Callable[[Exception], Awaitable[bool]]


class StreamProxy(StreamedResponse):
    """Passes on another stream. A subclass decides which events come through, and when."""

    def __init__(self, source: StreamedResponse) -> None:
        super().__init__(source.model_request_parameters)
        self.canonical_system = source.canonical_system
        self.source = source

    def __aiter__(self) -> AsyncIterator[ModelResponseStreamEvent]:
        # The source has added the events for the end of a part and for the final result.
        self._event_iterator = self._event_iterator or self._get_event_iterator()
        return self._event_iterator

    def get(self) -> ModelResponse:
        return self.source.get()

    async def close_stream(self) -> None:
        await self.source.cancel()

    @property
    def usage(self) -> RequestUsage:
        return self.source.usage

    @property
    def model_name(self) -> str:
        return self.source.model_name

    @property
    def provider_name(self) -> str | None:
        return self.source.provider_name

    @property
    def provider_url(self) -> str | None:
        return self.source.provider_url

    @property
    def timestamp(self) -> datetime:
        return self.source.timestamp


async def retried(
    send: Callable[[], Awaitable[ModelResponse]], should_retry: ShouldRetry
) -> ModelResponse:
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

        async def reopen() -> StreamedResponse:
            while True:
                try:
                    return await stack.enter_async_context(opened(open_stream(), JOURNAL))
                except Exception as error:
                    if not await should_retry(error):
                        raise

        yield RestartingStream(await reopen(), reopen, stack, should_retry, step)


@dataclass(repr=False, kw_only=True)
class _Rejected(ModelResponseRejectedEvent):
    origin: object = None
    """pydantic-ai sets this on each event that comes from a model's stream."""


class RestartingStream(StreamProxy):
    """After a failure it sends `ModelResponseRejectedEvent`, then the events of a new response."""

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

    async def _get_event_iterator(self) -> AsyncIterator[Any]:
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
        return _Rejected(
            response=self.source.get(), reason=reason, run_step=self._step, attempt=attempt
        )
