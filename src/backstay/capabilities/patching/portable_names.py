"""Sending tools and their calls under names that every provider accepts."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.settings import ModelSettings, ToolOrOutput

from backstay.core.tool_names import tool_name
from backstay.runtime.history import is_result, swapped
from backstay.runtime.model_layer import ModelCall, ModelLayer, OpenStream


class PortableNames(ModelLayer):
    """Renames only what is sent, so that rules and hooks still know a tool by its own name."""

    async def send(self, call: ModelCall) -> ModelResponse:
        return await _renamed(call).send(self.wrapped)

    def stream(self, call: ModelCall) -> OpenStream:
        return _renamed(call).stream(self.wrapped)


def with_own_names(response: ModelResponse, parameters: ModelRequestParameters) -> ModelResponse:
    own = {_portable(tool.name): tool.name for tool in parameters.function_tools}
    calls = (c for c in response.tool_calls if own.get(c.tool_name, c.tool_name) != c.tool_name)
    swaps = {id(call): replace(call, tool_name=own[call.tool_name]) for call in calls}
    return swapped(response, swaps) if swaps else response


def _renamed(call: ModelCall) -> ModelCall:
    parameters, parts = call.parameters, (p for message in call.messages for p in message.parts)
    named: list[Any] = [p for p in parts if isinstance(p, ToolCallPart) or is_result(p)]
    # The results of a search for tools name the deferred ones too, so those keep their names.
    names = {p.tool_name for p in named} | parameters.tool_defs.keys()
    names -= {
        t.name for t in parameters.tool_defs.values() if t.defer_loading or t.kind == "output"
    }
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


@lru_cache(maxsize=1_024)
def _portable(name: str) -> str:
    return tool_name(None, name)
