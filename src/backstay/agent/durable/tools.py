"""Recording tool calls, whichever toolset they belong to.

pydantic-ai knows how to encode a call's outcome, with its retries, deferrals and the messages and
events that it sent, but does so only for toolsets that had an id when the agent was built. So we
register one such toolset, the `Relay`, and pass every call through it.
"""

import logging
import uuid
from base64 import b64decode, b64encode
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset
from pydantic_core import SchemaValidator, core_schema

from backstay.agent.durable import failures, identity
from backstay.agent.durable.recorder import Recorder, Slot, running_slot
from backstay.agent.durable.scope import recorder_of
from backstay.core.errors import NotReplayable
from backstay.core.packing import digest

logger = logging.getLogger("backstay")

UNKNOWN_OUTCOME = (
    "The run was interrupted during this call, so its outcome is unknown: it may have taken full "
    "effect, some, or none. It was not repeated. Check what happened before you try it again."
)
_BYTES = "backstay:bytes"
_ANY_ARGUMENTS = SchemaValidator(core_schema.any_schema())

Body = Callable[[RunContext[Any]], Awaitable[Any]]


def idempotency_key(ctx: RunContext[Any]) -> str:
    """A key for the tool call in progress: the same on every attempt, and for no other call."""
    slot = running_slot.get()
    call = slot.key if slot and slot.recorder.run_id == ctx.run_id else ctx.tool_call_id
    return str(uuid.uuid5(uuid.NAMESPACE_OID, repr((ctx.run_id, ctx.run_step, call))))


@dataclass(kw_only=True)
class RelayedCall(ToolsetTool[Any]):
    body: Body
    recorder: Recorder


class Relay(FunctionToolset[Any]):
    recorded: AbstractToolset[Any]
    """This toolset as pydantic-ai wraps it. Calls on it arrive in `record_call`, then here."""

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        assert isinstance(tool, RelayedCall)
        return await tool.body(ctx)


@dataclass
class RecordedTools(WrapperToolset[Any]):
    relay: Relay

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        async def body(ctx: RunContext[Any]) -> Any:
            if tool.toolset is self:
                raise ToolFailed(f"The tool {name!r} is no longer available.")
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)

        async def boxed(ctx: RunContext[Any]) -> Any:
            result = await body(ctx)  # JSON would turn bytes into text
            return {_BYTES: b64encode(result).decode()} if isinstance(result, bytes) else result

        recorder = recorder_of(ctx)
        if recorder is None or recorder.inside_work or not self._records(tool.tool_def, recorder):
            return await body(ctx)
        call = RelayedCall(
            toolset=tool.toolset,
            tool_def=tool.tool_def,
            max_retries=tool.max_retries,
            args_validator=tool.args_validator,
            body=boxed,
            recorder=recorder,
        )
        result = await self.relay.recorded.call_tool(name, tool_args, ctx, call)
        return (
            b64decode(result[_BYTES]) if isinstance(result, dict) and _BYTES in result else result
        )

    def _records(self, tool: ToolDefinition, recorder: Recorder) -> bool:
        return tool.durable is not False


class InnerTools(RecordedTools):
    """Around the agent's toolsets, inside other wrappers: sees the calls made from code mode."""

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        if recorder := recorder_of(ctx):
            recorder.inner_tools = set(tools)
        return tools


class OuterTools(RecordedTools):
    """Around all other wrappers: sees the tools that they add."""

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        """Tools that were called at this step stay callable, though the agent has lost them."""
        tools = await super().get_tools(ctx)
        recorder = recorder_of(ctx)
        called = recorder.unclaimed(ctx.run_step, "tool") if recorder else []
        known = {*tools, *recorder.inner_tools} if recorder else set()
        lost = {entry.content()["name"] for entry in called} - known
        return tools | {
            name: ToolsetTool(
                toolset=self,
                tool_def=ToolDefinition(name=name),
                max_retries=0,
                args_validator=_ANY_ARGUMENTS,
            )
            for name in lost
        }

    def _records(self, tool: ToolDefinition, recorder: Recorder) -> bool:
        # These only call other tools or change the run's own state, which replay must rebuild.
        drives_the_run = tool.tool_kind in ("tool-search", "capability-load") or (
            "code_arg_name" in (tool.metadata or {}) and tool.tool_kind is not None
        )
        is_inner = tool.name in recorder.inner_tools
        return super()._records(tool, recorder) and not drives_the_run and not is_inner


