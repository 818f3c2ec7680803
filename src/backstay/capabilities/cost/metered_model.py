"""Metering a request: bound its tokens, reserve the worst case, send, settle."""

import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from secrets import token_hex
from typing import Any

import anyio
from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelConnectionError,
    ModelHTTPError,
    ModelRequestRejectedError,
    SuspendedResponseExpired,
    UserError,
)
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import (
    Model,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage, RunUsage

from backstay.capabilities.cost.prices import PriceList, Quote
from backstay.core import limits
from backstay.core.codec import digest
from backstay.core.errors import UnpricedModel
from backstay.core.money import to_units, to_usd
from backstay.runtime import batch_api, model_errors, tokens, upstream
from backstay.runtime.budget import Payer, Reservation
from backstay.runtime.context_vars import bound
from backstay.runtime.history import last_response, unanswered_from
from backstay.runtime.model_layer import ModelCall, ModelLayer, OpenStream, as_stream
from backstay.runtime.models import members_of, thinks
from backstay.runtime.provider import arrived_before
from backstay.runtime.side_requests import BUDGET, opened, passed
from backstay.runtime.streams import restarted, retried
from backstay.store.ledger import JOB, Ask, Tokens

_RESERVATION = "backstay_reservation"
_MORE_ROOM = 4  # so the answers that were cut short cost a third of the last one, at most
_TOOL_PROMPT_TOKENS = 800  # what providers add to explain tools
_ENOUGH_ANSWER, _LEAST_THINKING = 1_024, 1_024
_RECENT_MESSAGES = 20
_SMALL_WINDOW = 100_000
# pydantic-ai knows the output limits of Anthropic's models only. The first match counts.
_OUTPUT_LIMITS = {
    re.compile(r"claude-3[-.](?!7)|gpt-3|gpt-4(?:$|-)|gpt-4o-2024-05"): 4_096,
    re.compile(r"gpt-4o|gpt-.*-chat"): 16_384,
    re.compile(r"gpt-4\.1"): 32_768,
    re.compile(r"gpt-[5-9]"): 128_000,
    re.compile(r"\bo[134](?:$|-(?!mini-2024|preview))"): 100_000,
    re.compile(r"gemini-(?:1|2\.0)"): 8_192,
    re.compile(r"gemini-"): 65_535,
}


@dataclass(frozen=True)
class AnswerRoom:
    """The `max_tokens` that a request may be sent with."""

    least: int
    """The least with which the request is worth sending."""
    enough: int
    """Enough for most answers, so it is granted even where it is a large share of the budget."""
    most: int
    """The user's setting, or else the model's own limit."""

    @classmethod
    def of(
        cls,
        model: Model,
        settings: ModelSettings,
        parameters: ModelRequestParameters,
        messages: Sequence[ModelMessage],
    ) -> "AnswerRoom":
        explicit = dict(settings).get("anthropic_thinking")
        thinking = explicit.get("budget_tokens", 0) if isinstance(explicit, dict) else 0
        most = settings.get("max_tokens")
        if not most:
            used = last_response(messages).usage.total_tokens
            most = min(_longest_answer(member, settings, used) for member in members_of(model))
            most = max(most, thinking + _ENOUGH_ANSWER * bool(thinking))
        least = limits.LEAST_ANSWER_TOKENS + (
            thinking or _LEAST_THINKING * bool(parameters.thinking)
        )
        responses = (m for m in messages[-_RECENT_MESSAGES:] if isinstance(m, ModelResponse))
        longest = max((response.usage.output_tokens for response in responses), default=0)
        usual = _ENOUGH_ANSWER + (thinking or _LEAST_THINKING * thinks(model, settings))
        return cls(min(most, least), min(most, max(least, usual, 2 * longest)), most)


def most_input(messages: Sequence[ModelMessage], parameters: ModelRequestParameters) -> int:
    """An upper bound on input tokens: the provider's last count, plus one for each new byte."""
    setup = sum(map(tokens.size, tokens.setup_texts(parameters)))
    usage, new = _counted(messages)
    if usage:
        return usage.total_tokens + setup + _bytes(new)
    return setup + _bytes(new) + _TOOL_PROMPT_TOKENS * bool(parameters.function_tools)


def likely_input(
    messages: Sequence[ModelMessage], parameters: ModelRequestParameters
) -> RequestUsage:
    """An estimate of a request's input. What was cached for the last one is cached still."""
    usage, new = _counted(messages)
    added = sum(map(tokens.of_message, new))
    if not usage:
        return RequestUsage(input_tokens=tokens.of_setup(parameters) + added)
    cached = usage.cache_read_tokens + usage.cache_write_tokens
    return RequestUsage(input_tokens=usage.total_tokens + added, cache_read_tokens=cached)


def _counted(
    messages: Sequence[ModelMessage],
) -> tuple[RequestUsage | None, Sequence[ModelMessage]]:
    """The provider's count of the history up to its last response, and the messages after that."""
    usage, new = last_response(messages).usage, unanswered_from(messages)
    # A count far below the size is of some other history, such as one built by hand.
    size = sum(map(tokens.of_message, messages[: new - 1])) if usage.input_tokens else 0
    is_counted = usage.input_tokens and usage.input_tokens >= size // 2
    return (usage, messages[new:]) if is_counted else (None, messages)


def _longest_answer(model: Model, settings: ModelSettings, used: int) -> int:
    """The model's output limit, or a share of what was left of its window."""
    name, window = model.model_name, model.context_window
    limit = next((n for pattern, n in _OUTPUT_LIMITS.items() if pattern.search(name)), None)
    if limit is None:
        known = upstream.claude_profile(name).get("anthropic_max_output_tokens")
        limit = known if isinstance(known, int) else None
    limit = limit or limits.USUAL_OUTPUT_TOKENS * (4 if thinks(model, settings) else 1)
    if window is None:
        return limit
    left = (window - used) // (4 if window < _SMALL_WINDOW else 2)
    return min(limit, max(left, limits.LEAST_ANSWER_TOKENS))


def _bytes(messages: Sequence[ModelMessage]) -> int:
    parts = [part for message in messages for part in message.parts]
    pieces = (piece for part in parts for piece in tokens.pieces(part))
    sizes = (tokens.size(p) if isinstance(p, str) else 3 * tokens.of_media(p) for p in pieces)
    return tokens.PART_TOKENS * len(parts) + sum(sizes)


class MeteredModel(ModelLayer):
    """Reserves each request's worst-case cost before it is sent, and settles it afterwards."""

    def __init__(self, wrapped: Model, payer: Payer, prices: PriceList) -> None:
        super().__init__(wrapped)
        self._payer, self._prices = payer, prices

    async def send(self, call: ModelCall) -> ModelResponse:
        if batch_api.is_batched(self.wrapped):
            return await _BatchMeter(self.wrapped, self._payer, self._prices, call).send(call)
        meter = _RequestMeter(self.wrapped, self._payer, self._prices, call)

        async def send() -> ModelResponse:
            async with meter.paying() as sent:
                with passed(BUDGET):
                    sent.response = await call._replace(settings=sent.settings).send(self.wrapped)
            return sent.response

        return await retried(send, meter.should_retry)

    def stream(self, call: ModelCall) -> OpenStream:
        if batch_api.is_batched(self.wrapped):
            return self._whole(call)
        meter = _RequestMeter(self.wrapped, self._payer, self._prices, call)

        @asynccontextmanager
        async def send() -> AsyncIterator[StreamedResponse]:
            async with meter.paying() as sent:
                live = call._replace(settings=sent.settings).stream(self.wrapped)
                async with opened(live, BUDGET) as stream:
                    try:
                        yield stream
                    finally:
                        sent.response = stream.get()
            stream.usage.cost = sent.response.usage.cost

        return restarted(send, meter.should_retry, call.step)

    @asynccontextmanager
    async def _whole(self, call: ModelCall) -> AsyncIterator[StreamedResponse]:
        yield as_stream(await self.send(call), call.parameters)


@dataclass
class _Try:
    """One try at a request."""

    settings: ModelSettings | None
    max_tokens: int
    response: ModelResponse | None = None


class _NeedsMoreRoom(Exception):
    """The answer was cut short by a `max_tokens` that only the budget had set."""


class _RequestMeter:
    """Reserves and settles each try at one request, and chooses its `max_tokens`."""

    _is_batched = False

    def __init__(self, model: Model, payer: Payer, prices: PriceList, call: ModelCall) -> None:
        self._model, self._payer, self._prices = model, payer, prices
        self._messages, self._given, self._parameters, _ = call
        self._settings = call.settings_on(model)
        self._room = AnswerRoom.of(model, self._settings, call.parameters, call.messages)
        self._limit_to(prices.output_limits.get(model.model_id, self._room.most))
        self._granted: int | None = None
        self._was_cut = False
        self._stated_limit: int | None = None

    @property
    def _purpose(self) -> str:
        return "a whole answer" if self._was_cut else "the next request"

    @asynccontextmanager
    async def paying(self) -> AsyncIterator[_Try]:
        quote = self._quote()
        async with self._payer.reserving(
            self._model.model_name, self._ask(quote), what=self._purpose
        ) as held:
            sent, began = self._within(held, quote), time.monotonic()
            try:
                yield sent
            except BaseException as error:
                with anyio.CancelScope(shield=True):
                    sent.response = arrived_before(error) or sent.response
                    await self._close(held, sent, error, time.monotonic() - began)
                raise
            await self._close(held, sent, None, time.monotonic() - began)
        if self._stated_limit:  # only now is it known to have been the cause
            self._prices.output_limits[self._model.model_id] = self._stated_limit
        self._check_length(sent)

    def _check_length(self, sent: _Try) -> None:
        if self._was_cut_short(sent):
            # A truncated answer would be recorded, and be the run's answer on every resume too.
            room, more = self._room, min(_MORE_ROOM * sent.max_tokens, self._room.most)
            self._room = replace(room, least=min(more, sent.max_tokens * 5 // 4 + 1), enough=more)
            self._was_cut = True
            raise _NeedsMoreRoom

    async def should_retry(self, error: Exception) -> bool:
        """Whether another `max_tokens` may help: a higher one, or one that the model accepts."""
        if isinstance(error, _NeedsMoreRoom):
            return True
        if self._granted is None or self._settings.get("max_tokens"):
            return False
        if limit := model_errors.lower_output_limit(error, self._granted):
            self._stated_limit = limit if model_errors.is_rejection(error) else None
        elif model_errors.is_rejection(error) and not model_errors.is_overflow(error):
            limit = max(limits.SAFE_OUTPUT_TOKENS, self._room.least)  # a guess, for this request
        if limit is None or limit >= self._granted:
            return False
        self._limit_to(limit)
        return True

    def _limit_to(self, limit: int) -> None:
        room = self._room
        self._room = AnswerRoom(*(min(n, limit) for n in (room.least, room.enough, room.most)))

    def _quote(self) -> Quote | None:
        model, is_capped = self._model, self._payer.is_capped
        bound = most_input(self._messages, self._parameters)
        size = min(bound, model.context_window or bound)
        quote = self._prices.quote(model, size, self._settings, is_batched=self._is_batched)
        if quote is None and is_capped:
            raise UnpricedModel(
                f"The price of {model.model_id} is not known, so a budget cannot be kept. Declare "
                f"it: CostTracking(prices={{{model.model_name!r}: Price(input=..., output=...)}})."
            )
        return quote

    def _ask(self, quote: Quote | None) -> Ask | None:
        if quote is None:
            return None
        room = self._room
        most = room.most if self._payer.is_capped else min(room.most, limits.USUAL_OUTPUT_TOKENS)
        ask = Ask(*(to_units(quote.at(n)) for n in (0, room.least, room.enough, most)))
        shares = [to_units(it.share) for it in self._payer.chain() if it.share is not None]
        if shares or (self._is_batched and self._payer.is_capped):
            # Many such reservations are held at once, and for long, so each must be small.
            return replace(ask, most=min(ask.most, max(ask.enough, min(shares, default=0))))
        return ask

    def _within(self, held: Reservation, quote: Quote | None) -> _Try:
        """The request, with an answer no longer than the reservation pays for."""
        if not (quote and quote.per_token and held.units is not None and self._payer.is_capped):
            return _Try(self._given, self._room.most)
        paid_for = int((to_usd(held.units) - quote.base) / quote.per_token)
        self._granted = granted = min(self._room.most, paid_for)
        return _Try({**(self._given or {}), "max_tokens": granted}, granted)

    async def _close(
        self, held: Reservation, sent: _Try, error: BaseException | None, seconds: float
    ) -> None:
        model, response = self._model, sent.response
        if response and response.state == "suspended" and self._is_polled(response):
            await held.cancel()  # a response in the background is counted once, when it is whole
        elif response and (response.parts or response.usage.total_tokens or error is None):
            usage = self._usage_of(response)
            cost = self._prices.of_response(model, replace(response, usage=usage))
            response.usage.cost = cost
            await held.settle(response.model_name or model.model_name, cost, tokens_of(usage))
        elif error is not None and _was_not_served(error):
            await held.cancel()
        else:
            # Nothing came, yet the provider may have been at work until the request was lost.
            usage = likely_input(self._messages, self._parameters)
            usage.cache_write_tokens = (usage.input_tokens - usage.cache_read_tokens) * 3 // 2
            usage.input_tokens = usage.cache_read_tokens + usage.cache_write_tokens
            usage.output_tokens = min(
                sent.max_tokens, int((seconds + 0.5) * limits.TOKENS_A_SECOND)
            )
            await held.abandon(self._prices.of_usage(model, usage))

    def _is_polled(self, response: ModelResponse) -> bool:
        earlier = last_response(self._messages).provider_response_id
        return earlier is not None and earlier == response.provider_response_id

    def _usage_of(self, response: ModelResponse) -> RequestUsage:
        """What the provider counted, with an estimate of what it did not."""
        usage, is_whole = response.usage, response.state in ("complete", "suspended")
        if is_whole and (usage.total_tokens or usage.cost is not None):
            return usage
        if not usage.input_tokens:
            usage = likely_input(self._messages, self._parameters)
        written = max(response.usage.output_tokens, tokens.of_message(response))
        return replace(usage, output_tokens=written, cost=None)

    def _was_cut_short(self, sent: _Try) -> bool:
        response = sent.response
        if not response or response.finish_reason != "length" or sent.max_tokens >= self._room.most:
            return False
        return not 0 < response.usage.output_tokens < 0.9 * sent.max_tokens  # or else by the window


class _BatchMeter(_RequestMeter):
    """Meters a request in a provider's batch: one reservation, from submission to result.

    The pending response names the reservation, so whichever attempt collects it can settle it.
    """

    _is_batched = True

    async def send(self, call: ModelCall) -> ModelResponse:
        if pending := batch_api.pending_in(call.messages):
            with suppress(_NeedsMoreRoom):
                return await self._poll(call, pending)
            call = call._replace(messages=call.messages[:-1])
        place, quote = batch_api.RequestPlace.current(), self._quote()
        id_ = JOB + digest([place.run, place.step]) if place else token_hex(8)
        held = await self._payer.holding(
            id_, self._model.model_name, self._ask(quote), what=self._purpose
        )
        self._within(held, quote)
        try:
            return await self._ask_provider(call, {"id": id_, "room": self._granted})
        except Exception as error:
            # While a submission is on record its job may exist. A retry has the same reservation.
            if _was_not_served(error) and not (place and await place.submission()):
                await held.cancel()
            raise

    async def _poll(self, call: ModelCall, pending: ModelResponse) -> ModelResponse:
        unmetered = {"id": JOB + digest(pending.provider_response_id), "room": None}
        terms = (pending.provider_details or {}).get(_RESERVATION, unmetered)
        held = partial(self._payer.holding, terms["id"], self._model.model_name, None, capped=False)
        try:
            response = await self._ask_provider(call, terms)
        except Exception as error:
            if isinstance(error, SuspendedResponseExpired):  # the job is gone, but not its bill
                await self._count_lost(terms["id"], "expired", capped=False)
            if batch_api.has_failed(error):  # providers bill only the requests that succeed
                await (await held()).cancel()
            raise
        if not batch_api.pending_in([response]):
            sent = _Try(None, terms["room"] or self._room.most, response)
            await self._close(await held(), sent, None, 0)
            if not pending.parts:
                self._check_length(sent)
        return response

    async def _ask_provider(self, call: ModelCall, terms: dict[str, Any]) -> ModelResponse:
        if terms["room"]:  # also for a poll, in which an expired request is submitted again
            call = call._replace(settings={**(call.settings or {}), "max_tokens": terms["room"]})
        count: batch_api.CountLost = partial(self._count_lost, terms["id"])
        with bound(batch_api.count_lost, count):
            response = await call.send(self._model)
        if batch_api.pending_in([response]):
            response.provider_details = {**(response.provider_details or {}), _RESERVATION: terms}
        return response

    async def _count_lost(self, id_: str, job: str, *, capped: bool = True) -> None:
        """Leave a copy of the reservation unconfirmed, as for any request that never came back."""
        holding, model = self._payer.holding, self._model.model_name
        units = (await holding(id_, model, None, capped=False)).units
        ask = None if units is None else Ask(units, units, units, units)
        what = "a request whose job was lost"
        lost = await holding(digest([id_, job]), model, ask, capped=capped and bool(ask), what=what)
        await lost.abandon(None)


def tokens_of(usage: RequestUsage | RunUsage) -> Tokens:
    return Tokens(
        usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens
    )


def _was_not_served(error: BaseException) -> bool:
    """Whether a request that brought nothing surely cost nothing."""
    if isinstance(error, ExceptionGroup):  # of a FallbackModel
        return all(map(_was_not_served, error.exceptions))
    if isinstance(error, ModelConnectionError):
        return error.phase in ("pool", "connect", "write")
    is_refused_in_stream = isinstance(error, ModelAPIError) and error.in_stream
    return is_refused_in_stream or isinstance(
        error, ModelHTTPError | ModelRequestRejectedError | UserError
    )
