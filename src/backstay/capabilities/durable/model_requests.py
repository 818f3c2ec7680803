"""Recording model responses. A streamed one and a plain one share the same record."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Literal, cast

from pydantic_ai.capabilities import TRANSIENT_MODEL_ERRORS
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

from backstay.capabilities.durable.sent_requests import SentRequests
from backstay.runtime import batch_api
from backstay.runtime.journal import Record, StepHandle
from backstay.runtime.model_layer import ModelCall, ModelLayer, as_stream
from backstay.runtime.nesting import void_deep_calls
from backstay.runtime.notes import WITHHELD_KEY
from backstay.runtime.run import Feature, Run

_ANSWERED = ("complete", "suspended")


class _Overflows(Counter[str]):
    """Counts overflows since the last response, by kind of request. Replay raises as many."""


@dataclass
class ProviderJobs:
    """The job that a step waits for at its provider: a batch, or a response in the background."""

    records: list[tuple[StepHandle, Record]] = field(default_factory=list)
    """The step's latest responses that stand for a job. The last is the one to poll."""
    is_replayed: bool = False
    """Whether an earlier attempt got the last of them, so that a poll is due at once."""


class RecordedModel(ModelLayer):
    """Answers from the journal where it can. `kind` keeps a run's own requests from side ones."""

    def __init__(self, wrapped: Model, run: Run, kind: Literal["model", "aside"]) -> None:
        super().__init__(wrapped)
        self._run, self._journal, self._kind = run, run.stored_journal, kind
        self._overflows = run.state(_Overflows)
        self._jobs = run.state(ProviderJobs) if kind == "model" else ProviderJobs()

    def prepare_messages(
        self,
        messages: list[ModelMessage],
        model_request_parameters: ModelRequestParameters | None = None,
    ) -> list[ModelMessage]:
        journal = self._journal
        is_own = self._kind == "model" and not journal.inside_work
        if is_own and journal.is_past(journal.current_step):
            return messages  # the journal answers, so they are not sent
        return super().prepare_messages(messages, model_request_parameters)

    async def send(self, call: ModelCall) -> ModelResponse:
        self._note(call)
        return await self.answer(lambda: self._sent(call))

    async def _sent(self, call: ModelCall) -> ModelResponse:
        try:
            return await call.send(self.wrapped)
        except TRANSIENT_MODEL_ERRORS:
            last = call.messages[-1]
            is_poll = self._jobs.records and isinstance(last, ModelResponse)
            if not is_poll or batch_api.pending_in(call.messages):
                raise
            return cast(ModelResponse, last)  # a retry would start a second job in the background

    async def cancel_suspended_response(self, response: ModelResponse) -> None:
        """Leave the provider's job running. However this attempt ends, the next collects it."""
        if self._kind != "model" or self._journal.inside_work:
            await super().cancel_suspended_response(response)

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        send = self.wrapped.compact_messages
        return await self.answer(lambda: send(request_context, instructions=instructions))

    async def answer(self, send: Callable[[], Awaitable[ModelResponse]]) -> ModelResponse:
        if self._journal.inside_work:
            return await send()
        if (step := self._step()).found:
            return self._replay(step)
        async with self._run.drain.in_flight():
            async with self._noting_failed_job():
                with self._noting_failure(step), step.running():
                    response = await send()
            await self._save(step, response)
        return response

    @asynccontextmanager
    async def stream(self, call: ModelCall) -> AsyncIterator[StreamedResponse]:
        if self._journal.inside_work:
            async with call.stream(self.wrapped) as stream:
                yield stream
            return
        self._note(call)
        if (step := self._step()).found:
            _, prepared = self.wrapped.prepare_request(call.settings, call.parameters)
            yield as_stream(self._replay(step), prepared)
            return
        async with self._run.drain.in_flight(), self._noting_failed_job():
            with self._noting_failure(step):
                async with AsyncExitStack() as stack:
                    with step.running():  # only to open it: after that the caller's code runs here
                        stream = await stack.enter_async_context(call.stream(self.wrapped))
                    if not (is_whole := _is_whole(stream)):
                        yield stream
            if (response := stream.get()).state in _ANSWERED:
                await self._save(step, response)
        if is_whole:  # a guard has held it, so it is recorded before a listener can drop it
            yield stream

    def _note(self, call: ModelCall) -> None:
        if self._kind == "model" and not self._journal.inside_work:
            self._run.state(SentRequests).as_given = self.wrapped, call

    def _step(self) -> StepHandle:
        step = self._journal.step(self._journal.current_step, self._kind)
        if step.found and "has_failed" in step.found.content():
            return self._step()
        if self._journal.is_finished and not step.found:
            raise self._journal.diverged()
        return step

    @contextmanager
    def _noting_failure(self, step: StepHandle) -> Iterator[None]:
        """Release the step if the request fails, so that the retry takes its place."""
        try:
            yield
        except Exception as error:
            step.release()
            self._overflows[self._kind] += isinstance(error, ModelContextWindowExceededError)
            raise

    @asynccontextmanager
    async def _noting_failed_job(self) -> AsyncIterator[None]:
        """Have replay pass over a job that has failed, so that resuming submits another."""
        try:
            yield
        except Exception as error:
            jobs = self._jobs
            awaited = [record["value"] for _, record in jobs.records]
            if batch_api.pending_in(awaited) and batch_api.has_failed(error):
                for step, record in jobs.records:
                    await step.save({**record, "has_failed": True}, inputs=True)
                jobs.records = []
            raise

    async def _save(self, step: StepHandle, response: ModelResponse) -> None:
        jobs = self._jobs
        if jobs.records and _is_same_job(response, jobs.records[-1][1]["value"]):
            step.release()  # a poll that brings no news takes the place of the one before
            step, record = jobs.records.pop()
            self._note_job(step, record := {**record, "value": response}, is_replayed=False)
            await step.save(record, inputs=True)
            return
        if jobs.records:  # the job's result is new to this attempt, even if the job is not
            self._journal.answered_steps = min(self._journal.answered_steps, step.step - 1)
        void_deep_calls(response)
        record = {"overflows": self._overflows.pop(self._kind, 0), "value": response}
        if self._kind == "model":
            record |= await self._run.state(SentRequests).take(step.number, response)
        self._note_job(step, record, is_replayed=False)
        await step.save(record, inputs=True)

    def _note_job(self, step: StepHandle, record: Record, *, is_replayed: bool) -> None:
        jobs, response = self._jobs, record["value"]
        is_job = response.state == "suspended" and self.continuation_delay(response) is not None
        jobs.records = [*jobs.records, (step, record)] if is_job else []
        jobs.is_replayed = is_replayed
        if is_job:  # a retry has got through, so the next wait is for a poll
            self._run.failed_request = None

    def _replay(self, step: StepHandle) -> ModelResponse:
        record = step.replay()
        if self._kind == "model":
            self._run.state(SentRequests).as_given = None
        if self._overflows[self._kind] < record["overflows"]:
            # The history was compacted in answer to this error, and has to be again.
            with self._noting_failure(step):
                raise ModelContextWindowExceededError(self.model_name, "The prompt was too long.")
        del self._overflows[self._kind]
        value = record["value"]
        stages = (feature.backstay_stage for feature in self._run.all(Feature))
        if self._kind == "model" and WITHHELD_KEY in record["inputs"]:
            if "output_guard" not in stages:  # the agent has lost the guard that held it back
                value = record["inputs"][WITHHELD_KEY]["original"] or value
        response = cast(ModelResponse, JSON_CODEC.load(ModelResponse, value))
        self._note_job(step, {**record, "value": response}, is_replayed=True)
        return response


def _is_same_job(response: ModelResponse, earlier: ModelResponse) -> bool:
    is_same = response.provider_response_id == earlier.provider_response_id
    return is_same and response.state == "suspended" and response.parts == earlier.parts


def _is_whole(stream: StreamedResponse) -> bool:
    return isinstance(stream, CompletedStreamedResponse) and stream.get().state in _ANSWERED
