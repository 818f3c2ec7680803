"""Recording model responses. A streamed one and a plain one share the same record."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.exceptions import ModelContextWindowExceededError
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from backstay.runtime.drain import in_flight
from backstay.runtime.journal import Journal, Step
from backstay.runtime.nesting import void_deep_calls

HELD = "backstay_withheld"
"""The step input that has what `OutputGuard` took out of a response. The guard claims it before
the response is replayed; if the run no longer has one, the response is replayed whole."""

_ANSWERED = ("complete", "suspended")


class RecordedModel(WrapperModel):
    """Answers from the journal where it can. `kind` keeps a run's own requests from side ones."""

    def __init__(self, wrapped: Model, journal: Journal, kind: str) -> None:
        super().__init__(wrapped)
        self._recorder = journal
        self._kind = kind

    def prepare_messages(
        self,
        messages: list[ModelMessage],
        model_request_parameters: ModelRequestParameters | None = None,
    ) -> list[ModelMessage]:
        journal = self._recorder
        is_own = self._kind == "model" and not journal.inside_work
        if is_own and journal.is_past(journal.step):
            return messages  # the journal answers, so they are not sent
        return super().prepare_messages(messages, model_request_parameters)

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        send = self.wrapped.request
        return await self._answer(lambda: send(messages, model_settings, model_request_parameters))

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        send = self.wrapped.compact_messages
        return await self._answer(lambda: send(request_context, instructions=instructions))

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        live = self.wrapped.request_stream(
            messages, model_settings, model_request_parameters, run_context
        )
        if self._recorder.inside_work:
            async with live as stream:
                yield stream
            return
        slot = self._slot()
        if slot.found:
            _, prepared = self.wrapped.prepare_request(model_settings, model_request_parameters)
            yield CompletedStreamedResponse(
                self._replay(slot), model_request_parameters=prepared, replay_events=True
            )
            return
        async with in_flight():
            with self._noting_failure(slot):
                async with AsyncExitStack() as stack:
                    with slot.running():  # only to open it: after that the caller's code runs here
                        stream = await stack.enter_async_context(live)
                    if not (is_whole := _is_whole(stream)):
                        yield stream
            if (response := stream.get()).state in _ANSWERED:
                await self._save(slot, response)
        if is_whole:  # as a guard gives it: a listener that goes away must not cost a second one
            yield stream

    async def _answer(self, send: Callable[[], Awaitable[ModelResponse]]) -> ModelResponse:
        if self._recorder.inside_work:
            return await send()
        slot = self._slot()
        if slot.found:
            return self._replay(slot)
        async with in_flight():
            with self._noting_failure(slot), slot.running():
                response = await send()
            await self._save(slot, response)
        return response

    async def stand_in(self, response: ModelResponse) -> ModelResponse:
        """Record a response that a hook supplied in place of the model's."""
        slot = self._slot()
        if slot.found:
            return self._replay(slot)
        await self._save(slot, response)
        return response

    def _slot(self) -> Step:
        slot = self._recorder.slot(self._recorder.step, self._kind)
        if self._recorder.is_finished and not slot.found:
            raise self._recorder.diverged()
        return slot

    @contextmanager
    def _noting_failure(self, slot: Step) -> Iterator[None]:
        """A failed request is not a step: the retry takes its place in the journal."""
        try:
            yield
        except Exception as error:
            self._recorder.give_back(slot)
            if isinstance(error, ModelContextWindowExceededError):
                self._recorder.overflows[self._kind] += 1
            raise

    async def _save(self, slot: Step, response: ModelResponse) -> None:
        journal = self._recorder
        overflows = journal.overflows.pop(self._kind, 0)
        void_deep_calls(response)
        value = JSON_CODEC.dump(ModelResponse, response)
        inputs = {name: given for name, given in journal.step_inputs.items() if given}
        await slot.save({"overflows": overflows, "inputs": inputs, "value": value})

    def _replay(self, slot: Step) -> ModelResponse:
        journal, content = self._recorder, slot.replay()
        if journal.overflows[self._kind] < content["overflows"]:
            # The history was compacted in answer to this error, and has to be again.
            with self._noting_failure(slot):
                raise ModelContextWindowExceededError(self.model_name, "The prompt was too long.")
        del journal.overflows[self._kind]
        held = journal.step_inputs.get(HELD, {}).get("original") if self._kind == "model" else None
        response: ModelResponse = JSON_CODEC.load(ModelResponse, held or content["value"])
        return response


def _is_whole(stream: StreamedResponse) -> bool:
    return isinstance(stream, CompletedStreamedResponse) and stream.get().state in _ANSWERED