async def record_call(
    call: RelayedCall,
    args: dict[str, Any],
    ctx: RunContext[Any],
    run: Callable[[RelayedCall], Awaitable[Any]],
    encode: Callable[[Any], object],
) -> object:
    """The encoded outcome of a tool call, from the journal or from running it now."""
    recorder, tool = call.recorder, call.tool_def
    label = {"name": tool.name, "id": ctx.tool_call_id}
    slot = await _slot_for(call, args, ctx)
    state = slot.found.state if slot.found else None
    if state == "done":
        return slot.replay()["value"]
    if state == "raised" and ctx.run_step < recorder.answered_steps:
        # The run recovered, and the model has acted on the failure since.
        raise failures.rebuild(slot.replay()["error"])

    if not _may_repeat(tool):
        if state == "started":
            call = replace(call, body=_tell_unknown_outcome)
            await recorder.log("unknown_outcome", tool=tool.name, step=ctx.run_step)
        else:
            await slot.save(label, "started")
    try:
        with slot.running():
            outcome = await run(call)
    except Exception as error:
        await slot.save({**label, "error": failures.describe(error)}, "raised")
        raise
    try:
        value = encode(outcome)
    except (TypeError, ValueError) as error:
        raise NotReplayable(
            f"The result of tool {tool.name!r} cannot be recorded: {error}. "
            "Return text, JSON data, a Pydantic model or BinaryContent."
        ) from error
    await slot.save({**label, "value": value})
    return value


async def _slot_for(call: RelayedCall, args: dict[str, Any], ctx: RunContext[Any]) -> Slot:
    recorder, tool, asked = call.recorder, call.tool_def, _as_asked(ctx)
    if asked is None:
        # Made by code, whose call ids follow the order in which earlier calls happened to finish.
        return recorder.slot(ctx.run_step, f"tool:{digest([tool.name, identity.stable(args)])}")

    chosen = {key: value for key, value in args.items() if not _is_generated(key, tool, asked)}
    name = f"tool:{digest([tool.name, asked.tool_call_id, identity.stable(chosen)])}"
    same_call = [
        entry.key.rpartition(":")[0]
        for entry in recorder.unclaimed(ctx.run_step, "tool")
        if entry.content()["id"] == asked.tool_call_id
    ]
    if same_call and isinstance(call.toolset, OuterTools):
        name = same_call[0]  # a lost tool has no schema to fill in its arguments' defaults
    elif same_call and name not in same_call:
        logger.warning("Run %r calls %s again, with changed arguments.", ctx.run_id, tool.name)
        await recorder.log("arguments_changed", tool=tool.name, step=ctx.run_step)
    return recorder.slot(ctx.run_step, name)


def _as_asked(ctx: RunContext[Any]) -> ToolCallPart | None:
    responses = (m for m in reversed(ctx.messages) if isinstance(m, ModelResponse))
    response = next(responses, None)
    calls = response.tool_calls if response else []
    return next((call for call in calls if call.tool_call_id == ctx.tool_call_id), None)


def _is_generated(argument: str, tool: ToolDefinition, asked: ToolCallPart) -> bool:
    """Whether a default factory made this argument, perhaps from the clock."""
    schema = tool.parameters_json_schema.get("properties", {}).get(argument)
    return (
        isinstance(schema, dict)
        and "default" not in schema
        and argument not in asked.args_as_dict()
    )


def _may_repeat(tool: ToolDefinition) -> bool:
    return bool(tool.annotations and (tool.annotations.read_only or tool.annotations.idempotent))


async def _tell_unknown_outcome(ctx: RunContext[Any]) -> None:
    raise ToolFailed(UNKNOWN_OUTCOME)
