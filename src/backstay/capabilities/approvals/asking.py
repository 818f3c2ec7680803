"""Getting answers to deferred calls: from a handler, from the store, or by pausing."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.tools import DeferredToolRequests, DeferredToolResults, ToolApproved, ToolDenied

from backstay.capabilities.approvals import defaults, deferrals
from backstay.capabilities.approvals.defaults import Defaults
from backstay.capabilities.approvals.handler import ApprovalHandler
from backstay.core import limits
from backstay.core.codec import digest
from backstay.core.requests import (
    AlreadyDecided,
    Decision,
    NobodyToAsk,
    Request,
    checked,
    edit_notice,
    refusal,
)
from backstay.runtime import fingerprints, notes, upstream
from backstay.runtime.history import last_response
from backstay.runtime.journal import StoredJournal
from backstay.runtime.masking import masked
from backstay.runtime.run import Run
from backstay.store import notifications, signals
from backstay.store import requests as stored
from backstay.store.database import Transaction

logger = logging.getLogger("backstay")

PAUSED = "backstay_paused"
"""Marks a deferred call that only waits for a run inside it."""
_NOTICE = "backstay_notice"


@dataclass
class _PendingCall:
    """A deferred call and its latest request. A change of defaults leads to a new request."""

    call: ToolCallPart
    first: Request
    request: Request
    args: dict[str, Any]
    """The model's arguments, or those of a reviewer who has edited them."""
    shown: Defaults
    editor: str | None = None


async def is_held(ctx: RunContext[Any], rule: Callable[[], Awaitable[bool]] | None = None) -> bool:
    """Whether this call needs approval. A recorded yes overrides the rule on replay."""

    async def decide() -> bool:
        return rule is not None and await rule()

    name = f"held:{digest(ctx.tool_call_id)}"
    return not ctx.tool_call_approved and await Run.of(ctx).journal.decision(ctx, name, decide)


async def ask(ctx: RunContext[Any], deferred: DeferredToolRequests) -> DeferredToolResults | None:
    """Get answers to all of a step's requests, or to none, since calls must run in order."""
    run = Run.of(ctx)
    calls = [
        call
        for call in (*deferred.approvals, *deferred.calls)
        if deferred.kind(call.tool_call_id) != "external"
        or (run.is_durable and deferrals.is_wait(ctx, deferred, call))
    ]
    if not calls:
        return None
    handlers = run.all(ApprovalHandler)
    timeout = min(filter(None, (handler.timeout() for handler in handlers)), default=None)
    asked = unsettled = [await _first_request(ctx, deferred, call) for call in calls]
    while unsettled:
        if run.is_durable:
            await _ask_in_store(run.stored_journal, handlers, unsettled, timeout)
        else:
            for each in unsettled:
                each.request = await _ask_in_memory(handlers, each.request, timeout)
        unsettled = [each for each in unsettled if await _renew_if_changed(ctx, each)]
    requests = [each.request for each in asked]
    unanswered = [request for request in requests if request.decision is None]
    for request in () if run.journal.is_past(ctx.run_step) else requests:
        outcome = request.decision.verdict if request.decision else "waiting"
        run.trace("asked", tool=request.tool, outcome=outcome, step=ctx.run_step)
    if not unanswered:
        return _results(ctx, asked)
    must_pause = run.waiting or not all(request.is_for_people for request in unanswered)
    if run.is_durable and (must_pause or not _returns_deferred(ctx)):
        run.waiting += unanswered
    elif not _returns_deferred(ctx):
        raise NobodyToAsk(
            f"The call of {unanswered[0].tool} needs an answer, and nobody gave one. Give "
            "Approvals a handler that answers, or make the run durable so that it can pause."
        )
    return None


def outdated(ctx: RunContext[Any], deferred: DeferredToolRequests) -> set[str]:
    """The ids of approved calls that are still to be made, and whose tool has changed since."""
    if (journal := Run.of(ctx).journal).is_past(ctx.run_step):
        return set()
    entries = journal.unclaimed(ctx.run_step, "tool")
    begun = {e.content()["id"] for e in entries if e.state != "raised" or "handled" in e.content()}
    changed = set()
    for call in deferred.approvals:
        shown = defaults.recorded(ctx, _request_id(str(ctx.run_id), ctx.run_step, call))
        if shown and shown.schema != Defaults.of(ctx, call.tool_name, _args_of(call)).schema:
            changed.add(call.tool_call_id)
    return changed - begun


