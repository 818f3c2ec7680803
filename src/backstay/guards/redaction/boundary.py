"""The inner half of `Redact`: next to the model and the tools, inside the journal."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError
from pydantic_ai import AgentRunResult, RunContext, ToolDefinition
from pydantic_ai.capabilities import WrapRunHandler
from pydantic_ai.exceptions import ModelRetry
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    ModelResponsePart,
    ModelResponseStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, StreamedResponse
from pydantic_ai.settings import ModelSettings
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset
from pydantic_ai.usage import RequestUsage

from backstay.core.masking import Masker, Rules, Trickle, restore
from backstay.guards.redaction import unmask
from backstay.guards.redaction.history import HistoryMasker
from backstay.guards.redaction.unmask import Vault, placeholders_in
from backstay.runtime.history import unanswered_from
from backstay.runtime.masking import changed, masked, masked_error
from backstay.runtime.model_layer import ModelCall, ModelLayer
from backstay.runtime.nesting import flattened, void_deep_calls
from backstay.runtime.provider import SideRequestFeature
from backstay.runtime.run import Run
from backstay.runtime.secret_fields import masked_data
from backstay.runtime.side_requests import Layer, opened, passed
from backstay.runtime.upstream import StreamProxy


@dataclass
class RedactBoundary(SideRequestFeature):
    """Masks what crosses to and from the model and the tools."""

    rules: Rules
    vault: Vault
    reveal: Collection[str]
    ctx: RunContext[Any] | None = field(default=None, init=False, repr=False)
    history: HistoryMasker = field(init=False, repr=False)
    _kept: set[str] = field(default_factory=set, init=False, repr=False)

    backstay_stage = "boundary"
    is_inherited = False  # the `Redact` that a child inherits brings its own

    def join(self, run: Run) -> None:
        self.history, self._kept = HistoryMasker(self.rules), set()

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        with self.side_layer(ctx, ("mask", id(self.rules)), self.get_wrapper_model):
            return await handler()

    async def before_run(self, ctx: RunContext[Any]) -> None:
        self.ctx = ctx
        # A history may come from another conversation, whose values pruning must not take.
        names = placeholders_in(ctx.messages) if self.reveal else unmask.model_generated(ctx)
        await self.vault.save(ctx, names)

    def get_wrapper_model(self, model: Model) -> Model:
        return _MaskedModel(model, self)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _MaskedTools(toolset, self)

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        start = unanswered_from(messages)  # where other capabilities add things
        newest = masked(messages[start:], self.rules)
        if self.reveal and not placeholders_in(newest) <= self._kept:  # as in a person's message
            await self.keep(ctx, newest)
        return [*messages[:start], *newest]

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Mask the instructions, which are stored with the history next."""
        parameters = request_context.model_request_parameters
        parts = masked(parameters.instruction_parts, self.rules)
        if parts is not parameters.instruction_parts:
            request_context.model_request_parameters = replace(parameters, instruction_parts=parts)
        return request_context

    async def keep(self, ctx: RunContext[Any], value: object) -> Any:
        """Mask a value, and keep what is taken out of it where a tool may need that."""
        safe = masked_data(value, self.rules)
        if self.reveal:
            await self.vault.save(ctx, names := placeholders_in(safe))
            self._kept |= names
        return safe

    async def mask_response(self, response: ModelResponse) -> ModelResponse:
        void_deep_calls(response)
        safe = masked(response, self.rules)
        if safe is response or not (own := unmask.model_generated_in(response, self.rules)):
            return safe
        for name, value in own.items():
            self.vault.remember(name, value)
        if self.ctx is not None:
            await self.vault.save(self.ctx, set(own))
        return unmask.with_model_generated(safe, own)

    async def values_of(self, ctx: RunContext[Any], names: set[str]) -> dict[str, str]:
        """The values of those placeholders that are known."""
        given = self.rules.given() if names else {}
        found = {name: given.get(name) or await self.vault.recall(ctx, name) for name in names}
        return {name: value for name, value in found.items() if value is not None}


