"""The rules for one tool call: when it is replayed, when it runs, and when it must not."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import anyio
from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.exceptions import CallDeferred, ToolFailed
from pydantic_ai.toolsets import ToolsetTool

from backstay.core import limits
from backstay.core.codec import digest
from backstay.core.errors import NotReplayable
from backstay.core.requests import RunPaused
from backstay.runtime import fingerprints, recorded_errors
from backstay.runtime.drain import wait_if_draining
from backstay.runtime.journal import Journal, Step, running_slot
from backstay.runtime.masking import masked_record
from backstay.runtime.notes import UNKNOWN_OUTCOME
from backstay.runtime.run import report

T = TypeVar("T")
logger = logging.getLogger("backstay")

PAUSED = "backstay_paused"
_NOT_RECORDED = "No result of this call is on record, and it was not run again."


@dataclass(kw_only=True)
class ProxiedCall(ToolsetTool[Any]):
    body: Callable[[RunContext[Any]], Awaitable[Any]]
    journal: Journal
    from_code: bool


def idempotency_key(ctx: RunContext[Any]) -> str:
    """A key for the tool call in progress: the same on every attempt, and for no other call."""
    slot = running_slot.get()
    call = slot.key if slot and slot.journal.run_id == ctx.run_id else ctx.tool_call_id
    return str(uuid.uuid5(uuid.NAMESPACE_OID, repr((ctx.run_id, ctx.run_step, call))))


async def record_call(
    call: ProxiedCall,
    args: dict[str, Any],
    ctx: RunContext[Any],
    run: Callable[[ProxiedCall], Awaitable[Any]],
    encode: Callable[[Any], object],
) -> object:
    """The encoded outcome of a tool call, from the journal or from running it now."""
    journal, tool, call_id = call.journal, call.tool_def, str(ctx.tool_call_id)
    label = {"name": tool.name, "id": call_id}
    slot = _slot_for(call, args, ctx)
    slot.call_id = call_id
    state = slot.found.state if slot.found else None
    if state == "done":
        return slot.replay()["value"]
    is_handled = state == "raised" and slot.found and slot.found.content().get("handled")
    if is_handled or journal.is_past(ctx.run_step):
        # The model has acted on how this call went. Whatever hooks would decide today, it stands.
        if state == "raised":
            raise recorded_errors.rebuild(slot.replay()["error"])
        journal.calls.withheld.add(call_id)
        return encode(await run(_failing(call, UNKNOWN_OUTCOME if state else _NOT_RECORDED)))

    await wait_if_draining()
    if state is None and not call.from_code and call_id in journal.recorded_calls(ctx.run_step):
        logger.warning("Run %r calls %s again, with changed arguments.", ctx.run_id, tool.name)
        await report(ctx, "arguments_changed", tool=tool.name, step=ctx.run_step)
    if state == "started" and not _may_repeat(tool):
        call = _failing(call, UNKNOWN_OUTCOME)
        await report(ctx, "unknown_outcome", tool=tool.name, step=ctx.run_step)
    elif not _may_repeat(tool):
        await slot.save(label, "started")
    await journal.store.flush()

    async def run_and_save() -> object:
        try:
            with slot.running():
                outcome = await run(call)
        except RunPaused as paused:
            # A run inside this call waits. Deferring the call lets its siblings finish first.
            await slot.save(label, "paused")
            journal.waiting += paused.requests
            raise CallDeferred({PAUSED: True}) from None
        except Exception as error:
            described = masked_record(recorded_errors.describe(error), journal.masker)
            await slot.save(record := {**label, "error": described}, "raised")
            journal.calls.raised.append((slot, record))
            raise
        try:
            value = masked_record(encode(outcome), journal.masker)  # with what the tool sent
        except (TypeError, ValueError) as error:
            raise NotReplayable(
                f"The result of tool {tool.name!r} cannot be recorded: {error}. "
                "Return text, JSON data, a Pydantic model or BinaryContent."
            ) from error
        await slot.save({**label, "value": value})
        return value

    return await (run_and_save() if _may_repeat(tool) else _with_grace(journal, run_and_save()))


def _slot_for(call: ProxiedCall, args: dict[str, Any], ctx: RunContext[Any]) -> Step:
    """A call is known by the arguments that it was given, and by what hooks made of them.

    What validation added is left out, since defaults may come from the clock or from chance.
    """
    calls, call_id = call.journal.calls, str(ctx.tool_call_id)
    final = fingerprints.stable(args)
    given = calls.given.get(call_id, final)
    rewritten = fingerprints.difference(calls.validated.get(call_id, final), final)
    # The ids of calls that code makes follow the order in which earlier ones happened to finish.
    name = digest([call.tool_def.name, None if call.from_code else call_id, given, rewritten])
    return call.journal.slot(ctx.run_step, f"tool:{name}")


def _may_repeat(tool: ToolDefinition) -> bool:
    return bool(tool.annotations and (tool.annotations.read_only or tool.annotations.idempotent))


def _failing(call: ProxiedCall, message: str) -> ProxiedCall:
    async def body(ctx: RunContext[Any]) -> None:
        raise ToolFailed(message)

    return replace(call, body=body)


async def _with_grace(journal: Journal, work: Coroutine[Any, Any, T]) -> T:
    task = asyncio.create_task(work)
    journal.running_calls.add(task)
    task.add_done_callback(journal.running_calls.discard)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await drain_calls([task])
        raise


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
