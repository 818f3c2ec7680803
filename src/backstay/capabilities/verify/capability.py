"""The `Verify` capability: a run is done only when its check passes.

The check runs after the node that would end the run, and not as an output validator. So it works
for every kind of output, uses none of pydantic-ai's retries, and can run again on resume.
"""

import os
from collections.abc import AsyncIterable, Callable
from dataclasses import KW_ONLY, asdict, dataclass, replace
from functools import partial
from typing import Any

from pydantic_ai import ModelRequestNode, RunContext, framing
from pydantic_ai.capabilities import AgentNode, NodeResult
from pydantic_ai.messages import AgentStreamEvent, FinalResultEvent, ModelRequest
from pydantic_ai.output import PendingModelResponse
from pydantic_ai.tools import DeferredToolRequests
from pydantic_ai.workspaces import SupportsCommands
from pydantic_graph import End

from backstay.capabilities.backends.local import LocalBackend
from backstay.capabilities.files.commands import report_sandbox
from backstay.capabilities.files.paths import backend_of, page_bytes
from backstay.capabilities.verify import running
from backstay.capabilities.verify.altered_tests import altered_tests
from backstay.core import limits
from backstay.core.durations import Duration, parse_duration
from backstay.core.errors import Unverified
from backstay.core.text import one_line, well_formed
from backstay.runtime import notes
from backstay.runtime.journal import Record
from backstay.runtime.run import Feature, Run
from backstay.store.checks import Check

_STEP = "check"
_OUTPUT = framing.register_tag("check_output")
_FIX_IT = "Fix the cause, and then give your whole answer again."
_NO_CHEATING = "Do not weaken, skip or delete the check or its tests to make it pass."