class _MaskedModel(ModelLayer):
    """Masks each request on its way out, and each response on its way in."""

    def __init__(self, wrapped: Model, boundary: RedactBoundary) -> None:
        super().__init__(wrapped)
        self._boundary = boundary
        self._layer: Layer = "mask", id(boundary.rules)

    def outgoing(self, call: ModelCall) -> ModelCall:
        rules = self._boundary.rules
        parameters = replace(
            call.parameters,
            instruction_parts=masked(call.parameters.instruction_parts, rules),
            function_tools=[
                tool
                if (text := masked(tool.description, rules)) is tool.description
                else replace(tool, description=text)
                for tool in call.parameters.function_tools
            ],
        )
        return call._replace(
            messages=self._boundary.history.masked(call.messages), parameters=parameters
        )

    async def send(self, call: ModelCall) -> ModelResponse:
        with passed(self._layer):
            response = await super().send(call)
        return await self._boundary.mask_response(response)

    @asynccontextmanager
    async def stream(self, call: ModelCall) -> AsyncIterator[StreamedResponse]:
        async with opened(super().stream(call), self._layer) as stream:
            yield MaskedStream(stream, self._boundary.rules, self._boundary.mask_response)

    async def count_tokens(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> RequestUsage:
        call = self.outgoing(ModelCall(messages, model_settings, model_request_parameters))
        return await self.wrapped.count_tokens(call.messages, call.settings, call.parameters)

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        request = request_context
        call = self.outgoing(ModelCall(request.messages, None, request.model_request_parameters))
        request.messages, request.model_request_parameters = call.messages, call.parameters
        instructions = masked(instructions, self._boundary.rules)
        return await self.wrapped.compact_messages(request, instructions=instructions)


@dataclass
class _MaskedTools(WrapperToolset[Any]):
    """Puts real values into a call's arguments where allowed, and masks its result."""

    boundary: RedactBoundary

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        tool_args = await self._revealed(ctx, tool.tool_def, tool_args)
        try:
            result = await super().call_tool(name, tool_args, ctx, tool)
        except Exception as error:
            safe = masked_error(error, self.boundary.rules)
            await self.boundary.keep(ctx, str(safe))
            if safe is error:
                raise
            is_retry = isinstance(error, ValidationError)
            failure = ModelRetry(str(safe)) if is_retry else safe
        else:
            return await self.boundary.keep(ctx, flattened(result))
        raise failure  # out here, so that the first error is not its context

    async def _revealed(
        self, ctx: RunContext[Any], tool: ToolDefinition, args: dict[str, Any]
    ) -> dict[str, Any]:
        """The arguments with the real values that this tool may be given."""
        given = unmask.without_sought(tool, args)
        if sought := placeholders_in([args[key] for key in args.keys() - given.keys()]):
            # Out of its file, a passage may have been taken for a secret that it is not there.
            typed = await self.boundary.values_of(ctx, sought & unmask.model_generated(ctx))
            old = restore(args["old_string"], typed)
            if self.boundary.rules.mask(old) == args["old_string"]:
                args = {**args, "old_string": old}
        if not (names := placeholders_in(given)):
            return args
        own = names & unmask.model_generated(ctx)
        values = await self.boundary.values_of(
            ctx, names if tool.name in self.boundary.reveal else own
        )
        for name in sorted(own & values.keys()):
            unmask.check_model_generated(tool, given, name, values[name])
        given = changed(given, lambda text: restore(text, values))
        everyone = Run.of(ctx).all(RedactBoundary)
        if everyone[-1].rules is self.boundary.rules and (left := placeholders_in(given)):
            is_allowed = any(tool.name in boundary.reveal for boundary in everyone)
            unmask.check_left(tool, args, min(left), is_allowed=is_allowed)
        return {**args, **given}


class MaskedStream(StreamProxy):
    """A masked stream. Text is delayed a little, and other parts are sent once whole."""

    adds_events = True

    def __init__(
        self,
        source: StreamedResponse,
        masker: Masker,
        finish: Callable[[ModelResponse], Awaitable[ModelResponse]],
    ) -> None:
        super().__init__(source)
        self._masker = masker
        self._finish = finish
        self._whole: ModelResponse | None = None
        self._sent = 0
        self._text: Trickle | None = None

    async def events(self) -> AsyncIterator[ModelResponseStreamEvent]:
        async for event in self.source:
            for safe in self._follow(event):
                yield self.applied(safe)
        if self.cancelled:  # what is held back may be the first half of a secret
            return
        whole = await self._finish(self.source.get())
        rest = list(enumerate(whole.parts))[self._sent :]
        for safe in (*self._end_text(), *(PartStartEvent(index=i, part=p) for i, p in rest)):
            yield self.applied(safe)
        self._whole = whole

    def _follow(self, event: ModelResponseStreamEvent) -> Iterator[ModelResponseStreamEvent]:
        match event:
            case PartStartEvent(index=index, part=TextPart() as part) if index >= self._sent:
                earlier = self.source.get().parts[self._sent : index]
                # The arguments of a call may still be growing, so all after it waits for the end.
                if len(earlier) == index - self._sent and not any(map(_may_grow, earlier)):
                    yield from self._end_text()
                    for place, before in enumerate(earlier, self._sent):
                        yield PartStartEvent(index=place, part=masked(before, self._masker))
                    self._sent, self._text = index + 1, Trickle(self._masker)
                    start = replace(part, content=self._text.feed(part.content))
                    yield PartStartEvent(index=index, part=start)
            case PartDeltaEvent(index=index, delta=TextPartDelta(content_delta=piece)):
                if self._text is not None and index == self._sent - 1:
                    yield from self._delta(self._text.feed(piece))

    def _end_text(self) -> Iterator[ModelResponseStreamEvent]:
        text, self._text = self._text, None
        return self._delta(text.finish() if text else "")

    def _delta(self, text: str) -> Iterator[ModelResponseStreamEvent]:
        if text:
            yield PartDeltaEvent(index=self._sent - 1, delta=TextPartDelta(text))

    def get(self) -> ModelResponse:
        if self._whole is not None:  # the source learns its cost only as it is closed
            return replace(self._whole, usage=self.usage)
        so_far = StreamedResponse.get(self)
        return replace(self.source.get(), parts=so_far.parts, state=so_far.state)


def _may_grow(part: ModelResponsePart) -> bool:
    return part.part_kind == "tool-call"
