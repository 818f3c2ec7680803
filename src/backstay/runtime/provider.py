"""The wrapper that sits directly on a provider's model."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from decimal import Decimal
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import WrapModelRequestHandler
from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelConnectionError,
    ModelHTTPError,
    ModelTimeoutError,
)
from pydantic_ai.messages import (
    FinishReason,
    ModelMessage,
    ModelResponse,
    ModelResponseStreamEvent,
    PartDeltaEvent,
)
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.instrumented import InstrumentedModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from backstay.core import limits
from backstay.runtime import model_errors, upstream
from backstay.runtime.model_layer import ModelCall, ModelLayer, OpenStream, as_stream
from backstay.runtime.models import thinks, wrappers_of
from backstay.runtime.run import Feature
from backstay.runtime.side_requests import (
    Layer,
    Wrap,
    with_side_layers,
    wrapping_side_requests,
)
from backstay.runtime.upstream import StreamProxy

_ARRIVED = "_backstay_arrived"
_DOUBTED_ENDS = 2
_BROKEN_BODY = re.compile(r"Failed to decode response|expected (a )?JSON", re.IGNORECASE)
# Patterns for servers' non-standard finish reasons, which pydantic-ai does not classify.
_UNFINISHED: dict[FinishReason, str] = {
    "error": "error|abort|insufficient|cancel|time_?out|fail|interrupt",
    "content_filter": "sensitive|filter|safety|guardrail|refus|block",
    "length": "length|max_?tokens|limit|window",
}
_NO_PROGRESS = ("part_delta_kind", "tool_call_id", "provider_name")


def run_model(model: Model) -> Model:
    """The model wrapped in `RunModel`, as a run's hooks and tools get it."""
    # pydantic-ai knows an `InstrumentedModel` by its type, and unwraps it when the run begins.
    if isinstance(model, InstrumentedModel):
        return model
    return model if any(isinstance(it, RunModel) for it in wrappers_of(model)) else RunModel(model)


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
    """The part of a streamed response that had arrived when this error ended it."""
    return getattr(error, _ARRIVED, None)


class RunModel(ModelLayer):
    """Routes a hook's or tool's own request through the run's masking, budget and journal."""

    is_per_request = False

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
    """Fails a response that stalls or ends early, and normalises finish reasons.

    This is inside the journal, so a replay sees what the run saw.
    """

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
        try:
            async with self.within(limits.REQUEST_SECONDS):
                response = await call.send(self.wrapped)
        except Exception as error:
            return self.refusal(error)
        response.finish_reason = _finish_reason(response)
        return response

    @asynccontextmanager
    async def stream(self, call: ModelCall) -> AsyncIterator[StreamedResponse]:
        seconds = self._stall_seconds(call.settings_on(self))
        async with AsyncExitStack() as stack:
            try:
                async with self.within(seconds):
                    stream = await stack.enter_async_context(call.stream(self.wrapped))
            except Exception as error:
                stream = as_stream(self.refusal(error), call.parameters)
            if isinstance(stream, CompletedStreamedResponse):
                yield stream
                return
            try:
                yield _WatchedStream(stream, self, seconds)
            except BaseException as error:
                setattr(error, _ARRIVED, stream.get())
                raise

    def refusal(self, error: Exception) -> ModelResponse:
        """Turn a refusal that came as an error into a response, and raise any other error."""
        last = model_errors.last_failure(error)
        if not (isinstance(last, ModelAPIError) and model_errors.is_refusal(last)):
            raise error
        return ModelResponse(
            [],
            usage=RequestUsage(cost=Decimal(0)),
            model_name=last.model_name,
            finish_reason="content_filter",
            provider_details={"refusal": model_errors.provider_message(last)},
        )

    def _stall_seconds(self, settings: ModelSettings) -> float:
        """How many seconds a stream may send nothing. A model is silent while it thinks."""
        if isinstance(timeout := settings.get("timeout"), int | float):
            return max(timeout, settings.get("first_event_timeout") or 0)
        usual = limits.THINKING_STALL_SECONDS if thinks(self, settings) else limits.STALL_SECONDS
        longer: float = min(usual * 2**self._stalls, limits.REQUEST_SECONDS)
        return max(longer, settings.get("first_event_timeout") or 0)

    @asynccontextmanager
    async def within(self, seconds: float, waited: float = 0) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds - waited) as timeout:
                yield
        except ModelAPIError as error:
            is_page = "<html" in f"{error.message} {error.body}".lower()  # as at a wrong address
            is_broken = not isinstance(error, ModelHTTPError) and _BROKEN_BODY.search(error.message)
            if is_page or not is_broken:
                raise
            message = "The response was empty or broke off."
            raise ModelConnectionError(self.model_name, message, phase="read") from error
        except TimeoutError:
            if not timeout.expired():
                raise
            self._stalls += 1
            message = f"The provider sent nothing for {seconds:g} seconds."
            raise ModelTimeoutError(self.model_name, message, phase="read") from None

    def check_end(self, response: ModelResponse) -> None:
        """Raise if the stream ended before the response did, though it was closed cleanly."""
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
    """A stream whose events must each arrive within the watchdog's time limit."""

    def __init__(self, source: StreamedResponse, watchdog: _Watchdog, seconds: float) -> None:
        super().__init__(source)
        self._watchdog, self._seconds = watchdog, seconds
        self._refusal: ModelResponse | None = None

    async def events(self) -> AsyncIterator[ModelResponseStreamEvent]:
        events, waited = aiter(self.source), 0.0
        while True:
            began = time.monotonic()
            try:
                async with self._watchdog.within(self._seconds, waited):
                    event = await anext(events, None)
            except Exception as error:
                self._refusal = self._watchdog.refusal(error)
                return
            if event is None:
                break
            waited = waited + time.monotonic() - began if _is_empty(event) else 0.0
            yield event
        if not self.source.cancelled:
            self._watchdog.check_end(self.source.get())

    def get(self) -> ModelResponse:
        response = self.source.get()
        if self._refusal:
            response.finish_reason, response.state = "content_filter", "complete"
            response.provider_details = self._refusal.provider_details
        response.finish_reason = _finish_reason(response)
        return response


def _is_empty(event: ModelResponseStreamEvent) -> bool:
    fields = vars(event.delta) if isinstance(event, PartDeltaEvent) else {"event": True}
    return not any(value for name, value in fields.items() if name not in _NO_PROGRESS)


def _finish_reason(response: ModelResponse) -> FinishReason | None:
    raw = str((response.provider_details or {}).get("finish_reason")).lower()
    meant = (reason for reason, words in _UNFINISHED.items() if re.search(words, raw))
    return response.finish_reason or next(meant, None)
