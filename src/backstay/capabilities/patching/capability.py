"""The `PatchToolCallsCapability`, and sending tool names that every provider accepts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from pydantic_ai import RunContext, UserPromptNode
from pydantic_ai.capabilities import AgentNode, RawOutput, RawToolArgs
from pydantic_ai.exceptions import ModelRetry, ToolFailed
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters
from pydantic_ai.output import OutputContext
from pydantic_ai.settings import ModelSettings, ToolOrOutput
from pydantic_ai.toolsets import AbstractToolset

from backstay.capabilities.patching import json_arguments
from backstay.capabilities.patching.history_repair import repair_history, with_unique_ids
from backstay.core.tool_names import tool_name
from backstay.runtime.history import is_result, swapped
from backstay.runtime.model_layer import ModelCall, ModelLayer
from backstay.runtime.nesting import flattened, void_deep_calls
from backstay.runtime.run import Feature, Run

CUT_OFF = (
    "This call was not run: your response reached the output limit before its arguments were "
    "complete. Send less at once, for instance a large file in several parts."
)
_NO_ARGS = {"cut_off": True}


@dataclass
class PatchToolCallsCapability(Feature):
    """Pairs each tool call with one result, under an id of its own, and keeps every real result.

    It also accepts a list or an object that the model sent as a string of JSON.
    """

    id: str | None = field(default="backstay_patching", kw_only=True)

    backstay_stage = "repair"

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return json_arguments.DecodingToolset(toolset)

    def get_wrapper_model(self, model: Model) -> Model | None:
        return PortableNames(model)

    async def before_node_run(
        self, ctx: RunContext[Any], *, node: "AgentNode[Any]"
    ) -> "AgentNode[Any]":
        # pydantic-ai checks the history, and drops stray results, before any request.
        if isinstance(node, UserPromptNode):
            moves_on = node.user_prompt is not None and node.deferred_tool_results is None
            ctx.messages[:] = repair_history(ctx.messages, ctx.model.system, close_last=moves_on)
        return node

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        await Run.of(ctx).journal.applies(ctx, json_arguments.RULE)
        return repair_history(messages, ctx.model.system, close_last=True)

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        void_deep_calls(response)
        response = with_own_names(response, request_context.model_request_parameters)
        last = response.parts[-1] if response.parts else None
        if isinstance(last, ToolCallPart) and _was_cut_off(last, [response]):
            # Half of a JSON text would end the run here, and be refused by providers later.
            call: Any = last
            response = replace(response, parts=[*response.parts[:-1], replace(call, args=_NO_ARGS)])
        return with_unique_ids(response, set(), foreign=False)

    async def before_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, args: RawToolArgs, **_: Any
    ) -> RawToolArgs:
        if _was_cut_off(call, ctx.messages):
            raise ToolFailed(CUT_OFF)
        return args

    async def after_tool_execute(self, ctx: RunContext[Any], *, result: Any, **_: Any) -> Any:
        return flattened(result)

    async def before_output_validate(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: RawOutput
    ) -> RawOutput:
        call, tool = output_context.tool_call, output_context.tool_def
        if call is None or tool is None or ctx.partial_output:
            return output
        if _was_cut_off(call, ctx.messages):
            raise ModelRetry(CUT_OFF)
        return json_arguments.decoded(Run.of(ctx), output, tool.parameters_json_schema)


def _was_cut_off(call: ToolCallPart, messages: Sequence[ModelMessage]) -> bool:
    last = messages[-1] if messages else None
    if not isinstance(last, ModelResponse) or last.finish_reason != "length":
        return False
    if getattr(last.parts[-1], "tool_call_id", None) != call.tool_call_id:
        return False
    try:  # text that parses is whole; a dict may have been made from a part
        call.args_as_dict(raise_if_invalid=True)
    except (ValueError, AssertionError):
        return True
    return not (isinstance(call.args, str) and call.args)


class PortableNames(ModelLayer):
    """Renames tools only in what is sent, so rules and hooks still see their own names."""

    def outgoing(self, call: ModelCall) -> ModelCall:
        parameters, parts = call.parameters, (p for message in call.messages for p in message.parts)
        named: list[Any] = [p for p in parts if isinstance(p, ToolCallPart) or is_result(p)]
        # The results of a search for tools name the deferred ones too, so those keep theirs.
        names = {p.tool_name for p in named} | parameters.tool_defs.keys()
        offered = parameters.tool_defs.values()
        names -= {tool.name for tool in offered if tool.defer_loading or tool.kind == "output"}
        if not (new := {name: _portable(name) for name in names if _portable(name) != name}):
            return call
        swaps = {id(p): replace(p, tool_name=new[p.tool_name]) for p in named if p.tool_name in new}
        tools = [
            replace(tool, name=new.get(tool.name, tool.name)) for tool in parameters.function_tools
        ]
        settings: ModelSettings = {**(call.settings or {})}
        match settings.get("tool_choice"):
            case list(chosen):
                settings["tool_choice"] = [new.get(name, name) for name in chosen]
            case ToolOrOutput(chosen):
                settings["tool_choice"] = ToolOrOutput([new.get(name, name) for name in chosen])
        messages = [swapped(message, swaps) for message in call.messages]
        return ModelCall(messages, settings, replace(parameters, function_tools=tools), call.ctx)


def with_own_names(response: ModelResponse, parameters: ModelRequestParameters) -> ModelResponse:
    own = {_portable(tool.name): tool.name for tool in parameters.function_tools}
    calls = (c for c in response.tool_calls if own.get(c.tool_name, c.tool_name) != c.tool_name)
    swaps = {id(call): replace(call, tool_name=own[call.tool_name]) for call in calls}
    return swapped(response, swaps) if swaps else response


@lru_cache(maxsize=1_024)
def _portable(name: str) -> str:
    return tool_name(None, name)
