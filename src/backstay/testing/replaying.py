"""Replaying an exported run against today's agent.

The agent makes a durable run in a store of its own, whose journal is loaded with the recorded
responses. So it takes the same path as a resumed run, and no request reaches a model.
"""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from difflib import unified_diff
from secrets import token_hex
from typing import Any, Literal, NoReturn, TypeVar

from pydantic_ai import Agent, AgentRunResult, ModelRetry, RunContext
from pydantic_ai.capabilities import (
    AbstractCapability,
    RawOutput,
    WrapOutputProcessHandler,
    WrapRunHandler,
)
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolReturnPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.output import OutputContext
from pydantic_ai.tools import DeferredToolRequests
from pydantic_ai.usage import UsageLimits
from rapidfuzz.distance import Prefix

from backstay.capabilities.approvals.capability import Approvals
from backstay.capabilities.backends.archive import FOLDER
from backstay.capabilities.context import ContextManagerCapability
from backstay.capabilities.context.summaries import summarising
from backstay.capabilities.cost import CostTracking
from backstay.capabilities.durable.tool_calls import ToolCalls
from backstay.capabilities.files import DeepAgentDeps, LocalBackend
from backstay.capabilities.subagents import SubAgents
from backstay.capabilities.verify import Verify
from backstay.capabilities.waits import Waits
from backstay.core.masking import PLACEHOLDER
from backstay.core.text import printable
from backstay.guards.outputs import WITHHELD
from backstay.runner.drive import RunSpec, drive
from backstay.runner.exports import RecordedCall, Recording, outcome_of
from backstay.runtime import fingerprints, model_errors
from backstay.runtime.error_records import error_record, rebuilt_error
from backstay.runtime.history import last_response, unanswered
from backstay.runtime.journal import Record, StepHandle, Work
from backstay.runtime.masking import changed
from backstay.runtime.notes import WITHHELD_KEY
from backstay.runtime.run import Feature, Run, active_run, capabilities_of_type
from backstay.store import SqlStore, runs, timeline
from backstay.testing.scripted import ScriptedModel

OutputT = TypeVar("OutputT")

_EFFECTS = ("check", "operation")  # records that stand for work in the world, as a tool's do
_WAITS = {"sleep", "wait_for_signal"}
_SHOWN_CHARS, _SHOWN_LINES = 2_000, 40