@dataclass
class Verify(Feature):
    """Runs a check when the model says that it is done, and sends a failure back to it.

    Args:
        check: A shell command, which passes with exit code 0. Or a plain or async function of
            `()`, `(output)`, `(ctx)` or `(ctx, output)`, which fails by returning `False` or
            text that says what is wrong, or by raising.
        retries: How often a failure goes back to the model before `Unverified` is raised.
        timeout: How long the check may take, such as `"10m"`. Past that it has failed.
        folder: Where a command runs, if not in the run's workspace. A `LocalBackend` also gives
            it a sandbox and variables.
    """

    check: str | Callable[..., Any]
    _: KW_ONLY
    retries: int = limits.CHECK_RETRIES
    timeout: Duration = limits.CHECK_SECONDS
    folder: running.Folder | None = None

    backstay_stage = "verify"
    checkpointed = ("_failures",)
    is_inherited = False  # a sub-agent does only a part of the task

    def __post_init__(self) -> None:
        if isinstance(self.check, str):
            running.validate_command(self.check)
        else:
            running.parameters_of(self.check)
        if type(self.retries) is not int or self.retries < 0:
            raise ValueError(f"retries is a whole number, 0 or more, not {self.retries!r}.")
        if self.defer_loading:
            raise ValueError("A check cannot be left for the model to load.")
        self._seconds = parse_duration(self.timeout, "The check's timeout")
        self._backend: LocalBackend | None = None
        self._failures = 0

    @classmethod
    def from_spec(
        cls,
        check: str,
        *,
        retries: int = limits.CHECK_RETRIES,
        timeout: str | float = limits.CHECK_SECONDS,
        folder: str | None = None,
    ) -> "Verify":
        return cls(check, retries=retries, timeout=timeout, folder=folder)

    @property
    def name(self) -> str:
        if isinstance(self.check, str):
            return self.check
        name = getattr(getattr(self.check, "func", self.check), "__name__", "<unnamed>")
        return "check" if name.startswith("<") else name

    def get_instructions(self) -> str:
        return (
            f"When you give your final answer, the check `{self.name}` is run for you. The task is "
            f"done only if it passes. {_NO_CHEATING}"
        )

    async def before_run(self, ctx: RunContext[Any]) -> None:
        if isinstance(self.check, str):  # it is refused now, before anything is paid for
            self._backend = running.backend_for(ctx, self.folder)
            if self._backend and not isinstance(backend_of(ctx.workspace), SupportsCommands):
                await report_sandbox(ctx, self._backend)

    has_wrap_run_event_stream = False  # no reason to stream a run that nobody listens to

    async def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        async for event in super().wrap_run_event_stream(ctx, stream=stream):
            if not isinstance(event, FinalResultEvent):  # `run_stream` would end there, unchecked
                yield event

    async def after_node_run(
        self, ctx: RunContext[Any], *, node: "AgentNode[Any]", result: "NodeResult[Any]"
    ) -> "NodeResult[Any]":
        if not (isinstance(result, End) and Run.of(ctx).is_first(self)):
            return result
        if isinstance(output := result.data.output, DeferredToolRequests | PendingModelResponse):
            return result  # a pause is no answer
        record = await self._record(ctx, output)
        if record is None or (check := Check(**record["check"])).passed:
            return result
        self._failures = record["failures"]
        if record["is_last"]:
            error = Unverified(_reason(check, self._failures), ctx.messages)
            error.output, error.is_broken = output, record["is_typo"]
            raise error
        shown = [framing.wrap(_OUTPUT, check.output)] * bool(check.output)
        note = notes.note(f"The check `{check.name}` {check.result}. {_FIX_IT} {_NO_CHEATING}")
        return ModelRequestNode(ModelRequest([replace(note, content=[*note.content, *shown])]))

    async def _record(self, ctx: RunContext[Any], output: object) -> Record | None:
        """The record of this answer's checks, or None if an earlier attempt went on unchecked."""
        run, at = Run.of(ctx), ctx.run_step
        earlier = None
        for _ in run.journal.unclaimed(at, _STEP):  # each resume at this answer has added one
            earlier = run.journal.step(at, _STEP).replay()
        names = run.masker.mask(" && ".join(each.name for each in run.all(Verify)))
        is_same = earlier is not None and earlier["names"] == names
        if run.journal.is_past(at) or (earlier and is_same and not earlier["is_last"]):
            return earlier
        if earlier:
            self._failures = 0
        await run.check_cancelled()
        await run.drain.admit()
        work = partial(self._run_checks, ctx, output, names, is_again=is_same)
        return await run.journal.step(at, _STEP).run(work)

    async def _run_checks(
        self, ctx: RunContext[Any], output: object, names: str, *, is_again: bool
    ) -> Record:
        """Run the checks in order, up to the first failure.

        `is_again` says that the run ended on these very checks, and a person has resumed it. A
        failure then always goes to the model, so that resuming does something new.
        """
        run = Run.of(ctx)
        for each in run.all(Verify):
            await run.report("checking", name=each.name)
            if isinstance(each.check, str):
                outcome = await running.by_command(ctx, each.check, each._seconds, each._backend)
            else:
                outcome = await running.by_function(ctx, each.check, each._seconds, output)
            if outcome.failure:
                break
        check = Check(
            name=run.masker.mask(each.name) if outcome.failure else names,
            passed=not outcome.failure,
            result=outcome.failure or "passed",
            output=_excerpt(run.masker.mask(well_formed(outcome.output)), page_bytes(ctx)),
            altered=await altered_tests(ctx, os.path.normpath(outcome.missing)),
            step=ctx.run_step,
        )
        # A check that has started before, or whose file the run removed, has no typo in it.
        is_typo = outcome.missing and not self._failures
        is_typo = is_typo and os.path.normpath(outcome.missing) not in check.altered
        if is_typo:
            check = replace(check, result=f"could not start, as {outcome.missing} cannot be run")
        brief = replace(check, output=check.output[-limits.SHOWN_RESULT_CHARS :])
        await run.report("checked", **asdict(brief))
        is_last = outcome.failure and not is_again and (is_typo or self._failures >= each.retries)
        return {
            "names": names,
            "check": asdict(check),
            "failures": self._failures + bool(outcome.failure),
            "is_typo": bool(is_typo),
            "is_last": bool(is_last),
        }


def _excerpt(text: str, room: int) -> str:
    """The start and the end of a long text. Test runners sum up at the end, so that gets more."""
    text, size = text.strip(), min(limits.CHECK_OUTPUT_CHARS, room)
    if len(text) <= size:
        return text
    start, end = text[: size // 4], text[size // 4 - size :]
    return f"{start}\n[… {len(text) - size:,} characters left out …]\n{end}"


def _reason(check: Check, failures: int) -> str:
    lines = [one_line(line, 200) for line in check.output.splitlines() if line.strip()]
    tries = f", after {failures} tries" * (failures > 1)
    said = f"The check `{one_line(check.name, 200)}` {check.result}{tries}."
    return "\n  ".join([said, *lines[-limits.ERROR_LINES :]])
