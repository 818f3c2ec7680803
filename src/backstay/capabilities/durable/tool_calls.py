"""Recording tool calls: when one is replayed, when it runs, and when it must not.

pydantic-ai knows how to encode a call's outcome, with its retries, deferrals and the messages and
events that it sent, but does so only for toolsets that had an id when the agent was built. So we
register one such toolset, the `ProxyToolset`, and pass every call through it:

    OuterTools or InnerTools > pydantic-ai > record_call > ProxyToolset > the tool's own toolset
"""

import asyncio
import logging
import uuid
from base64 import b64decode, b64encode
from collections.abc import Awaitable, Callable, Collection, Coroutine, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import anyio
from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.exceptions import CallDeferred, ToolFailed
from pydantic_ai.messages import ModelMessage, ToolReturnPart
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset
from pydantic_core import SchemaValidator, core_schema

from backstay.capabilities.approvals.asking import PAUSED
from backstay.core import limits
from backstay.core.codec import digest
from backstay.core.errors import NotReplayable
from backstay.core.requests import RunPaused
from backstay.core.text import well_formed
from backstay.runtime import fingerprints
from backstay.runtime.context_vars import bound
from backstay.runtime.history import swapped, unanswered
from backstay.runtime.journal import Record, StepHandle, Work, running_step
from backstay.runtime.nesting import flattened
from backstay.runtime.notes import UNKNOWN_OUTCOME
from backstay.runtime.run import Run
from backstay.runtime.upstream import loads_tools, runs_code
from backstay.store.journal import OPAQUE

T = TypeVar("T")
logger = logging.getLogger("backstay")

_NOT_RECORDED = "No result of this call is on record, and it was not run again."
_RAN_EARLIER = "This call was made, but its result is now withheld: {}"
_ANY_ARGUMENTS = SchemaValidator(core_schema.any_schema())
_in_code: ContextVar[Run | None] = ContextVar("backstay_in_code", default=None)


@dataclass
class StepCalls:
    """What has become of the current step's tool calls on this attempt, by call id."""

    given: dict[str, Any] = field(default_factory=dict)
    validated: dict[str, Any] = field(default_factory=dict)
    reached: set[str] = field(default_factory=set)
    """The calls that no hook stopped on the way to their tool."""
    withheld: set[str] = field(default_factory=set)
    """The calls that were skipped, because an earlier attempt went on without running them."""
    raised: list[StepHandle] = field(default_factory=list)


@dataclass
class ToolCalls:
    """The state of a durable run's tool calls."""

    step: StepCalls = field(default_factory=StepCalls)
    inner_tools: Collection[str] = ()
    running: set[asyncio.Task[Any]] = field(default_factory=set)
    stand_in: Callable[[StepHandle, Work], Awaitable[Record | None]] | None = None
    """Does the work of each call, for a test that replays an exported run."""


@dataclass(kw_only=True)
class ProxiedCall(ToolsetTool[Any]):
    """A tool as it is handed to the proxy, with the `body` that calls the real one."""

    body: Callable[[RunContext[Any]], Awaitable[Any]]
    run: Run


class ProxyToolset(FunctionToolset[Any]):
    """The one toolset that is registered with pydantic-ai. It runs any `ProxiedCall`."""

    recorded: AbstractToolset[Any]
    """This toolset as pydantic-ai wraps it. Calls on it arrive in `record_call`, then here."""

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        assert isinstance(tool, ProxiedCall)
        return await tool.body(ctx)


