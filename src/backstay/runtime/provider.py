"""The wrapper that sits directly on a provider's model."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelConnectionError, ModelTimeoutError
from pydantic_ai.messages import ModelMessage, ModelResponse, ModelResponseStreamEvent
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.instrumented import InstrumentedModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from backstay.core import limits
from backstay.runtime.side_requests import thinks, with_side_layers
from backstay.runtime.streams import StreamProxy

_ARRIVED = "_backstay_arrived"
_LONGEST_UNSTREAMED = 21_333  # tokens; Anthropic's client streams a request for more
_DOUBTED_ENDS = 2


def run_model(model: Model) -> Model:
    """The model as a run's hooks and tools get it."""
    # pydantic-ai knows an `InstrumentedModel` by its type, and unwraps it when the run begins.
    inner = model
    while isinstance(inner, WrapperModel) and not isinstance(inner, RunModel):
        inner = inner.wrapped
    return (
        model
        if isinstance(inner, RunModel) or isinstance(model, InstrumentedModel)
        else RunModel(model)
    )


def arrived_before(error: BaseException) -> ModelResponse | None:
    """As much of a streamed response as had come when this error ended it."""
    return getattr(error, _ARRIVED, None)


class RunModel(WrapperModel):
    """Routes a hook's or tool's own request through the run's masking, budget and journal."""

    def __init__(self, wrapped: Model) -> None:
        super().__init__(wrapped)
        self._watchdog = _Watchdog(wrapped)

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        model = with_side_layers(self._watchdog)
        return await model.request(messages, model_settings, model_request_parameters)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        send = with_side_layers(self._watchdog).request_stream
        live = send(messages, model_settings, model_request_parameters, run_context)
        async with live as stream:
            yield stream

    async def count_tokens(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> RequestUsage:
        model = with_side_layers(self.wrapped)
        return await model.count_tokens(messages, model_settings, model_request_parameters)

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        model = with_side_layers(self.wrapped)
        return await model.compact_messages(request_context, instructions=instructions)


class _Watchdog(WrapperModel):
    """Fails a response that stalls or ends early. A server's pings defeat the client's timeout."""

    _stalls = 0
    _doubts = 0
    _gives_finish_reasons = False

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        request = messages, model_settings, model_request_parameters
        settings = {**(self.settings or {}), **(model_settings or {})}
        is_long = (settings.get("max_tokens") or _LONGEST_UNSTREAMED + 1) > _LONGEST_UNSTREAMED  # type: ignore[operator]
        if is_long and type(self.wrapped).__name__ == "AnthropicModel":
            # It would be streamed anyway, but where we could not see it stall or break.
            async with self.request_stream(*request) as stream:
                async for _ in stream:
                    pass
            return stream.get()
        async with self.within(limits.REQUEST_SECONDS):
            return await self.wrapped.request(*request)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        seconds = self._patience(model_settings)
        live = self.wrapped.request_stream(
            messages, model_settings, model_request_parameters, run_context
        )
        async with AsyncExitStack() as stack:
            async with self.within(seconds):
                stream = await stack.enter_async_context(live)
            if isinstance(stream, CompletedStreamedResponse):
                yield stream
                return
            with _noting_what_arrived(stream):
                yield _WatchedStream(stream, self, seconds)

    def _patience(self, given: ModelSettings | None) -> float:
        """How many seconds a stream may send nothing. A model is silent while it thinks."""
        settings: ModelSettings = {**(self.settings or {}), **(given or {})}
        if isinstance(timeout := settings.get("timeout"), int | float):
            return max(timeout, settings.get("first_event_timeout") or 0)
        usual = limits.THINKING_STALL_SECONDS if thinks(self, given) else limits.STALL_SECONDS
        longer: float = min(usual * 2**self._stalls, limits.REQUEST_SECONDS)
        return max(longer, settings.get("first_event_timeout") or 0)

    @asynccontextmanager
    async def within(self, seconds: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds) as timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            self._stalls += 1
            message = f"The provider sent nothing for {seconds:g} seconds."
            raise ModelTimeoutError(self.model_name, message, phase="read") from None

    def check_end(self, response: ModelResponse) -> None:
        """A connection that is closed in good order can still be closed too soon."""
        has_reason = "finish_reason" in (response.provider_details or {})
        self._gives_finish_reasons |= has_reason
        # Chat Completions has no closing event, and a few servers never give a finish reason.
        is_doubtful = self.base_url and not has_reason and response.usage.unmeasured_requests
        self._doubts += bool(is_doubtful)
        if response.state == "incomplete" or (
            is_doubtful and (self._gives_finish_reasons or self._doubts <= _DOUBTED_ENDS)
        ):
            message = "The stream ended before the response did."
            raise ModelConnectionError(self.model_name, message, phase="read")


class _WatchedStream(StreamProxy):
    def __init__(self, source: StreamedResponse, watchdog: _Watchdog, seconds: float) -> None:
        super().__init__(source)
        self._watchdog, self._seconds = watchdog, seconds

    async def _get_event_iterator(self) -> AsyncIterator[ModelResponseStreamEvent]:
        events = aiter(self.source)
        while True:
            async with self._watchdog.within(self._seconds):
                event = await anext(events, None)
            if event is None:
                break
            yield event
        if not self.source.cancelled:
            self._watchdog.check_end(self.source.get())


@contextmanager
def _noting_what_arrived(stream: StreamedResponse) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        setattr(error, _ARRIVED, stream.get())
        raise
