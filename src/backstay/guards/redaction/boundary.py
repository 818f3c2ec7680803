"""The inner half of `Redact`: next to the model and the tools, inside the journal."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError
from pydantic_ai import AgentRunResult, RunContext, ToolDefinition
from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
    WrapModelRequestHandler,
    WrapRunHandler,
)
from pydantic_ai.durable_exec import BaseDurabilityCapability
from pydantic_ai.exceptions import ModelRetry
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset
from pydantic_ai.usage import RequestUsage

from backstay.core.masking import Rules, restore
from backstay.guards.redaction import unmask
from backstay.guards.redaction.fields import masked_fields
from backstay.guards.redaction.streams import MaskedStream
from backstay.guards.redaction.unmask import placeholders_in
from backstay.guards.redaction.vault import Vault
from backstay.runtime.history import unanswered_from
from backstay.runtime.masking import changed, masked, masked_error
from backstay.runtime.nesting import flattened, void_deep_calls
from backstay.runtime.provider import run_model
from backstay.runtime.side_requests import Layer, opened, passed, wrapping_side_requests
from backstay.runtime.stack import find


@dataclass
class RedactBoundary(AbstractCapability[Any]):
    rules: Rules
    vault: Vault
    reveal: Collection[str]
    ctx: RunContext[Any] | None = field(default=None, init=False, repr=False)
    _kept: set[str] = field(default_factory=set, init=False, repr=False)

    checkpointed = ()

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost", wrapped_by=[BaseDurabilityCapability])

    def for_subagent(self, ctx: RunContext[Any]) -> None:
        """The `Redact` that a child inherits brings its own."""

    async def for_run(self, ctx: RunContext[Any]) -> "RedactBoundary":
        return replace(self)

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        with wrapping_side_requests(("mask", id(self.rules)), self.get_wrapper_model):
            return await handler()

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: WrapModelRequestHandler,
    ) -> ModelResponse:
        request_context.model = run_model(request_context.model)
        return await handler(request_context)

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
        """The history gets these instructions next, and is stored with them."""
        parameters = request_context.model_request_parameters
        parts = masked(parameters.instruction_parts, self.rules)
        if parts is not parameters.instruction_parts:
            request_context.model_request_parameters = replace(parameters, instruction_parts=parts)
        return request_context

    async def keep(self, ctx: RunContext[Any], value: object) -> Any:
        """Mask a value, and keep what is taken out of it where a tool may need that."""
        safe = masked(masked_fields(value, self.rules), self.rules)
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
        """What those placeholders stand for that are known."""
        given = self.rules.given() if names else {}
        found = {name: given.get(name) or await self.vault.recall(ctx, name) for name in names}
        return {name: value for name, value in found.items() if value is not None}


class _MaskedModel(WrapperModel):
    def __init__(self, wrapped: Model, edges: RedactBoundary) -> None:
        super().__init__(wrapped)
        self._edges = edges
        self._layer: Layer = "mask", id(edges.rules)

    def _masked(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> tuple[list[ModelMessage], ModelSettings | None, ModelRequestParameters]:
        rules = self._edges.rules
        parameters = replace(
            parameters,
            instruction_parts=masked(parameters.instruction_parts, rules),
            function_tools=[
                tool
                if (text := masked(tool.description, rules)) is tool.description
                else replace(tool, description=text)
                for tool in parameters.function_tools
            ],
        )
        return masked(messages, rules), settings, parameters

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        request = self._masked(messages, model_settings, model_request_parameters)
        with passed(self._layer):
            response = await self.wrapped.request(*request)
        return await self._edges.mask_response(response)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        request = self._masked(messages, model_settings, model_request_parameters)
        async with opened(
            self.wrapped.request_stream(*request, run_context), self._layer
        ) as stream:
            yield MaskedStream(stream, self._edges.rules, self._edges.mask_response)

    async def count_tokens(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> RequestUsage:
        request = self._masked(messages, model_settings, model_request_parameters)
        return await self.wrapped.count_tokens(*request)

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        messages, _, parameters = self._masked(
            request_context.messages, None, request_context.model_request_parameters
        )
        request_context.messages, request_context.model_request_parameters = messages, parameters
        instructions = masked(instructions, self._edges.rules)
        return await self.wrapped.compact_messages(request_context, instructions=instructions)


@dataclass
class _MaskedTools(WrapperToolset[Any]):
    edges: RedactBoundary

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        tool_args = await self._revealed(ctx, tool.tool_def, tool_args)
        try:
            result = await super().call_tool(name, tool_args, ctx, tool)
        except Exception as error:
            safe = masked_error(error, self.edges.rules)
            await self.edges.keep(ctx, str(safe))
            if safe is error:
                raise
            is_retry = isinstance(error, ValidationError)
            failure = ModelRetry(str(safe)) if is_retry else safe
        else:
            return await self.edges.keep(ctx, flattened(result))
        raise failure  # out here, so that the first error is not its context

    async def _revealed(
        self, ctx: RunContext[Any], tool: ToolDefinition, args: dict[str, Any]
    ) -> dict[str, Any]:
        """The arguments with the real values that this tool may be given."""
        given = unmask.without_sought(tool, args)
        if sought := placeholders_in([args[key] for key in args.keys() - given.keys()]):
            # Out of its file, a passage may have been taken for a secret that it is not there.
            typed = await self.edges.values_of(ctx, sought & unmask.model_generated(ctx))
            if (
                self.edges.rules.mask(old := restore(args["old_string"], typed))
                == args["old_string"]
            ):
                args = {**args, "old_string": old}
        if not (names := placeholders_in(given)):
            return args
        own = names & unmask.model_generated(ctx)
        values = await self.edges.values_of(ctx, names if tool.name in self.edges.reveal else own)
        for name in sorted(own & values.keys()):
            unmask.check_model_generated(tool, given, name, values[name])
        given = changed(given, lambda text: restore(text, values))
        everyone = find(ctx.root_capability, RedactBoundary)
        if everyone[-1].rules is self.edges.rules and (left := placeholders_in(given)):
            is_allowed = any(tool.name in edges.reveal for edges in everyone)
            unmask.check_left(tool, args, min(left), is_allowed=is_allowed)
        return {**args, **given}
