"""Driving a run: claiming it, opening its journal, and recording how the attempt ended."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai import (
    AgentRunResult,
    CallToolsNode,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRequestNode,
    RunContext,
)
from pydantic_ai.capabilities import (
    AbstractCapability,
    AgentNode,
    CapabilityOrdering,
    NodeResult,
    WrapRunHandler,
)
from pydantic_ai.durable_exec import replay_scope
from pydantic_ai.exceptions import RunCancelled, UsageLimitExceeded, UserError
from pydantic_ai.messages import ModelMessage, UserContent, UserPromptPart
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset
from pydantic_ai.workspaces import WorkspaceRef, WrapperWorkspace
from pydantic_graph import End, GraphRunContext

from backstay.agent import notes
from backstay.agent.backends.state import StateBackend
from backstay.agent.durable import asking, decisions, identity
from backstay.agent.durable.calls import wind_down
from backstay.agent.durable.checkpoints import Checkpoints
from backstay.agent.durable.graph import Graph
from backstay.agent.durable.models import RecordedModel
from backstay.agent.durable.recorder import Recorder, Slot, running_slot
from backstay.agent.durable.scope import DRIVER_ID, report, tenant_of
from backstay.agent.durable.steering import Mailbox, stop
from backstay.agent.durable.tools import OuterTools, Relay
from backstay.agent.guarding import masker_of
from backstay.agent.masking import masked
from backstay.core.errors import BackstayError, RunBusy, RunMismatch, RunStopped, StoppedByPerson
from backstay.core.masking import Masker
from backstay.core.requests import RunPaused
from backstay.store import Store, fences, journal, runs
from backstay.store.journal import Entry

_asking: ContextVar[object] = ContextVar("backstay_asking", default=None)


@dataclass
class Driver(AbstractCapability[Any]):
    """The outermost half of `Durable`. Each run has its own copy."""

    store: Store
    relay: Relay
    tenant: str
    id: str | None = field(default=DRIVER_ID, kw_only=True)
    recorder: Recorder | None = field(default=None, init=False)
    _at_work: bool = field(default=True, init=False)
    mailbox: Mailbox = field(init=False, repr=False, compare=False)
    _stop_reason: str | None = field(default=None, init=False)
    _compared_setup: bool = field(default=False, init=False)
    _checkpoints: Checkpoints | None = field(default=None, init=False)

    checkpointed = ()

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[AbstractCapability])

    async def for_run(self, ctx: RunContext[Any]) -> "Driver":
        return replace(self)

    def use_checkpoints(self, graph: GraphRunContext[Any, Any]) -> None:
        """Hooks do not see all of a run's state, so whoever started the run has to hand it in."""
        if self.recorder is not None:
            self._checkpoints = Checkpoints(self.recorder, self.mailbox, Graph(graph))

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return OuterTools(toolset, self.relay)

    def get_wrapper_model(self, model: Model) -> Model | None:
        # Outside all other wrappers, which therefore see only the requests that are really sent.
        return RecordedModel(model, self.recorder, "model") if self.recorder else None

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        assert ctx.run_id is not None
        run_id = ctx.run_id
        loop, context = asyncio.get_running_loop(), copy_context()

        def on_stop(by: str) -> None:
            loop.call_soon_threadsafe(self._stop, ctx, by, context=context)

        with self.store.heartbeat.lease(on_stop) as lease, replay_scope():
            await self._claim(ctx, run_id, lease)
            try:
                recorder = self.recorder = await self._open(ctx, run_id, lease)
                self.mailbox = Mailbox(recorder)
                with fences.behind(fences.Fence(self.store.name, run_id, lease)):
                    result = await self._run(recorder, handler)
                if recorder.step < recorder.answered_steps:
                    raise recorder.diverged()
                ending = _success(result.output, recorder.masker)
                if ending[0] == "done":
                    await self.mailbox.give_up()
                await recorder.write(lambda tx: runs.release(tx, run_id, lease, *ending))
                return result
            except BaseException as error:
                # Cancellation comes here before it reaches the tools, which still need the lease.
                await wind_down(list(self.recorder.running_calls) if self.recorder else [])
                with suppress(BackstayError):  # the first failure is the one to report
                    status, outcome = _ending(error)
                    outcome = masked(outcome, masker_of(ctx))
                    await self.store.write(runs.release, run_id, lease, status, outcome)
                raise
            finally:
                self.recorder = self._checkpoints = None

    async def on_run_error(
        self, ctx: RunContext[Any], *, error: BaseException
    ) -> AgentRunResult[Any]:
        # pydantic-ai asks handlers once a step, and objects if an approved call defers again.
        if isinstance(error, UserError) and self.recorder is not None:
            self.recorder.pause_if_waiting()
        raise error

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        """Restore how calls went, and deliver the messages that people have left for this run."""
        assert self.recorder is not None
        self.recorder.check()
        self.recorder.pause_if_waiting()  # in case a hook has swallowed the pause
        self.recorder.begin_step(ctx.run_step)
        messages = await decisions.keep_verdicts(self.recorder, ctx.run_step, messages)
        return await self.mailbox.deliver(messages)

    async def after_node_run(
        self, ctx: RunContext[Any], *, node: "AgentNode[Any]", result: "NodeResult[Any]"
    ) -> "NodeResult[Any]":
        if isinstance(result, End) and not isinstance(result.data.output, DeferredToolRequests):
            # `run_stream` ends from another node, after its caller has got the answer.
            await self.mailbox.close(ctx, can_go_on=isinstance(node, CallToolsNode))
        elif isinstance(node, CallToolsNode) and isinstance(result, ModelRequestNode):
            if self._checkpoints:
                return await self._checkpoints.between_steps(ctx, result)
        return result

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self._checkpoints:
            self._checkpoints.before_request(ctx, request_context)
        if self.recorder is not None and not self._compared_setup:
            self._compared_setup = True
            await _log_changes(ctx, self.recorder, identity.setup(request_context))
        return request_context

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """As the outermost this is asked first, so it asks the others and records their answers."""
        root, recorder = ctx.root_capability, self.recorder
        if _asking.get() is self or recorder is None or root is None:
            return None

        async def ask(remaining: DeferredToolRequests) -> DeferredToolResults | None:
            given = await root.handle_deferred_tool_calls(ctx, requests=remaining)
            return given or await asking.ask(recorder, ctx, remaining)

        token, answers = _asking.set(self), None
        try:
            if own := asking.without_paused(requests):
                answers = await decisions.record_answers(recorder, ctx, own, ask)
        finally:
            _asking.reset(token)
        recorder.pause_if_waiting()
        asking.announce_edits(ctx, answers)
        return answers

    async def _run(self, recorder: Recorder, handler: WrapRunHandler) -> AgentRunResult[Any]:
        try:
            result = await handler()
        except (asyncio.CancelledError, RunCancelled):
            if self._stop_reason is None:
                raise
            raise StoppedByPerson(self._stop_reason) from None
        finally:
            self._at_work = False
        recorder.pause_if_waiting()
        return result

    def _stop(self, ctx: RunContext[Any], by: str) -> None:
        if self._at_work:
            self._stop_reason = stop(ctx, by)

    async def _claim(self, ctx: RunContext[Any], run_id: str, lease: str) -> None:
        """Wait out a dead driver's lease. One that is renewed meanwhile belongs to a live one."""
        task = masker_of(ctx).mask(_text_of(ctx.prompt or _last_prompt(ctx.messages)))
        origin = identity.origin(ctx.prompt, ctx.messages)
        if slot := self._enclosing():
            caller = runs.ParentCall(slot.recorder.run_id, slot.step, slot.call_id)
            await self.store.write(runs.create, run_id, caller, tenant=slot.recorder.tenant)
        first, tenant = None, tenant_of(ctx)
        while until := await self.store.write(
            runs.claim,
            run_id,
            lease,
            task=task,
            origin=origin,
            tenant=tenant,
            conversation=ctx.conversation_id,
        ):
            if until != (first := first or until):
                raise RunBusy(f"Run {run_id!r} is being driven by another live process.")
            await asyncio.sleep(0.05)

    async def _open(self, ctx: RunContext[Any], run_id: str, lease: str) -> Recorder:
        entries = await self.store.read(journal.load, run_id)
        _check_workspace(run_id, ctx.workspace.ref, entries)
        workspace, masker = ctx.workspace, masker_of(ctx)
        backend = workspace.wrapped.backend if isinstance(workspace, WrapperWorkspace) else None
        memory = backend if isinstance(backend, StateBackend) else None
        if memory is not None and memory.join((self.store.name, run_id)):
            memory.restore(await self.store.read(journal.load_files, run_id, masker.private_key))
        run = await self.store.read(runs.get, run_id)
        return Recorder(
            self.store,
            run_id,
            lease,
            entries,
            memory,
            is_finished=run.status == "done",
            tenant=run.tenant,
            masker=masker,
            parent=slot.recorder if (slot := self._enclosing()) else None,
        )

    def _enclosing(self) -> Slot | None:
        """The work of another run in this store that this run happens inside."""
        slot = running_slot.get()
        return slot if slot and slot.recorder.store.name == self.store.name else None


