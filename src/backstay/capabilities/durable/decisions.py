"""Recording what hooks and people decided about calls, which they might decide otherwise today."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.messages import ModelMessage, ToolReturnPart
from pydantic_ai.tools import (
    DeferredToolRequests,
    DeferredToolResult,
    DeferredToolResults,
    ToolApproved,
    ToolDenied,
)

from backstay.capabilities.approvals import asking
from backstay.capabilities.durable.tool_calls import StepCalls, ToolCalls
from backstay.core.codec import digest
from backstay.core.text import well_formed
from backstay.runtime.history import last_response, swapped, unanswered
from backstay.runtime.journal import Record
from backstay.runtime.masking import masked
from backstay.runtime.run import Run

_ANSWERS = dict[str, DeferredToolResult]
_RAN_EARLIER = "This call was made, but its result is now withheld: {}"


async def record_answers(
    ctx: RunContext[Any],
    requests: DeferredToolRequests,
    ask: Callable[[DeferredToolRequests], Awaitable[DeferredToolResults | None]],
) -> DeferredToolResults:
    """The answers to deferred calls: those on record first, and then whatever handlers give."""
    run, answers = Run.of(ctx), DeferredToolResults()

    async def work(remaining: DeferredToolRequests) -> Record | None:
        if not ((new := await ask(remaining)) and (new.approvals or new.calls)):
            return None
        new.calls = masked(new.calls, run.masker)
        return _encode(new)

    remaining: DeferredToolRequests | None = requests
    while remaining is not None:
        # A reviewer may have typed a secret into the arguments, and the tool needs it.
        step = run.journal.step(ctx.run_step, _name(ctx, requests), "encrypt")
        record = await step.run(partial(work, remaining), is_atomic=False)
        if record is None:
            break
        new = _decode(record)
        if outdated := step.found and asking.outdated(ctx, remaining) & new.approvals.keys():
            for call_id in outdated:  # these are taken from their requests again
                del new.approvals[call_id]
                new.metadata.pop(call_id, None)
            await step.save(_encode(new))
        answers.update(new)
        remaining = requests.remaining(answers)
    return answers


async def keep_verdicts(ctx: RunContext[Any], messages: list[ModelMessage]) -> list[ModelMessage]:
    """Make the results of the last step's calls say what really happened to them."""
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


def _name(ctx: RunContext[Any], requests: DeferredToolRequests) -> str:
    """Calls that code makes ask one by one and in any order, so each has its own record."""
    call = (*requests.approvals, *requests.calls)[0]
    if call.tool_call_id in (made.tool_call_id for made in last_response(ctx.messages).tool_calls):
        return "answers"
    return f"answers:{digest([call.tool_call_id, call.tool_name, call.args_as_json_str()])}"


def _encode(answers: DeferredToolResults) -> Record:
    value = JSON_CODEC.dump(_ANSWERS, answers.to_tool_call_results())
    return {"value": value, "metadata": JSON_CODEC.dump(Any, answers.metadata)}


def _decode(content: dict[str, Any]) -> DeferredToolResults:
    results = DeferredToolResults(metadata=content["metadata"])
    for call_id, answer in JSON_CODEC.load(_ANSWERS, content["value"]).items():
        is_approval = isinstance(answer, ToolApproved | ToolDenied)
        (results.approvals if is_approval else results.calls)[call_id] = answer
    return results
