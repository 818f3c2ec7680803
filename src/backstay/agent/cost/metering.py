"""A model that pays for each request: reserve the worst case, send, settle."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelConnectionError,
    ModelHTTPError,
    ModelRequestRejectedError,
    UserError,
)
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage, RunUsage

from backstay.agent.cost.accounts import Payer, exceeded
from backstay.agent.cost.prices import PriceList, answer_sizes, most_input
from backstay.core.errors import UnpricedModel
from backstay.core.money import to_usd
from backstay.store.ledger import Tokens


@dataclass
class _Request:
    settings: ModelSettings | None
    response: ModelResponse | None = None


class MeteredModel(WrapperModel):
    def __init__(self, wrapped: Model, payer: Payer, prices: PriceList) -> None:
        super().__init__(wrapped)
        self._payer = payer
        self._prices = prices

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        async with self._paying(messages, model_settings, model_request_parameters) as request:
            request.response = await self.wrapped.request(
                messages, request.settings, model_request_parameters
            )
        return request.response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        async with self._paying(messages, model_settings, model_request_parameters) as request:
            async with self.wrapped.request_stream(
                messages, request.settings, model_request_parameters, run_context
            ) as stream:
                yield stream
            request.response = stream.get()
        stream.usage.cost = request.response.usage.cost

    @asynccontextmanager
    async def _paying(
        self,
        messages: list[ModelMessage],
        given: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> AsyncIterator[_Request]:
        payer, model = self._payer, self.wrapped
        settings: ModelSettings = {**(model.settings or {}), **(given or {})}
        wanted, least = answer_sizes(model, settings, parameters)
        bound = most_input(messages, parameters)
        # With no cap, the reservation matters only if the request is never settled.
        quoting = self._prices.quote if payer.is_capped else self._prices.rough_quote
        quote = quoting(model, min(bound, model.context_window or bound), settings)
        if quote is None and payer.is_capped:
            raise UnpricedModel(
                f"The price of {model.model_id} is not known, so a budget cannot be kept. Declare "
                f"it: CostTracking(prices={{{model.model_name!r}: Price(input=..., output=...)}})."
            )
        most, minimum = (quote.at(wanted), quote.at(least)) if quote else (None, Decimal(0))
        async with payer.reserving(model.model_name, most, minimum) as held:
            request, granted = _Request(given), wanted
            if quote and quote.per_token and held.units is not None and payer.is_capped:
                granted = min(wanted, int((to_usd(held.units) - quote.base) / quote.per_token))
                request.settings = {**(given or {}), "max_tokens": granted}
            try:
                yield request
            except Exception as error:
                if _was_not_served(error):
                    await held.cancel()
                raise
            response = request.response
            assert response is not None
            if response.state in ("complete", "suspended") and response.usage.total_tokens:
                response.usage.cost = self._prices.of_response(model, response)
                name = response.model_name or model.model_name
                await held.settle(name, response.usage.cost, tokens_of(response.usage))
        if granted < wanted and response.finish_reason == "length":
            # Passing the stump on would make it the run's answer, on every later attempt too.
            if standing := await payer.tightest():
                raise exceeded(standing, "the rest did not pay for a whole answer")


def tokens_of(usage: RequestUsage | RunUsage) -> Tokens:
    return Tokens(
        usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens
    )


def _was_not_served(error: Exception) -> bool:
    if isinstance(error, ExceptionGroup):  # of a FallbackModel
        return all(map(_was_not_served, error.exceptions))
    if isinstance(error, ModelConnectionError) and error.phase in ("pool", "connect"):
        return True
    if isinstance(error, ModelAPIError) and error.in_stream:
        return False
    return isinstance(error, ModelHTTPError | ModelRequestRejectedError | UserError)
