"""The wrapper that sits directly on a provider's model."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import WrapModelRequestHandler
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
from backstay.runtime import upstream
from backstay.runtime.model_layer import ModelCall, ModelLayer, OpenStream
from backstay.runtime.run import Feature
from backstay.runtime.side_requests import (
    Layer,
    Wrap,
    thinks,
    with_side_layers,
    wrapping_side_requests,
)
from backstay.runtime.streams import StreamProxy

_ARRIVED = "_backstay_arrived"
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


class SideRequestFeature(Feature):
    """A capability whose model wrapper also applies to the side requests of hooks and tools."""

    @contextmanager
    def side_layer(self, ctx: RunContext[Any], layer: Layer, wrap: Wrap) -> Iterator[None]:
        if isinstance(ctx.model, RunModel):  # for a thread that lacks the run's context
            ctx.model._layers.setdefault(layer, wrap)
        with wrapping_side_requests(layer, wrap):
            yield

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: WrapModelRequestHandler,
    ) -> ModelResponse:
        request_context.model = run_model(request_context.model)
        return await handler(request_context)


def arrived_before(error: BaseException) -> ModelResponse | None:
    """As much of a streamed response as had come when this error ended it."""
    return getattr(error, _ARRIVED, None)


class RunModel(ModelLayer):
    """Routes a hook's or tool's own request through the run's masking, budget and journal."""

    def __init__(self, wrapped: Model) -> None:
        super().__init__(wrapped)
        self._watchdog = _Watchdog(wrapped)
        self._layers: dict[Layer, Wrap] = {}

    async def send(self, call: ModelCall) -> ModelResponse:
        return await call.send(with_side_layers(self._watchdog, self._layers))

    def stream(self, call: ModelCall) -> OpenStream:
        return call.stream(with_side_layers(self._watchdog, self._layers))

    async def count_tokens(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> RequestUsage:
        model = with_side_layers(self.wrapped, self._layers)
        return await model.count_tokens(messages, model_settings, model_request_parameters)

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        model = with_side_layers(self.wrapped, self._layers)
        return await model.compact_messages(request_context, instructions=instructions)


class _Watchdog(ModelLayer):
    """Fails a response that stalls or ends early. A server's pings defeat the client's timeout."""

    _stalls = 0
    _doubts = 0
    _gives_finish_reasons = False

    async def send(self, call: ModelCall) -> ModelResponse:
        if upstream.streams_by_itself(self.wrapped, call.settings_on(self)):
            # It would be streamed anyway, but where we could not see it stall or break.
            async with self.stream(call) as stream:
                async for _ in stream:
                    pass
            return stream.get()
        async with self.within(limits.REQUEST_SECONDS):
            return await call.send(self.wrapped)

    @asynccontextmanager
    async def stream(self, call: ModelCall) -> AsyncIterator[StreamedResponse]:
        seconds = self._stall_seconds(call.settings_on(self))
        async with AsyncExitStack() as stack:
            async with self.within(seconds):
                stream = await stack.enter_async_context(call.stream(self.wrapped))
            if isinstance(stream, CompletedStreamedResponse):
                yield stream
                return
            with _noting_what_arrived(stream):
                yield _WatchedStream(stream, self, seconds)

    def _stall_seconds(self, settings: ModelSettings) -> float:
        """How many seconds a stream may send nothing. A model is silent while it thinks."""
        if isinstance(timeout := settings.get("timeout"), int | float):
            return max(timeout, settings.get("first_event_timeout") or 0)
        usual = limits.THINKING_STALL_SECONDS if thinks(self, settings) else limits.STALL_SECONDS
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
