"""The inner half of `Redact`: next to the model and the tools, inside the journal."""

import re
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError
from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.durable_exec import BaseDurabilityCapability
from pydantic_ai.exceptions import ModelRetry, ToolFailed
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolAnnotations
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset
from pydantic_ai.usage import RequestUsage

from backstay.agent import notes
from backstay.agent.lineage import parent_of
from backstay.agent.masking import changed, masked, masked_error
from backstay.agent.stack import find
from backstay.core.masking import PLACEHOLDER, Rules, restore
from backstay.guards.streams import MaskedStream
from backstay.guards.vault import Vault

# In a response's metadata: the placeholders of values that the model itself put in its calls.
_OWN = "backstay_own_values"
_PATH_ARGUMENTS = {"path", "file_path", "filename"}
_PLAIN_WORD = re.compile(r"\w[\w.+=@%:-]*")


@dataclass
class Edges(AbstractCapability[Any]):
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

    async def for_run(self, ctx: RunContext[Any]) -> "Edges":
        return replace(self)

    async def before_run(self, ctx: RunContext[Any]) -> None:
        self.ctx = ctx
        # A history may come from another conversation, whose values pruning must not take.
        await self.vault.save(ctx, _placeholders(ctx.messages) if self.reveal else _own_values(ctx))

    def get_wrapper_model(self, model: Model) -> Model:
        return _MaskedModel(model, self)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _MaskedTools(toolset, self)

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        start = notes.unanswered_from(messages)  # where other capabilities add things
        newest = masked(messages[start:], self.rules)
        if self.reveal and not _placeholders(newest) <= self._kept:  # as in a person's message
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
        safe = masked(value, self.rules)
        if self.reveal:
            await self.vault.save(ctx, names := _placeholders(safe))
            self._kept |= names
        return safe

    async def mask_response(self, response: ModelResponse) -> ModelResponse:
        safe = masked(response, self.rules)
        if safe is response:
            return response
        own: dict[str, str] = {}
        for call in response.tool_calls:
            _each_text(call, lambda text: own.update(self.rules.values(text)))
        given = self.rules.given().values()
        # What the model made up is no secret from it, and its calls would be wrong without it.
        own = {name: v for name, v in own.items() if name != v and not _holds(v, given)}
        if not own:
            return safe
        for name, value in own.items():
            self.vault.remember(name, value)
        if self.ctx is not None:
            await self.vault.save(self.ctx, set(own))
        metadata = safe.metadata or {}
        return replace(safe, metadata={**metadata, _OWN: [*metadata.get(_OWN, ()), *own]})

    async def real_arguments(
        self, ctx: RunContext[Any], tool: ToolDefinition, args: dict[str, Any]
    ) -> Any:
        names = _placeholders(args)
        own = names and names & _own_values(ctx)
        names = names if tool.name in self.reveal else own
        values = self.rules.given() if names else {}
        for name in sorted(names - values.keys()):
            if (value := await self.vault.recall(ctx, name)) is not None:
                values[name] = value
        values = {name: value for name, value in values.items() if name in names}
        for name in sorted(own & values.keys()):
            if _could_act_unseen(tool, args, name, values[name]):
                raise ToolFailed(
                    f"{name} looks like a secret, so guards and reviewers were not shown it, and "
                    "nothing was done. Use a value of only letters and digits there."
                )
        return changed(args, lambda text: restore(text, values)) if values else args


class _MaskedModel(WrapperModel):
    def __init__(self, wrapped: Model, edges: Edges) -> None:
        super().__init__(wrapped)
        self._edges = edges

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
        return await self._edges.mask_response(await self.wrapped.request(*request))

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        request = self._masked(messages, model_settings, model_request_parameters)
        async with self.wrapped.request_stream(*request, run_context) as stream:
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
    edges: Edges

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        # Our `edit` looks for this in the file as the model is shown it.
        sought = {"old_string"} if _is_ours(tool.tool_def) else set()
        given = {key: value for key, value in tool_args.items() if key not in sought}
        given = await self.edges.real_arguments(ctx, tool.tool_def, given)
        tool_args = tool_args | given
        everyone = find(ctx.root_capability, Edges)
        if everyone[-1].rules is self.edges.rules and (left := _placeholders(given)):
            if any(name in edges.reveal for edges in everyone):
                raise ToolFailed(f"{min(left)} stands for no known value, so nothing was done.")
            if _would_keep_placeholders(tool.tool_def, tool_args):
                raise ToolFailed(
                    f"{min(left)} stands for a value that this tool may not be given, so nothing "
                    "was done. Leave it out; to change the file that holds it, use edit."
                )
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
            return await self.edges.keep(ctx, result)
        raise failure  # out here, so that the first error is not its context


def _own_values(ctx: RunContext[Any]) -> set[str]:
    """The placeholders of what this run's model, or a parent's, has made up so far."""
    responses = (message for message in ctx.messages if isinstance(message, ModelResponse))
    own = {name for response in responses for name in (response.metadata or {}).get(_OWN, ())}
    return own | _own_values(parent) if (parent := parent_of(ctx)) else own


def _could_act_unseen(tool: ToolDefinition, args: dict[str, Any], name: str, value: str) -> bool:
    """Whether what passed for a secret might be part of a command, a path or a query."""
    if _PLAIN_WORD.fullmatch(value):
        return False
    if _is_ours(tool):  # their other arguments are only text
        return name in _placeholders([args.get(key) for key in ("command", *_PATH_ARGUMENTS)])
    return name.startswith(("[REDACTED:secret:", "[REDACTED:password:"))


def _is_ours(tool: ToolDefinition) -> bool:
    return str(tool.toolset_id).startswith("backstay_")


def _would_keep_placeholders(tool: ToolDefinition, args: dict[str, Any]) -> bool:
    """Whether the tool might write a placeholder over the value that it stands for."""
    if _is_ours(tool):
        return tool.name == "execute"  # our other tools put a file's own values back
    hints = tool.annotations or ToolAnnotations()
    return not hints.read_only and bool(hints.destructive or args.keys() & _PATH_ARGUMENTS)


def _each_text(value: object, visit: Callable[[str], object]) -> None:
    def look(text: str) -> str:
        visit(text)
        return text

    changed(value, look)


def _placeholders(value: object) -> set[str]:
    found: set[str] = set()
    _each_text(value, lambda text: found.update(PLACEHOLDER.findall(text)))
    return found


def _holds(value: str, secrets: Collection[str]) -> bool:
    rules = Rules(lambda: secrets, tokens=False, pii=False, private_key=bytes)
    return bool(rules.spans(value))