class ReplayMismatch(AssertionError):
    """Today's agent did not do what the recorded run did."""

    def __init__(self, run: str, step: int, what: str, recorded: str, now: str) -> None:
        super().__init__(run, step, what, recorded, now)
        self.run, self.step, self.what, self.recorded, self.now = run, step, what, recorded, now

    def __str__(self) -> str:
        sides = self.recorded, self.now
        start = max(0, Prefix.similarity(*sides) - _SHOWN_CHARS // 2)
        recorded, now = ("…" * bool(start) + it[start : start + _SHOWN_CHARS] for it in sides)
        lines = [f"Run {self.run!r} differs at step {self.step}, in {self.what}."]
        lines += [f"Recorded: {recorded}", f"Now:      {now}"]
        if "\n" in recorded + now:
            old, new = recorded.split("\n"), now.split("\n")
            lines += [*unified_diff(old, new, "recorded", "now", lineterm="")][:_SHOWN_LINES]
        return printable("\n".join(lines))


async def replay(
    agent: Agent[Any, OutputT],
    recording: Recording | str | os.PathLike[str],
    *,
    tools: Literal["recorded", "real"] = "recorded",
    deps: Any = None,
) -> AgentRunResult[OutputT] | None:
    """Run `agent` on the responses of an exported run. It needs no model, key or store.

    Args:
        recording: A file that `backstay export` wrote, or `Recording.load` of one.
        tools: With "recorded" no tool runs, and each call gets its recorded result. With "real"
            the tools run, with all their effects, and their results are compared.
        deps: As for `agent.run`. By default, a run that had a folder gets an empty one.

    Returns:
        The result. None if the recorded run did not finish, and the agent got as far.

    Raises:
        ReplayMismatch: At the first call, result or answer that differs.
    """
    if tools not in ("recorded", "real"):
        raise ValueError(f'`tools` is "recorded" or "real", not {tools!r}.')
    if not isinstance(recording, Recording):
        recording = Recording.load(recording)
    (prompt, history), shared = recording.start(), _Shared(recording, tools == "real")
    with tempfile.TemporaryDirectory(prefix="backstay-replay-") as folder:
        store = SqlStore(f"{folder}/replay.db")
        if deps is None and recording.folder and agent.deps_type is DeepAgentDeps:
            os.mkdir(empty := f"{folder}/files")  # so that the same tools are offered
            deps = DeepAgentDeps(LocalBackend(empty, commands=tools == "recorded"))
        spec = RunSpec(
            agent=agent,
            run_id=f"replay-{token_hex(8)}",  # so that real tools get new idempotency keys
            store=store,
            prompt=prompt,
            history=history,
            deps=deps,
            model=_NoModel(recording),
            capabilities=[
                _Replayer(shared),
                *_offline(agent),
                *_added_by_command(agent, recording),
            ],
            usage_limits=UsageLimits(request_limit=None),
        )
        try:
            outcome = await drive(spec)
        finally:
            store.close()
    if shared.mismatch:
        raise shared.mismatch from shared.cause
    if outcome.error and not shared.has_ended:
        raise outcome.error
    return outcome.result


class _NoModel(ScriptedModel):
    """A model with the recorded context window. Only an unrecorded request reaches it."""

    def __init__(self, recording: Recording) -> None:
        super().__init__([], context_window=recording.context_window or 200_000)

    async def request(self, *given: Any, **named: Any) -> ModelResponse:
        if (run := active_run()) and not summarising.get():
            run.all(_Replayer)[0].differs("its requests", "none", "a hook or a tool asks the model")
        return ModelResponse([TextPart("(A summary.)")])


def _offline(agent: Agent[Any, Any]) -> Iterator[AbstractCapability[Any]]:
    """Stand-ins for the agent's capabilities that would need a key, or write to a ledger."""
    root = agent.root_capability
    for each in capabilities_of_type(root, SubAgents):
        yield replace(each, agents=[replace(kind, model=None) for kind in each.kinds])
    for manager in capabilities_of_type(root, ContextManagerCapability):
        yield replace(manager, summary_model=None)
    for tracking in capabilities_of_type(root, CostTracking):
        yield replace(tracking, store=None, budget_usd=None)


def _added_by_command(
    agent: Agent[Any, Any], recording: Recording
) -> Iterator[AbstractCapability[Any]]:
    """Stand-ins for what `backstay run` adds to an agent. Their outcomes come from the file."""
    root = agent.root_capability
    if recording.from_command and not capabilities_of_type(root, Approvals):
        yield Approvals()  # for its `ask_user`
    called = {call.tool for step in recording.steps for call in step.calls}
    if recording.from_command and called & _WAITS and not capabilities_of_type(root, Waits):
        yield Waits()
    records = (item for step in recording.steps for item in step.records.items())
    names = [record.get("names") for key, record in records if key.startswith("check:")]
    if recording.from_command and names and not capabilities_of_type(root, Verify):
        yield _RecordedCheck(str(names[-1]))


class _RecordedCheck(Verify):
    """The command's `--verify`. It is never run, also with real tools."""

    async def before_run(self, ctx: RunContext[Any]) -> None:
        pass

    async def _run_checks(self, *given: Any, **named: Any) -> Record:
        run = active_run()
        assert run is not None
        run.all(_Replayer)[0].differs("its check", "none at this step", "one is due")


class _EndOfRecording(Exception):
    """The recorded run did not finish, and the replay has got as far."""


@dataclass
class _Shared:
    """What the runs of one replay share. A hook may swallow an error, so it is kept here."""

    top: Recording
    is_real: bool
    recordings: dict[str, Recording] = field(default_factory=dict)
    """By the id of the run that replays each."""
    mismatch: ReplayMismatch | None = None
    cause: BaseException | None = None
    has_ended: bool = False


@dataclass
class _Replayer(Feature):
    """Replays one run, which may be a sub-agent's."""

    shared: _Shared

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        await self._begin(ctx)
        recording = self._recording
        try:
            result = await handler()
        except Exception as error:
            if not (self._is_at_unfinished_end or self.shared.mismatch):
                self.shared.cause = error
                self.differs("how it ends", "it goes on", model_errors.describe(error))
            self.shared.has_ended = recording is self.shared.top
            raise
        self._check_calls()
        if self._step < len(recording.steps) or recording.status != "done":
            self.differs("how it ends", recording.error or "it goes on", "it is done")
        self.compare(
            "its answer", *map(_as_text, (self._relocated(recording.output), result.output))
        )
        return result

    async def _begin(self, ctx: RunContext[Any]) -> None:
        """Find the recording of this run, and load the journal with it."""
        shared, run = self.shared, Run.of(ctx)
        self._journal, self._step = run.stored_journal, 0
        self._calls: dict[str, RecordedCall] = {}
        self._left: dict[str, list[Record]] = {}
        recording, row = shared.top, await run.store.read(runs.get, run.id)
        if parent := shared.recordings.get(row.parent or ""):
            place = row.parent_step, row.parent_call
            fits = (it for it in parent.subagents if (it.parent_step, it.parent_call) == place)
            if not (found := next(fits, None)):
                self._recording, self._step = parent, row.parent_step or 0
                self.differs("its sub-agents", "none", f"one for: {row.title}")
            recording = found
        self._recording = shared.recordings[run.id] = recording
        here = await ctx.workspace.working_dir() if ctx.workspace.attached else "/"
        self._folders = (recording.folder, here) if recording.folder and here != "/" else ("", "")
        for step in recording.steps:
            for number, response in enumerate(step.responses):
                record = {"overflows": 0, "inputs": {}, "value": self._relocated(response)}
                self._journal.preload(step.step, f"model:{number}", record)
            for key, record in step.records.items():
                if self._is_preloaded(run, key.partition(":")[0]):
                    # A check that had ended the run would be run again, as on a resume.
                    self._journal.preload(
                        step.step, key, {**record, "inputs": {}, "is_last": False}
                    )
        run.state(ToolCalls).stand_in = self._call

    @property
    def _is_at_unfinished_end(self) -> bool:
        """Whether the replay is at the last step of a run that did not finish."""
        return self._step >= len(self._recording.steps) and self._recording.status != "done"

    def _is_preloaded(self, run: Run, kind: str) -> bool:
        if kind == "held":  # the command's own rules are no part of the agent
            return self._recording.from_command
        if kind == "check" and run.all(_RecordedCheck):
            return True
        return kind != "output" and not (kind in _EFFECTS and self.shared.is_real)

    def _relocated(self, value: Any) -> Any:
        """The value with today's folder in place of the recorded one."""
        return changed(value, lambda text: text.replace(*self._folders))

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self.shared.mismatch:
            raise self.shared.mismatch
        self._check_calls(ctx.messages)
        steps = self._recording.steps
        if ctx.run_step > len(steps):
            if self._recording.status != "done":
                raise _EndOfRecording
            told = (_as_text(getattr(p, "content", "")) for p in unanswered(ctx.messages))
            self.differs("how it ends", "it is done", f"it goes on: {' '.join(told)}")
        self._step = ctx.run_step
        self._calls = {call.id: call for call in steps[self._step - 1].calls}
        self._left = {id: call.outcomes() for id, call in self._calls.items()}
        return request_context

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> None:
        """Report a call that waits, though the recorded run has no answer for it."""
        if self._is_at_unfinished_end:
            raise _EndOfRecording
        call = (*requests.approvals, *requests.calls)[0]
        what = f"the call `{timeline.describe_call(call.tool_name, call.args)}`"
        self.differs(what, "it did not wait", "it waits for an approval or an answer")

    async def before_output_validate(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: RawOutput
    ) -> RawOutput:
        validated: RawOutput = self._unless_withheld(ctx, output_context, output)
        return validated

    def _unless_withheld(
        self, ctx: RunContext[Any], output_context: OutputContext, output: Any
    ) -> Any:
        """Stand in for what `OutputGuard` withheld. The file has only the answer that passed."""
        recording, marks = self._recording, last_response(ctx.messages).metadata or {}
        if WITHHELD_KEY not in marks or output not in ({}, WITHHELD):
            return output
        if self._step < len(recording.steps) or recording.status != "done":
            raise ModelRetry("This answer was withheld.")
        if output_context.tool_call is None:
            return _as_text(recording.output)
        is_object = isinstance(recording.output, dict)
        return dict(recording.output) if is_object else {"response": recording.output}

    async def wrap_output_process(
        self,
        ctx: RunContext[Any],
        *,
        output_context: OutputContext,
        output: Any,
        handler: WrapOutputProcessHandler,
    ) -> Any:
        if isinstance(output, str):  # plain text is not validated
            output = self._unless_withheld(ctx, output_context, output)
        if output_context.has_function and not self.shared.is_real:  # it is a tool of a kind
            for key, record in self._recording.steps[self._step - 1].records.items():
                if key.startswith("output:"):
                    self._journal.preload(self._step, key, record)
        return await handler(output)

    async def _call(self, step: StepHandle, work: Work) -> Record | None:
        """A call's recorded outcome, or its real one once that has been compared."""
        if self.shared.mismatch:
            raise self.shared.mismatch
        call = self._calls.get(step.label["id"])
        if call is None or call.tool != step.label["name"]:
            self.differs("its calls", call.tool if call else "no such call", step.label["name"])
        if not self._left[call.id]:
            if self._is_at_unfinished_end:
                raise _EndOfRecording
            if self._recording.from_command and not call.ran:  # as by its --deny
                return {"value": {"kind": "tool_failed", "message": call.result}}
            self.differs(f"the call {_title(call)}", f"{call.outcome}: {call.result}", "it is run")
        recorded = self._relocated(self._left[call.id].pop(0))
        if not self.shared.is_real:
            if "error" in recorded:
                raise rebuilt_error(recorded["error"])
            return dict(recorded)
        what, expected = f"the result of {_title(call)}", _described(recorded)
        try:
            record = await work()
        except Exception as error:
            self.shared.cause = self.shared.cause if self.shared.mismatch else error
            self.compare(what, expected, _described({"error": error_record(error)}))
            self.shared.cause = None
            raise
        self.compare(what, expected, _described(record or {}))
        return record

    def _check_calls(self, messages: list[ModelMessage] | None = None) -> None:
        """Check that the last step's calls were all made, and what the model gets for them."""
        results = {
            part.tool_call_id: part
            for part in unanswered(messages or [])
            if isinstance(part, ToolReturnPart)
        }
        for call in self._calls.values():
            part = results.get(call.id)
            now = _as_text(part.content) if part else None
            if self._left[call.id]:
                recorded = _described(self._left[call.id][0])
                self.differs(f"the call {_title(call)}", recorded, f"it is not run: {now or ''}")
            shown = call.result if call.shown is True else call.shown
            # A preview's size follows from the window and from the other results.
            if part and now and shown and call.ran and FOLDER not in now + shown:
                if isinstance(part.content, str | dict):
                    self.compare(
                        f"what the model gets for {_title(call)}", self._relocated(shown), now
                    )

    def compare(self, what: str, recorded: str, now: str) -> None:
        if not _matches(recorded, now):
            self.differs(what, recorded, now)

    def differs(self, what: str, recorded: str, now: str) -> NoReturn:
        now = self._journal.masker.mask(now)
        new = ReplayMismatch(self._recording.id, self._step, what, recorded, now)
        self.shared.mismatch = self.shared.mismatch or new
        raise self.shared.mismatch


def _matches(recorded: str, now: str) -> bool:
    """Whether two texts are the same. A recorded placeholder stands for any secret."""
    first, *rest = PLACEHOLDER.split(recorded)
    if not rest or not now.startswith(first):
        return recorded == now
    at = len(first)
    for piece in rest[:-1]:
        if (found := now.find(piece, at + 1)) < 0:
            return False
        at = found + len(piece)
    return now.endswith(rest[-1]) and len(now) - len(rest[-1]) > at


def _described(record: Record) -> str:
    outcome, result = outcome_of(record)
    return result if outcome == "ok" else f"({outcome}) {result}"


def _title(call: RecordedCall) -> str:
    return f"`{timeline.describe_call(call.tool, call.args)}`"


def _as_text(value: object) -> str:
    return timeline.text_of(fingerprints.jsonable(value))
