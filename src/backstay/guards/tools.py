"""The `ToolGuard` capability."""

from collections.abc import Awaitable, Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import ValidationError
from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.capabilities import ValidatedToolArgs
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ToolCallPart

from backstay.capabilities.files import moving
from backstay.capabilities.files.resolving import resolved
from backstay.core.codec import digest
from backstay.guards.verdicts import Guard, Verdict, ask, note_block
from backstay.runtime import fingerprints, upstream
from backstay.runtime.journal import Record
from backstay.runtime.run import Run


@dataclass
class ToolGuard(Guard):
    """Judges each tool call before it runs. The model is told of a block, and the run goes on.

    Args:
        guard: A plain or async function of `(tool, args)` or `(ctx, tool, args)`.
    """

    backstay_stage = "tool_guard"
    parameters = ("tool", "args")

    async def wrap_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, args: Any, handler: Any, **_: Any
    ) -> ValidatedToolArgs:
        """Judge this early, so that nobody is asked to approve a call that would be blocked."""
        Run.of(ctx).state(_Passed).pop(call.tool_call_id, None)
        return await _unless_passed(ctx, call, await handler(args))

    async def before_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
    ) -> ValidatedToolArgs:
        """Judge again if a hook has changed the arguments since.

        Only now is it known which files a path leads to, after the calls before it.
        """
        args = await _unless_passed(ctx, call, args)
        if Run.of(ctx).is_first(self):
            if write := moving.write_tool_for(tool_def):
                await _judge(ctx, call, write, partial(_ask_as_writes, ctx, write, args))
            await _judge(ctx, call, "", partial(_ask_as_resolved, ctx, call, tool_def, args))
        return args


class _Passed(dict[str, str]):
    """By call id, the digest of the arguments that all of a run's guards have passed."""


async def _unless_passed(
    ctx: RunContext[Any], call: ToolCallPart, args: ValidatedToolArgs
) -> ValidatedToolArgs:
    passed = Run.of(ctx).state(_Passed)
    if passed.get(call.tool_call_id) != fingerprints.of(args):
        asking = partial(_ask_all, ctx, call.tool_name, args)
        verdict = await _judge(ctx, call, call.tool_name, asking)
        args = verdict.value if verdict.action == "rewrite" else args
        passed[call.tool_call_id] = fingerprints.of(args)
    return args


async def _judge(
    ctx: RunContext[Any],
    call: ToolCallPart,
    tool: str,
    asking: Callable[[], Awaitable[Verdict | None]],
) -> Verdict:
    """Judge a call as one to `tool`, and raise on a block. A call made keeps its verdict.

    `asking` gives None if there was nothing to ask, which costs no record.
    """
    verdict = Verdict.allow()
    step = Run.of(ctx).journal.step(ctx.run_step, f"guard:{digest([tool, call.tool_call_id])}")
    has_record = step.found is not None

    async def judge() -> Record | None:
        nonlocal verdict
        if (asked := await asking()) is None and not has_record:
            return None
        verdict = verdict if asked is None else asked
        if verdict.action == "rewrite":  # not recorded: new arguments may hold a credential
            return None
        if not verdict.passes:
            await note_block(ctx, f"a call to {call.tool_name}", verdict.reason)
        return {"refusal": "" if verdict.passes else f"A guard blocked this call. {verdict.reason}"}

    if not _is_settled(ctx, call):
        step.found = None  # a call that is still to be made is judged by today's rules
    if (record := await step.run(judge, is_atomic=False)) and record["refusal"]:
        raise ToolFailed(record["refusal"])
    return verdict


def _is_settled(ctx: RunContext[Any], call: ToolCallPart) -> bool:
    """Whether an earlier attempt made this call, or went on without it."""
    journal, step = Run.of(ctx).journal, ctx.run_step
    return journal.is_past(step) or call.tool_call_id in journal.recorded_calls(step)


async def _ask_as_resolved(
    ctx: RunContext[Any], call: ToolCallPart, tool: ToolDefinition, args: ValidatedToolArgs
) -> Verdict | None:
    """A file that a guard keeps under its own name is kept under any other that leads to it."""
    if _is_settled(ctx, call) or not (real := await resolved(ctx, tool, args)):
        return None
    verdict = await _ask_all(ctx, call.tool_name, real)
    if verdict.action == "rewrite" and verdict.value not in (real, args):
        verdict = Verdict.block("Give the path in that form.")
    if verdict.passes and (write := moving.write_tool_for(tool)):
        return await _ask_as_writes(ctx, write, real)
    if verdict.passes:
        return Verdict.allow()
    paths = " and ".join(real[name] for name in real if real[name] != args[name])
    return Verdict.block(f"It leads to {paths}. {verdict.reason}")


async def _ask_as_writes(ctx: RunContext[Any], tool: str, args: ValidatedToolArgs) -> Verdict:
    """A file that a guard keeps from `write` is kept from `delete` and `move` too."""
    for write in await moving.as_writes(ctx, args):
        path, verdict = write["file_path"], await _ask_all(ctx, tool, write)
        if verdict.action == "rewrite" and verdict.value["file_path"] != path:
            verdict = Verdict.block("The guard has it written elsewhere.")
        if not verdict.passes:
            shown = Run.of(ctx).masker.mask(path)
            return Verdict.block(f"It would change {shown}. {verdict.reason}")
    return Verdict.allow()


async def _ask_all(ctx: RunContext[Any], tool: str, args: ValidatedToolArgs) -> Verdict:
    outcome = Verdict.allow()
    for guard in Run.of(ctx).all(ToolGuard):
        verdict = await ask(guard.guard, ctx, tool=tool, args=deepcopy(args))
        if not verdict.passes:
            return verdict
        if verdict.action == "rewrite":
            try:
                args = upstream.tools_of(ctx)[tool].args_validator.validate_python(verdict.value)
            except ValidationError:
                return Verdict.block("The guard rewrote its arguments to ones that are not valid.")
            outcome = Verdict.rewrite(args)
    return outcome
