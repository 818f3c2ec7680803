"""Recording the answers to deferred calls, whether a hook or a person gave them."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.tools import (
    DeferredToolRequests,
    DeferredToolResult,
    DeferredToolResults,
    ToolApproved,
    ToolDenied,
)

from backstay.capabilities.approvals import asking
from backstay.core.codec import digest
from backstay.runtime.history import last_response
from backstay.runtime.journal import (
    Record,
)
from backstay.runtime.masking import masked
from backstay.runtime.run import Run

_ANSWERS = dict[str, DeferredToolResult]


async def record_answers(
    ctx: RunContext[Any],
    requests: DeferredToolRequests,
    ask: Callable[[DeferredToolRequests], Awaitable[DeferredToolResults | None]],
) -> DeferredToolResults:
    """Answer deferred calls from the journal first, since hooks may now decide otherwise."""
    run, answers = Run.of(ctx), DeferredToolResults()

    async def work(remaining: DeferredToolRequests) -> Record | None:
        if not ((new := await ask(remaining)) and (new.approvals or new.calls)):
            return None
        new.calls = masked(new.calls, run.masker)
        return _encode_answers(new)

    remaining: DeferredToolRequests | None = requests
    while remaining is not None:
        # A reviewer may have typed a secret into the arguments, and the tool needs it.
        step = run.journal.step(ctx.run_step, _answers_name(ctx, requests), "encrypt")
        record = await step.run(partial(work, remaining), is_atomic=False)
        if record is None:
            break
        new = _decode_answers(record)
        if outdated := step.found and asking.outdated(ctx, remaining) & new.approvals.keys():
            for call_id in outdated:  # these are taken from their requests again
                del new.approvals[call_id]
                new.metadata.pop(call_id, None)
            await step.save(_encode_answers(new))
        answers.update(new)
        remaining = requests.remaining(answers)
    return answers


def _answers_name(ctx: RunContext[Any], requests: DeferredToolRequests) -> str:
    """The name of the record. Calls from code mode ask in any order, so each has its own."""
    call = (*requests.approvals, *requests.calls)[0]
    if call.tool_call_id in (made.tool_call_id for made in last_response(ctx.messages).tool_calls):
        return "answers"
    return f"answers:{digest([call.tool_call_id, call.tool_name, call.args_as_json_str()])}"


def _encode_answers(answers: DeferredToolResults) -> Record:
    value = JSON_CODEC.dump(_ANSWERS, answers.to_tool_call_results())
    return {"value": value, "metadata": JSON_CODEC.dump(Any, answers.metadata)}


def _decode_answers(content: dict[str, Any]) -> DeferredToolResults:
    results = DeferredToolResults(metadata=content["metadata"])
    for call_id, answer in JSON_CODEC.load(_ANSWERS, content["value"]).items():
        is_approval = isinstance(answer, ToolApproved | ToolDenied)
        (results.approvals if is_approval else results.calls)[call_id] = answer
    return results