@dataclass
class RecordedTools(WrapperToolset[Any]):
    """Sends the calls of the toolset that it wraps through the proxy."""

    proxy: ProxyToolset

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

        run = Run.of(ctx)
        if run.is_durable and run.stored_journal.inside_work:
            return await body(ctx)
        await run.check_cancelled()
        if not run.is_durable:  # a hook's call, after the run has ended
            return await body(ctx)
        calls = run.state(ToolCalls)
        calls.step.reached.add(str(ctx.tool_call_id))
        if not self._records(tool.tool_def, calls):
            return await body(ctx)
        call = ProxiedCall(
            toolset=tool.toolset,
            tool_def=tool.tool_def,
            max_retries=tool.max_retries,
            args_validator=tool.args_validator,
            body=boxed,
            run=run,
        )
        result = await self.proxy.recorded.call_tool(name, tool_args, ctx, call)
        is_boxed = isinstance(result, dict) and OPAQUE in result
        return b64decode(result[OPAQUE]) if is_boxed else result

    def _records(self, tool: ToolDefinition, calls: ToolCalls) -> bool:
        return tool.durable is not False


class InnerTools(RecordedTools):
    """Wraps the agent's toolsets, inside other wrappers, and so sees the calls of code mode."""

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        Run.of(ctx).state(ToolCalls).inner_tools = set(tools)
        return tools