async def end_continued_runs(ctx: RunContext[Any]) -> None:
    """End any other run whose open calls this run continues from, as happens with AG-UI."""
    calls, journal = last_response(ctx.messages).tool_calls, Run.of(ctx).stored_journal

    def end_others(tx: Transaction) -> None:
        for it in stored.open_beside(tx, journal.run_id):
            if any(it.id == _request_id(it.run_id, it.step, call) for call in calls):
                stored.hand_over(tx, it.run_id, to=journal.run_id)

    if calls and ctx.prompt is None:
        await journal.write(end_others)


def announce_edits(ctx: RunContext[Any], results: DeferredToolResults | None) -> None:
    """Tell the model of arguments that a reviewer edited, since its history keeps its own."""
    for metadata in results.metadata.values() if results else ():
        if _NOTICE in metadata:
            ctx.enqueue(notes.note(metadata[_NOTICE]))


def without_paused(deferred: DeferredToolRequests) -> DeferredToolRequests | None:
    """Leave out the calls that only wait for a run inside them. No handler can answer those."""
    paused = (call_id for call_id, metadata in deferred.metadata.items() if PAUSED in metadata)
    return deferred.remaining(DeferredToolResults(calls=dict.fromkeys(paused)))


async def file_requests(journal: StoredJournal, requests: Sequence[Request]) -> list[Request]:
    """Store those of the requests that are new, and return all as they now stand."""
    masker = journal.masker

    def work(tx: Transaction) -> None:
        for place, request in enumerate(requests):
            is_new = stored.create(tx, replace(request, root_id=journal.root_id), place, masker)
            if is_new and request.key:
                signals.receive(tx, request, journal.tenant)
        found[:] = (stored.as_typed(tx, request.id, masker) for request in requests)

    found: list[Request] = []
    await journal.write(work)
    return found


def _returns_deferred(ctx: RunContext[Any]) -> bool:
    """Whether the application has chosen to deal with open requests in pydantic-ai's way."""

    def includes(spec: object) -> bool:
        if isinstance(spec, Sequence) and not isinstance(spec, str):
            return any(map(includes, spec))
        return spec is DeferredToolRequests or any(map(includes, getattr(spec, "__args__", ())))

    # The run's own output type is not enough: a front end adds to it, for its tools.
    is_chosen = ctx.agent is not None and includes(ctx.agent.output_type)
    return is_chosen and upstream.can_return_deferred(ctx)


def _args_of(call: ToolCallPart) -> dict[str, Any]:
    return dict(fingerprints.jsonable(call.args_as_dict()))


def _request_id(run_id: str, step: int, call: ToolCallPart) -> str:
    """The id that ties a decision to a call. It covers the tool and the arguments."""
    return digest([run_id, step, call.tool_call_id, call.tool_name, _args_of(call)])


async def _first_request(
    ctx: RunContext[Any], deferred: DeferredToolRequests, call: ToolCallPart
) -> _PendingCall:
    run_id, args, shown = str(ctx.run_id), _args_of(call), Defaults("", {})
    request_id = _request_id(run_id, ctx.run_step, call)
    if is_approval := deferred.kind(call.tool_call_id) == "approval":
        shown = await defaults.when_asked(ctx, request_id, call.tool_name, args)
    request = Request(
        id=request_id,
        run_id=run_id,
        root_id=run_id,
        step=ctx.run_step,
        kind="approval" if is_approval else "question",
        tool=call.tool_name,
        args=args,
        created_at=time.time(),
        defaults=shown.by_name(),
    )
    if deferred.kind(call.tool_call_id) == "external":
        request = deferrals.as_wait(request, deferred, call)
    return _PendingCall(call, request, request, args, shown)


async def _renew_if_changed(ctx: RunContext[Any], asked: _PendingCall) -> bool:
    """Follow an approval with a new request, if the call would no longer run as it was shown."""
    request, decision = asked.request, asked.request.decision
    if decision is None or decision.verdict != "approved":
        return False
    shown, now = asked.shown, Defaults.of(ctx, request.tool, asked.args)
    if decision.args is not None:
        asked.args, asked.editor = decision.args, decision.by
    # A changed value is asked about once and then kept, since it may differ in every process.
    is_first = request.id == asked.first.id
    differ = shown.values.keys() != now.values.keys() or (is_first and shown.differing(now))
    next_id = digest([request.id, "again"])
    if not ((differ and shown.schema != now.schema) or defaults.recorded(ctx, next_id)):
        return False
    asked.shown = await defaults.when_asked(ctx, next_id, request.tool, asked.args)
    args = masked(asked.shown.added_to(asked.args, asked.shown.values), Run.of(ctx).masker)
    asked.request = replace(asked.first, id=next_id, args=args, defaults={})
    return True