def _check_workspace(run_id: str, ref: WorkspaceRef | None, entries: Sequence[Entry]) -> None:
    """Replay does not write files again, so the run must go on where they are."""
    first = next((entry for entry in entries if entry.kind == "workspace"), None)
    if first is not None and ref is not None:
        known = first.content()["value"]["ref"]
        if (known["provider"], known["id"]) != (ref.provider, ref.id):
            raise RunMismatch(
                f"Run {run_id!r} has its files in {known['id']!r}, not in {ref.id!r}. "
                "Resume it with the same backend, or use a new run id."
            )


async def _log_changes(ctx: RunContext[Any], recorder: Recorder, setup: dict[str, str]) -> None:
    known = await recorder.store.read(runs.detail, recorder.run_id, "setup")
    if known != setup:
        await recorder.write(lambda tx: runs.set_detail(tx, recorder.run_id, "setup", setup))
    if known is not None and known != setup:
        changed = [name for name in setup if setup[name] != known.get(name)]
        await report(ctx, "changed", what=changed, step=recorder.answered_steps)


def _success(output: object, masker: Masker) -> tuple[runs.Status, Mapping[str, object]]:
    if isinstance(output, DeferredToolRequests):
        tools = sorted({call.tool_name for call in (*output.approvals, *output.calls)})
        return "waiting", {"error": f"The run waits for an answer to: {', '.join(tools)}."}
    return "done", {"output": masked(identity.jsonable(output), masker)}


def _ending(error: BaseException) -> tuple[runs.Status, Mapping[str, object]]:
    if isinstance(error, RunPaused):
        return "waiting", {"error": str(error)}
    if isinstance(error, RunCancelled) or not isinstance(error, Exception):
        return "interrupted", {}
    status: runs.Status = (
        "stopped" if isinstance(error, RunStopped | UsageLimitExceeded) else "failed"
    )
    return status, {"error": f"{type(error).__name__}: {error}"}


def _last_prompt(messages: Sequence[ModelMessage]) -> str | Sequence[UserContent] | None:
    """A front end gives the prompt as the end of the history."""
    parts = (part for message in reversed(messages) for part in reversed(message.parts))
    return next(
        (p.content for p in parts if isinstance(p, UserPromptPart) and not notes.kind_of(p)), None
    )


def _text_of(prompt: str | Sequence[UserContent] | None) -> str:
    items = [prompt] if isinstance(prompt, str) else prompt or []
    return " ".join(item for item in items if isinstance(item, str))
