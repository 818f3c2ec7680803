"""The base of the wrappers that a model request passes through. `order` lists them."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, NamedTuple

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.batch import BatchRequest, EncodedBatchRequest
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from backstay.core.errors import InvalidConfig
from backstay.runtime import batch_api

OpenStream = AbstractAsyncContextManager[StreamedResponse]


class ModelCall(NamedTuple):
    """The arguments of a request. Only a streamed one has the run's context."""

    messages: list[ModelMessage]
    settings: ModelSettings | None
    parameters: ModelRequestParameters
    ctx: RunContext[Any] | None = None

    @property
    def step(self) -> int:
        return self.ctx.run_step if self.ctx else 0

    async def send(self, model: Model) -> ModelResponse:
        return await model.request(self.messages, self.settings, self.parameters)

    def stream(self, model: Model) -> OpenStream:
        return model.request_stream(*self)

    def settings_on(self, model: Model) -> ModelSettings:
        return {**(model.settings or {}), **(self.settings or {})}


class ModelLayer(WrapperModel):
    """A model wrapper. A subclass overrides `outgoing`, or else both `send` and `stream`."""

    is_per_request = True
    """Whether it is made anew for each request, so that what it wraps may be changed."""

    def __init__(self, wrapped: Model) -> None:
        super().__init__(batch_api.lowered(wrapped))

    async def batch_encode(self, request: BatchRequest) -> EncodedBatchRequest:
        if self.is_per_request:
            raise InvalidConfig(
                "These batched requests would be neither counted nor masked. Give "
                "BatchModelRequests by itself, not in a group, and after the other capabilities."
            )
        return await super().batch_encode(request)

    def outgoing(self, call: ModelCall) -> ModelCall:
        """The call as it is passed on to `self.wrapped`."""
        return call

    async def send(self, call: ModelCall) -> ModelResponse:
        return await self.outgoing(call).send(self.wrapped)

    def stream(self, call: ModelCall) -> OpenStream:
        return self.outgoing(call).stream(self.wrapped)

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        return await self.send(ModelCall(messages, model_settings, model_request_parameters))

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        call = ModelCall(messages, model_settings, model_request_parameters, run_context)
        async with self.stream(call) as stream:
            yield stream


def as_stream(response: ModelResponse, parameters: ModelRequestParameters) -> StreamedResponse:
    """A stream of the events of a response that is already whole."""
    return CompletedStreamedResponse(
        response, model_request_parameters=parameters, replay_events=True
    )