class OuterTools(RecordedTools):
    """Wraps all other wrappers, and so sees the tools that they add."""

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        """Add stand-ins for tools that were called at this step and have since been removed."""
        tools, run = await super().get_tools(ctx), Run.of(ctx)
        called = {entry.content()["name"] for entry in run.journal.unclaimed(ctx.run_step, "tool")}
        return tools | {
            name: ToolsetTool(
                toolset=self,
                tool_def=ToolDefinition(name=name),
                max_retries=0,
                args_validator=_ANY_ARGUMENTS,
            )
            for name in called - {*tools, *run.state(ToolCalls).inner_tools}
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        run = Run.of(ctx)
        is_code = name not in run.state(ToolCalls).inner_tools and runs_code(tool.tool_def)
        with bound(_in_code, run) if is_code else nullcontext():
            return await super().call_tool(name, tool_args, ctx, tool)

    def _records(self, tool: ToolDefinition, calls: ToolCalls) -> bool:
        # These only call other tools or change the run's own state, which replay must rebuild.
        drives_the_run = loads_tools(tool) or runs_code(tool)
        is_inner = tool.name in calls.inner_tools
        return super()._records(tool, calls) and not drives_the_run and not is_inner


async def record_call(
    call: ProxiedCall,
    args: dict[str, Any],
    ctx: RunContext[Any],
    make: Callable[[ProxiedCall], Awaitable[Any]],
    encode: Callable[[Any], object],
) -> object:
    """The encoded outcome of a tool call, from the journal or from making it now."""
    run, tool, call_id = call.run, call.tool_def, str(ctx.tool_call_id)
    await run.check_cancelled()  # again, as other tasks may have run since `call_tool`
    journal, calls, from_code = run.stored_journal, run.state(ToolCalls), _in_code.get() is run
    step = journal.step(ctx.run_step, _name(tool, args, calls.step, call_id, from_code))
    step.label = {"name": tool.name, "id": call_id}

    async def work() -> Record:
        await journal.store.flush()
        outcome = await make(call)
        try:
            return {"value": encode(outcome)}
        except (TypeError, ValueError) as error:
            raise NotReplayable(
                f"The result of tool {tool.name!r} cannot be recorded: {error}. "
                "Return text, JSON data, a Pydantic model or BinaryContent."
            ) from error

    async def failure(message: str) -> Record:
        async def body(ctx: RunContext[Any]) -> None:
            raise ToolFailed(message)

        return {"value": encode(await make(replace(call, body=body)))}

    async def unknown() -> Record:
        await run.report("unknown_outcome", tool=tool.name, step=ctx.run_step)
        return await failure(UNKNOWN_OUTCOME)

    async def withheld() -> Record:
        # The model has acted on how this call went. Whatever hooks would decide today, it stands.
        calls.step.withheld.add(call_id)
        return await failure(UNKNOWN_OUTCOME if step.state else _NOT_RECORDED)

    async def outcome() -> object:
        if_cut_off = None if _may_repeat(tool) else unknown
        try:
            record = await step.run(
                partial(calls.stand_in, step, work) if calls.stand_in else work,
                if_cut_off=if_cut_off,
                if_past=withheld,
                keep_errors=True,
            )
        except RunPaused as paused:
            # A run inside this call waits. Deferring the call lets its siblings finish first.
            run.waiting += paused.requests
            raise CallDeferred({PAUSED: True}) from None
        finally:
            calls.step.raised += [step] * bool(step.error)
        return record and record["value"]

    if not step.is_open:
        return await outcome()
    await run.drain.admit()
    if not (step.found or from_code) and call_id in journal.recorded_calls(ctx.run_step):
        logger.warning("Run %r calls %s again, with changed arguments.", run.id, tool.name)
        await run.report("arguments_changed", tool=tool.name, step=ctx.run_step)
    return await (outcome() if _may_repeat(tool) else _with_grace(run, outcome()))


async def restore_results(ctx: RunContext[Any], messages: list[ModelMessage]) -> list[ModelMessage]:
    """Correct the last step's tool results to what happened on the attempt that made them."""
    run, step = Run.of(ctx), ctx.run_step
    ran_earlier, state = run.journal.recorded_calls(step - 1), run.state(ToolCalls)
    calls, state.step = state.step, StepCalls()
    for raised in calls.raised:  # a hook made a result of the error, or we would not be here
        await raised.mark_handled()
    results: list[Any] = [part for part in unanswered(messages) if isinstance(part, ToolReturnPart)]

    async def verdicts() -> dict[str, list[str]]:
        return {
            part.tool_call_id: [
                part.outcome,
                well_formed(part.model_response_str(wrap_if_error=False)),
            ]
            for part in results
            if part.tool_call_id not in calls.reached and step > 1
        }

    recorded = await run.journal.input(ctx, "verdicts", verdicts) or {}
    swaps = {}
    for part in results:
        if part.tool_call_id in calls.withheld and part.tool_call_id in recorded:
            outcome, content = recorded[part.tool_call_id]
            swaps[id(part)] = replace(part, outcome=outcome, content=content)
        elif part.tool_call_id in ran_earlier - calls.reached and part.outcome != "success":
            swaps[id(part)] = replace(part, content=_RAN_EARLIER.format(part.content))
    return [swapped(message, swaps) for message in messages] if swaps else messages


def idempotency_key(ctx: RunContext[Any]) -> str:
    """A key for the tool call in progress: the same on every attempt, and for no other call."""
    step = running_step.get()
    call = step.key if step and step.journal.run_id == ctx.run_id else ctx.tool_call_id
    return str(uuid.uuid5(uuid.NAMESPACE_OID, repr((ctx.run_id, ctx.run_step, call))))


async def drain_calls(calls: Sequence[asyncio.Task[Any]]) -> None:
    """Give calls a moment to finish, then cancel them: their outcome would otherwise be unknown."""
    if not calls:
        return
    with anyio.CancelScope(shield=True):
        try:
            await asyncio.wait(calls, timeout=limits.GRACE_SECONDS)
        finally:
            for call in calls:
                call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)


async def _with_grace(run: Run, work: Coroutine[Any, Any, T]) -> T:
    task = asyncio.create_task(work)
    for running in (run.state(ToolCalls).running, run.drain.calls):
        running.add(task)
        task.add_done_callback(running.discard)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await drain_calls([task])
        raise


def _name(
    tool: ToolDefinition, args: dict[str, Any], calls: StepCalls, call_id: str, from_code: bool
) -> str:
    """A call's name in the journal: a digest of its arguments, and of hooks' changes to them.

    What validation added is left out, since defaults may come from the clock or from chance.
    """
    final = fingerprints.stable(args)
    rewritten = fingerprints.difference(calls.validated.get(call_id, final), final)
    # The ids of calls that code makes follow the order in which earlier ones happened to finish.
    known_id = None if from_code else call_id
    return f"tool:{digest([tool.name, known_id, calls.given.get(call_id, final), rewritten])}"


def _may_repeat(tool: ToolDefinition) -> bool:
    return bool(tool.annotations and (tool.annotations.read_only or tool.annotations.idempotent))