async def _decide(handlers: Sequence[ApprovalHandler], request: Request) -> Decision | None:
    for handler in handlers:
        if decision := await handler.decide(request):
            return decision
    return None


async def _ask_in_memory(
    handlers: Sequence[ApprovalHandler], request: Request, timeout: float | None
) -> Request:
    request = replace(request, expires_at=timeout and time.time() + timeout)
    try:
        async with asyncio.timeout(timeout) as limit:
            decision = await _decide(handlers, request)
        decision = decision and checked(request, decision)
    except TimeoutError:
        if not limit.expired():
            raise
        decision = Decision("expired", "")
    if decision:
        logger.info("Run %r: the call of %s was %s.", request.run_id, request.tool, decision)
    return replace(request, decision=decision)


async def _ask_in_store(
    journal: StoredJournal,
    handlers: Sequence[ApprovalHandler],
    asked: list[_PendingCall],
    timeout: float | None,
) -> None:
    expires_at = timeout and time.time() + timeout
    requests = [each.request for each in asked]
    requests = [replace(it, expires_at=expires_at) if it.is_for_people else it for it in requests]
    found = await file_requests(journal, requests)
    if unanswered := [it for it in found if handlers and it.is_for_people and not it.decision]:
        for request in unanswered:
            if (await journal.store.read(stored.get, request.id)).decision is None:
                await _race(journal, handlers, request)
        found = await file_requests(journal, requests)  # makes final what has expired meanwhile
    for each, request in zip(asked, found, strict=True):
        each.request = request


async def _race(
    journal: StoredJournal, handlers: Sequence[ApprovalHandler], request: Request
) -> None:
    """Ask the handlers, until someone else answers or the request expires."""
    store = journal.store
    asking = asyncio.create_task(_decide(handlers, request))
    tell_at = time.monotonic() + limits.UNANSWERED_SECONDS
    try:
        while not (await asyncio.wait([asking], timeout=limits.ANSWER_POLL_SECONDS))[0]:
            if (await store.read(stored.get, request.id)).decision:
                return
            if time.monotonic() > tell_at:  # whoever was asked, on a terminal for one, is away
                tell_at = inf
                await journal.write(lambda tx: notifications.announce_requests(tx, journal.root_id))
    finally:
        if asking.cancel():
            await asyncio.gather(asking, return_exceptions=True)
    if decision := asking.result():
        try:
            await store.write(stored.decide, request.id, decision)
        except AlreadyDecided as lost:
            logger.warning("%s", lost)


def _approved_args(ctx: RunContext[Any], asked: _PendingCall) -> dict[str, Any] | None:
    """The arguments to use instead of the model's: edits, and shown defaults that changed."""
    call, edits = asked.call, asked.args if asked.editor else None
    made = {each.tool_call_id: each.tool_name for each in last_response(ctx.messages).tool_calls}
    if made.get(call.tool_call_id, call.tool_name) != call.tool_name:
        return edits  # pydantic-ai takes no other arguments for a call through a gate tool
    moving = asked.shown.differing(Defaults.of(ctx, call.tool_name, asked.args))
    return asked.shown.added_to(asked.args, moving) if moving else edits


def _results(ctx: RunContext[Any], asked: Sequence[_PendingCall]) -> DeferredToolResults:
    results, masker = DeferredToolResults(), Run.of(ctx).masker
    for each in asked:
        request, decision, call_id = each.request, each.request.decision, each.call.tool_call_id
        assert decision is not None
        decision = replace(decision, text=masker.mask(decision.text))
        if decision.verdict == "approved":
            results.approvals[call_id] = ToolApproved(override_args=_approved_args(ctx, each))
            if each.editor:
                edit = replace(decision, by=each.editor, args=each.args)
                notice = edit_notice(masked(each.first, masker), masked(edit, masker))
                results.metadata[call_id] = {_NOTICE: notice}
        elif not request.is_for_people:
            results.calls[call_id] = deferrals.result_of(request, decision, masker)
        elif request.kind == "approval":
            results.approvals[call_id] = ToolDenied(refusal(request, decision))
        elif decision.verdict == "answered":
            results.calls[call_id] = decision.text
        else:
            results.calls[call_id] = refusal(request, decision)
    return results
