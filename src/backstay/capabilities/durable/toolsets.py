"""Recording tool calls, whichever toolset they belong to.

pydantic-ai knows how to encode a call's outcome, with its retries, deferrals and the messages and
events that it sent, but does so only for toolsets that had an id when the agent was built. So we
register one such toolset, the `ProxyToolset`, and pass every call through it.
"""

from base64 import b64decode, b64encode
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset
from pydantic_core import SchemaValidator, core_schema

from backstay.capabilities.durable.tool_calls import ProxiedCall
from backstay.runtime.journal import Journal
from backstay.runtime.masking import OPAQUE
from backstay.runtime.nesting import flattened
from backstay.runtime.run import recorder_of

_ANY_ARGUMENTS = SchemaValidator(core_schema.any_schema())

_in_code: ContextVar[Journal | None] = ContextVar("backstay_in_code", default=None)


class ProxyToolset(FunctionToolset[Any]):
    recorded: AbstractToolset[Any]
    """This toolset as pydantic-ai wraps it. Calls on it arrive in `record_call`, then here."""

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        assert isinstance(tool, ProxiedCall)
        return await tool.body(ctx)


@dataclass
class RecordedTools(WrapperToolset[Any]):
    relay: ProxyToolset

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        async def body(ctx: RunContext[Any]) -> Any:
            if tool.toolset is self:
                raise ToolFailed(f"The tool {name!r} is no longer available.")
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)

        async def boxed(ctx: RunContext[Any]) -> Any:
            result = flattened(await body(ctx))
            # JSON would turn bytes into text.
            return {OPAQUE: b64encode(result).decode()} if isinstance(result, bytes) else result

        journal = recorder_of(ctx)
        if journal is None or journal.inside_work:
            return await body(ctx)
        journal.calls.reached.add(str(ctx.tool_call_id))
        if not self._records(tool.tool_def, journal):
            return await body(ctx)
        call = ProxiedCall(
            toolset=tool.toolset,
            tool_def=tool.tool_def,
            max_retries=tool.max_retries,
            args_validator=tool.args_validator,
            body=boxed,
            journal=journal,
            from_code=_in_code.get() is journal,
        )
        result = await self.relay.recorded.call_tool(name, tool_args, ctx, call)
        return (
            b64decode(result[OPAQUE]) if isinstance(result, dict) and OPAQUE in result else result
        )

    def _records(self, tool: ToolDefinition, journal: Journal) -> bool:
        return tool.durable is not False


class InnerTools(RecordedTools):
    """Around the agent's toolsets, inside other wrappers: sees the calls made from code mode."""

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        if journal := recorder_of(ctx):
            journal.inner_tools = set(tools)
        return tools


class OuterTools(RecordedTools):
    """Around all other wrappers: sees the tools that they add."""

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        """Tools that were called at this step stay callable, though the agent has lost them."""
        tools = await super().get_tools(ctx)
        journal = recorder_of(ctx)
        called = journal.unclaimed(ctx.run_step, "tool") if journal else []
        known = {*tools, *journal.inner_tools} if journal else set()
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

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        journal = recorder_of(ctx)
        if journal is None or name in journal.inner_tools or not _runs_code(tool.tool_def):
            return await super().call_tool(name, tool_args, ctx, tool)
        token = _in_code.set(journal)
        try:
            return await super().call_tool(name, tool_args, ctx, tool)
        finally:
            _in_code.reset(token)

    def _records(self, tool: ToolDefinition, journal: Journal) -> bool:
        # These only call other tools or change the run's own state, which replay must rebuild.
        drives_the_run = tool.tool_kind in ("tool-search", "capability-load") or _runs_code(tool)
        is_inner = tool.name in journal.inner_tools
        return super()._records(tool, journal) and not drives_the_run and not is_inner


def _runs_code(tool: ToolDefinition) -> bool:
    return tool.tool_kind is not None and "code_arg_name" in (tool.metadata or {})
