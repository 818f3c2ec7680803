"""The base of the wrappers that a model request passes through. `order` lists them."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, NamedTuple

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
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

    async def send(self, model: Model) -> ModelResponse:
        return await model.request(self.messages, self.settings, self.parameters)

    def stream(self, model: Model) -> OpenStream:
        return model.request_stream(*self)

    def settings_on(self, model: Model) -> ModelSettings:
        return {**(model.settings or {}), **(self.settings or {})}


class ModelLayer(WrapperModel):
    """A wrapper that overrides `send` and `stream`, and passes the call on to `self.wrapped`."""

    is_of_one_request = True
    """Whether it is made anew for each request, so that what it wraps may be changed."""

    def __init__(self, wrapped: Model) -> None:
        super().__init__(batch_api.lowered(wrapped))

    async def batch_encode(self, request: BatchRequest) -> EncodedBatchRequest:
        if self.is_of_one_request:
            raise InvalidConfig(
                "These batched requests would be neither counted nor masked. Give "
                "BatchModelRequests by itself, not in a group, and after the other capabilities."
            )
        return await super().batch_encode(request)

    async def send(self, call: ModelCall) -> ModelResponse:
        return await call.send(self.wrapped)

    def stream(self, call: ModelCall) -> OpenStream:
        return call.stream(self.wrapped)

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
