"""The `OutputGuard` capability.

A response is held until it is whole. Text that passes goes on; the rest is taken out before any
stream, hook or journal entry has it. It comes back in two places: to be validated and judged as the
run's output, and in later requests, so that the model knows what it said.
"""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_ai import AgentRunResult, RunContext
from pydantic_ai.capabilities import RawOutput, WrapOutputProcessHandler
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.exceptions import ModelRetry
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    ModelResponsePart,
    NativeToolCallPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
)
from pydantic_ai.models import (
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.output import OutputContext
from pydantic_core import to_json, to_jsonable_python

from backstay.capabilities.context.summaries import summarising
from backstay.core.codec import digest
from backstay.core.errors import GuardBlocked
from backstay.guards.verdicts import Guard, Verdict, ask, note_block
from backstay.runtime.masking import is_paired_item, masked
from backstay.runtime.model_layer import ModelCall, ModelLayer, as_stream
from backstay.runtime.nesting import void_deep_calls
from backstay.runtime.notes import WITHHELD_KEY
from backstay.runtime.run import Run
from backstay.store import events, runs

T = TypeVar("T")
WITHHELD = "[withheld]"

_PROSE = TextPart | ThinkingPart


@dataclass
class Originals:
    """The responses of the history that something was taken out of, as the model gave them."""

    by_name: dict[str, ModelResponse] = field(default_factory=dict)

    def restored(self, messages: list[ModelMessage]) -> list[ModelMessage]:
        return [
            _as_generated(message, original)
            if isinstance(message, ModelResponse) and (original := self.by_name.get(_name(message)))
            else message
            for message in messages
        ]

    def keep_only(self, history: list[ModelMessage]) -> None:
        names = self.by_name.keys() & map(_name, history)
        self.by_name = {name: self.by_name[name] for name in names}


def _answer_text(response: ModelResponse) -> str:
    """The text that pydantic-ai takes as the answer: that after the last of a provider's tools."""
    text = earlier = ""
    for part in response.parts:
        if isinstance(part, TextPart):
            text += part.content
        elif isinstance(part, NativeToolCallPart):
            text, earlier = "", text or earlier
    return text or earlier


def _with_text(parts: Sequence[ModelResponsePart], text: str) -> list[ModelResponsePart]:
    """The parts with `text` as their only text."""
    last = next((part for part in reversed(parts) if isinstance(part, TextPart)), None)
    if last is None or not is_paired_item(last):
        return [*_without_text(parts), TextPart(text)]
    at = max(at for at, part in enumerate(parts) if part is last)
    said = TextPart(text, id=last.id, provider_name=last.provider_name)
    return [*_without_text(parts[:at]), said, *parts[at + 1 :]]


def _without_text(parts: Sequence[ModelResponsePart]) -> list[ModelResponsePart]:
    return [left for p in parts for left in (_remains(p) if isinstance(p, TextPart) else [p])]


def _remains(part: TextPart | ThinkingPart) -> list[ModelResponsePart]:
    """What is left of a part that is taken out: nothing, or a blank that keeps its place."""
    return [replace(part, content="", provider_details=None)] if is_paired_item(part) else []


def _without_arguments(part: ModelResponsePart, tools: Collection[str]) -> ModelResponsePart:
    if isinstance(part, ToolCallPart) and part.tool_name in tools:
        return _with_arguments(part, {})
    return part


def _arguments_of(call: ToolCallPart, original: ModelResponse) -> str | dict[str, Any]:
    """The arguments that were withheld from a call. A hook may have changed its id since."""
    alike = [other for other in original.tool_calls if other.tool_name == call.tool_name]
    same = [other for other in alike if other.tool_call_id == call.tool_call_id]
    return call.args or [*same, *alike, call][0].args or {}


def _as_generated(response: ModelResponse, original: ModelResponse) -> ModelResponse:
    """The response with its withheld content put back, keeping hooks' changes to its calls."""
    kept = [part for part in response.parts if not isinstance(part, _PROSE)]
    if len(kept) != sum(not isinstance(part, _PROSE) for part in original.parts):
        return response
    others = (
        _with_arguments(part, _arguments_of(part, original))
        if isinstance(part, ToolCallPart)
        else part
        for part in kept
    )
    parts = [part if isinstance(part, _PROSE) else next(others) for part in original.parts]
    return replace(response, parts=parts)


def _write_output(response: ModelResponse, call_id: str | None, output: Any) -> None:
    """Write an output that has passed into the response that it was withheld from."""
    if call_id is None:
        text = output if isinstance(output, str) else to_json(output, fallback=repr).decode()
        response.parts = _with_text(response.parts, text)
        return
    data = to_jsonable_python(output, fallback=repr, bytes_mode="base64")
    args = data if isinstance(data, dict) else {"response": data}
    response.parts = [
        _with_arguments(part, args)
        if isinstance(part, ToolCallPart) and part.tool_call_id == call_id
        else part
        for part in response.parts
    ]


def _name(message: ModelMessage) -> str:
    return str((message.metadata or {}).get(WITHHELD_KEY, ""))


def _with_arguments(call: ToolCallPart, args: str | dict[str, Any]) -> ToolCallPart:
    return replace(call, args=args)


@dataclass
class _Step:
    """What became of the current step's response."""

    original: ModelResponse | None = None
    """The response as the model gave it, if anything was taken out."""
    passed: str | None = None
    """The digest of the answer, if that is text and was shown."""
    refusal: Verdict | None = None
    output_call: str | None = None


@dataclass
class OutputGuard(Guard):
    """Judges the run's output, text or structured. Nothing is shown before it has passed.

    Args:
        guard: A plain or async function of `(output)` or `(ctx, output)`.
        inherit: Also judge the answers of sub-agents, if this agent's own output is text.
    """

    inherit: bool = field(default=True, kw_only=True)
    _ctx: RunContext[Any] | None = field(default=None, init=False, repr=False)
    _step: _Step = field(default_factory=_Step, init=False, repr=False)
    originals: Originals = field(default_factory=Originals, init=False, repr=False)
    _takes_text: bool = field(default=True, init=False, repr=False)

    backstay_stage = "output_guard"
    parameters = ("output",)
    checkpointed = ("originals",)

    def for_subagent(self, ctx: RunContext[Any]) -> "OutputGuard | None":
        return self if self.inherit and Run.of(ctx).all(OutputGuard)[0]._takes_text else None

    def get_wrapper_model(self, model: Model) -> Model:
        return _HeldModel(model, self)

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._takes_text = _takes_text(request_context.model_request_parameters)
        if Run.of(ctx).is_first(self):  # or it would judge what others left
            self._ctx, self._step = ctx, _Step()
            self.originals.keep_only(ctx.messages)
            if record := Run.of(ctx).journal.replayed_input(WITHHELD_KEY):
                held = record["original"] and JSON_CODEC.load(ModelResponse, record["original"])
                self._hold(record["name"], record["passed"], held)
        return request_context

    def _hold(self, name: str, passed: str | None, original: ModelResponse | None) -> None:
        self._step.passed, self._step.original = passed, original
        if original:
            self.originals.by_name[name] = original

    @property
    def is_screening(self) -> bool:
        return self._ctx is not None and not summarising.get()

    async def screened(
        self, response: ModelResponse, parameters: ModelRequestParameters
    ) -> ModelResponse:
        ctx = self._ctx
        assert ctx is not None
        self._step = _Step()
        output_tools = [tool.name for tool in parameters.output_tools]
        parts, passed = [], None
        for part in response.parts:
            if isinstance(part, ThinkingPart) and part.content:
                if (await self._ask_of_text(ctx, part.content)).action != "allow":
                    parts += _remains(part)
                    continue
            parts.append(_without_arguments(part, output_tools))
        if text := _answer_text(response):
            verdict = await self._ask_of_text(ctx, text)
            shown = verdict.value if verdict.action == "rewrite" else text
            if verdict.passes and isinstance(shown, str):
                passed = digest(shown)
                if shown != "".join(p.content for p in parts if isinstance(p, TextPart)):
                    parts = _with_text(parts, shown)
            elif response.tool_calls or response.state == "suspended":
                parts = _without_text(parts)
            else:
                parts = _with_text(parts, WITHHELD)
                self._step.refusal = verdict if self._takes_text else None

        is_whole, name = parts == list(response.parts), f"{ctx.run_id}:{ctx.run_step}"
        void_deep_calls(response)
        original = None if is_whole else deepcopy(response)
        self._hold(name, passed, original)
        record = {"name": name, "passed": passed, "original": original}
        Run.of(ctx).journal.set_input(WITHHELD_KEY, record)  # no reader of the journal shows it
        if is_whole:
            return response
        return replace(
            response, parts=parts, metadata={**(response.metadata or {}), WITHHELD_KEY: name}
        )

    async def _ask_of_text(self, ctx: RunContext[Any], text: str) -> Verdict:
        """Judge a text. If the guards expect structured output, block it without asking."""
        return await _ask_all(ctx, text) if self._takes_text else Verdict.block()

    async def before_output_validate(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: RawOutput
    ) -> RawOutput:
        if self._ctx is not None and ctx.partial_output:
            raise ModelRetry("Only the whole output is judged.")  # streams skip it
        if (original := self._step.original) is None:
            return output
        if output_context.tool_call is None:
            return self._text(output)
        return _arguments_of(output_context.tool_call, original)

    async def on_output_validate_error(
        self, ctx: RunContext[Any], *, error: ValidationError | ModelRetry, **_: Any
    ) -> Any:
        if isinstance(error, ValidationError):  # it quotes the output, and events would show that
            faults = error.json(include_input=False, include_url=False, include_context=False)
            raise ModelRetry(f"The output is not valid: {faults}") from None
        raise error

    def _text(self, output: T) -> T | str:
        step = self._step
        is_withheld = step.passed is None and isinstance(output, str) and output == WITHHELD
        return _answer_text(step.original) if is_withheld and step.original else output

    async def wrap_output_process(
        self,
        ctx: RunContext[Any],
        *,
        output_context: OutputContext,
        output: Any,
        handler: WrapOutputProcessHandler,
    ) -> Any:
        if self._ctx is not None and ctx.partial_output:
            raise ModelRetry("Only the whole output is judged.")
        result = await handler(self._text(output))
        if self._step.output_call is None and output_context.tool_call is not None:
            self._step.output_call = output_context.tool_call.tool_call_id
        return result

    async def after_output_process(self, ctx: RunContext[Any], *, output: Any, **_: Any) -> Any:
        step, is_text = self._step, isinstance(output, str)
        if not Run.of(ctx).is_first(self) or (is_text and digest(output) == step.passed):
            return output
        if is_text and step.refusal and output == self._text(WITHHELD):
            verdict = step.refusal
        else:
            verdict = await _ask_all(ctx, masked(output, Run.of(ctx).masker))
        if verdict.passes:
            return verdict.value if verdict.action == "rewrite" else output
        await note_block(ctx, "the output", verdict.reason)
        if verdict.action == "retry" or await _has_new_message(ctx):
            raise ModelRetry(f"A guard refused this answer. {verdict.reason}")
        message = f"An output guard blocked the output. {verdict.reason}"
        raise GuardBlocked(message, ctx.messages, stage="output", reason=verdict.reason)

    async def after_run(
        self, ctx: RunContext[Any], *, result: AgentRunResult[Any]
    ) -> AgentRunResult[Any]:
        step, response = self._step, result.response
        if step.original is not None and (step.output_call or response.text == WITHHELD):
            _write_output(response, step.output_call, result.output)
        return result


class _HeldModel(ModelLayer):
    """Holds each response until the guard has screened it."""

    def __init__(self, wrapped: Model, guard: OutputGuard) -> None:
        super().__init__(wrapped)
        self._guard = guard

    async def send(self, call: ModelCall) -> ModelResponse:
        guard = self._guard
        response = await super().send(call)
        return await guard.screened(response, call.parameters) if guard.is_screening else response

    @asynccontextmanager
    async def stream(self, call: ModelCall) -> AsyncIterator[StreamedResponse]:
        async with super().stream(call) as stream:
            if not self._guard.is_screening:
                yield stream
                return
            async for _ in stream:
                pass
        response = await self._guard.screened(stream.get(), call.parameters)
        yield as_stream(response, stream.model_request_parameters)

    def outgoing(self, call: ModelCall) -> ModelCall:
        return call._replace(messages=self._guard.originals.restored(call.messages))


def _takes_text(parameters: ModelRequestParameters) -> bool:
    return parameters.allow_text_output and parameters.output_object is None


async def _ask_all(ctx: RunContext[Any], output: Any) -> Verdict:
    outcome = Verdict.allow()
    for guard in Run.of(ctx).all(OutputGuard):
        verdict = await ask(guard.guard, ctx, output=output)
        if not verdict.passes:
            return verdict
        if verdict.action == "rewrite":
            output = masked(verdict.value, Run.of(ctx).masker)
            outcome = Verdict.rewrite(output)
    return outcome


async def _has_new_message(ctx: RunContext[Any]) -> bool:
    """Whether the run was stopped at this output before, and someone has answered that."""
    if not (run := Run.of(ctx)).is_durable:
        return False
    log = await run.store.read(events.read, runs.stream(run.id))
    since = [event.kind for event in log if event.data.get("step") == ctx.run_step]
    return "stopped" in since and "message" in since[since.index("stopped") :]
