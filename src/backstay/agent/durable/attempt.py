"""One attempt at a run: claiming it, opening its journal, and recording how it ended."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from pydantic_ai import AgentRunResult, DeferredToolRequests, RunContext
from pydantic_ai.durable_exec import replay_scope
from pydantic_ai.exceptions import RunCancelled, UsageLimitExceeded
from pydantic_ai.messages import ModelMessage, UserContent, UserPromptPart
from pydantic_ai.workspaces import WorkspaceRef, WrapperWorkspace

from backstay.agent import notes
from backstay.agent.backends.state import StateBackend
from backstay.agent.durable import identity
from backstay.agent.durable.calls import wind_down
from backstay.agent.durable.recorder import Recorder, Slot, running_slot
from backstay.agent.durable.scope import tenant_of
from backstay.agent.durable.steering import Mailbox, stop
from backstay.agent.guarding import masker_of
from backstay.agent.masking import masked
from backstay.core.errors import BackstayError, RunBusy, RunMismatch, RunStopped, StoppedByPerson
from backstay.core.masking import Masker
from backstay.core.requests import RunPaused
from backstay.runtime import failures
from backstay.store import Store, fences, journal, runs
from backstay.store.journal import Entry

Work = Callable[[Mailbox, Recorder], Awaitable[AgentRunResult[Any]]]

# A process that a tool forks is no part of that call. Its runs would get the ids of its siblings'.
os.register_at_fork(after_in_child=lambda: running_slot.set(None))


class Attempt:
    def __init__(self, store: Store, ctx: RunContext[Any]) -> None:
        assert ctx.run_id is not None
        self.store, self.ctx, self.run_id = store, ctx, ctx.run_id
        self._at_work = True
        self._stop_reason: str | None = None

    async def make(self, work: Work) -> AgentRunResult[Any]:
        """Do the run's work under a lease, which is given up however that ends."""
        loop, context = asyncio.get_running_loop(), copy_context()

        def on_stop(by: str) -> None:
            loop.call_soon_threadsafe(self._stop, by, context=context)

        with self.store.heartbeat.lease(on_stop) as lease, replay_scope():
            await self._claim(lease)
            recorder = None
            try:
                recorder = await self._open(lease)
                return await self._complete(work, recorder)
            except BaseException as error:
                # Cancellation comes here before it reaches the tools, which still need the lease.
                await wind_down(list(recorder.running_calls) if recorder else [])
                with suppress(BackstayError):  # the first failure is the one to report
                    status, outcome = _ending(error)
                    outcome = masked(outcome, masker_of(self.ctx))
                    await self.store.write(runs.release, self.run_id, lease, status, outcome)
                raise

    async def _complete(self, work: Work, recorder: Recorder) -> AgentRunResult[Any]:
        mailbox = Mailbox(recorder)
        try:
            with fences.behind(fences.Fence(self.store.name, self.run_id, recorder.lease)):
                result = await work(mailbox, recorder)
        except (asyncio.CancelledError, RunCancelled):
            if self._stop_reason is None:
                raise
            raise StoppedByPerson(self._stop_reason) from None
        finally:
            self._at_work = False
        recorder.pause_if_waiting()
        if recorder.step < recorder.answered_steps:
            raise recorder.diverged()
        status, outcome = _success(result.output, recorder.masker)
        if status == "done":
            await mailbox.give_up()
        await recorder.write(
            lambda tx: runs.release(tx, self.run_id, recorder.lease, status, outcome)
        )
        return result

    def _stop(self, by: str) -> None:
        if self._at_work:
            self._stop_reason = stop(self.ctx, by)

    async def _claim(self, lease: str) -> None:
        """Take the run. If it has a driver, wait only until that proves to be dead or not."""
        ctx, run_id = self.ctx, self.run_id
        task = masker_of(ctx).mask(_text_of(ctx.prompt or _last_prompt(ctx.messages)))
        origin = identity.origin(ctx.prompt, ctx.messages)
        if slot := self._enclosing():
            caller = runs.ParentCall(slot.recorder.run_id, slot.step, slot.call_id)
            await self.store.write(runs.create, run_id, caller, tenant=slot.recorder.tenant)
        first, tenant = None, tenant_of(ctx)
        while seen := await self.store.write(
            runs.claim,
            run_id,
            lease,
            task=task,
            origin=origin,
            tenant=tenant,
            conversation=ctx.conversation_id,
        ):
            if seen != (first := first or seen):
                raise RunBusy(
                    f"Run {run_id!r} is being driven by another live process. If that has fallen "
                    "silent, it loses the run when its lease times out."
                )
            await asyncio.sleep(0.05)

    async def _open(self, lease: str) -> Recorder:
        ctx, run_id = self.ctx, self.run_id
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
    return status, {"error": failures.describe(error)}


def _last_prompt(messages: Sequence[ModelMessage]) -> str | Sequence[UserContent] | None:
    """A front end gives the prompt as the end of the history."""
    parts = (part for message in reversed(messages) for part in reversed(message.parts))
    return next(
        (p.content for p in parts if isinstance(p, UserPromptPart) and not notes.kind_of(p)), None
    )


def _text_of(prompt: str | Sequence[UserContent] | None) -> str:
    items = [prompt] if isinstance(prompt, str) else prompt or []
    return " ".join(item for item in items if isinstance(item, str))
