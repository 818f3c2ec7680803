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

from backstay.capabilities.backends.state import StateBackend
from backstay.capabilities.durable.inbox import Inbox, stop
from backstay.capabilities.durable.tool_calls import drain_calls
from backstay.core.errors import BackstayError, RunBusy, RunMismatch, RunStopped, StoppedByPerson
from backstay.core.masking import Masker
from backstay.core.requests import RunPaused
from backstay.runtime import fingerprints, model_errors, notes
from backstay.runtime.guarding import masker_of
from backstay.runtime.journal import Journal, Step, running_slot
from backstay.runtime.masking import masked
from backstay.runtime.run import tenant_of
from backstay.store import SqlStore, fences, journal, runs
from backstay.store.journal import Entry

Work = Callable[[Inbox, Journal], Awaitable[AgentRunResult[Any]]]

# A process that a tool forks is no part of that call. Its runs would get the ids of its siblings'.
os.register_at_fork(after_in_child=lambda: running_slot.set(None))


class Attempt:
    def __init__(self, store: SqlStore, ctx: RunContext[Any]) -> None:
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
            journal = None
            try:
                journal = await self._open(lease)
                return await self._complete(work, journal)
            except BaseException as error:
                # Cancellation comes here before it reaches the tools, which still need the lease.
                await drain_calls(list(journal.running_calls) if journal else [])
                with suppress(BackstayError):  # the first failure is the one to report
                    status, outcome = _ending(error)
                    outcome = masked(outcome, masker_of(self.ctx))
                    await self.store.write(runs.release, self.run_id, lease, status, outcome)
                raise

    async def _complete(self, work: Work, journal: Journal) -> AgentRunResult[Any]:
        inbox = Inbox(journal)
        try:
            with fences.fenced(fences.Fence(self.store.name, self.run_id, journal.lease)):
                result = await work(inbox, journal)
        except (asyncio.CancelledError, RunCancelled):
            if self._stop_reason is None:
                raise
            raise StoppedByPerson(self._stop_reason) from None
        finally:
            self._at_work = False
        journal.pause_if_waiting()
        if journal.step < journal.answered_steps:
            raise journal.diverged()
        status, outcome = _success(result.output, journal.masker)
        if status == "done":
            await inbox.give_up()
        await journal.write(
            lambda tx: runs.release(tx, self.run_id, journal.lease, status, outcome)
        )
        return result

    def _stop(self, by: str) -> None:
        if self._at_work:
            self._stop_reason = stop(self.ctx, by)

    async def _claim(self, lease: str) -> None:
        """Take the run. If it has a driver, wait only until that proves to be dead or not."""
        ctx, run_id = self.ctx, self.run_id
        task = masker_of(ctx).mask(_text_of(ctx.prompt or _last_prompt(ctx.messages)))
        origin = fingerprints.origin(ctx.prompt, ctx.messages)
        if slot := self._enclosing():
            caller = runs.ParentCall(slot.journal.run_id, slot.step, slot.call_id)
            await self.store.write(runs.create, run_id, caller, tenant=slot.journal.tenant)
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

    async def _open(self, lease: str) -> Journal:
        ctx, run_id = self.ctx, self.run_id
        entries = await self.store.read(journal.load, run_id)
        _check_workspace(run_id, ctx.workspace.ref, entries)
        workspace, masker = ctx.workspace, masker_of(ctx)
        backend = workspace.wrapped.backend if isinstance(workspace, WrapperWorkspace) else None
        memory = backend if isinstance(backend, StateBackend) else None
        if memory is not None and memory.join((self.store.name, run_id)):
            memory.restore(await self.store.read(journal.load_files, run_id, masker.private_key))
        run = await self.store.read(runs.get, run_id)
        return Journal(
            self.store,
            run_id,
            lease,
            entries,
            memory,
            is_finished=run.status == "done",
            tenant=run.tenant,
            masker=masker,
            parent=slot.journal if (slot := self._enclosing()) else None,
        )

    def _enclosing(self) -> Step | None:
        """The work of another run in this store that this run happens inside."""
        slot = running_slot.get()
        return slot if slot and slot.journal.store.name == self.store.name else None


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
    return "done", {"output": masked(fingerprints.jsonable(output), masker)}


def _ending(error: BaseException) -> tuple[runs.Status, Mapping[str, object]]:
    if isinstance(error, RunPaused):
        return "waiting", {"error": str(error)}
    if isinstance(error, RunCancelled) or not isinstance(error, Exception):
        return "interrupted", {}
    status: runs.Status = (
        "stopped" if isinstance(error, RunStopped | UsageLimitExceeded) else "failed"
    )
    return status, {"error": model_errors.describe(error)}


def _last_prompt(messages: Sequence[ModelMessage]) -> str | Sequence[UserContent] | None:
    """A front end gives the prompt as the end of the history."""
    parts = (part for message in reversed(messages) for part in reversed(message.parts))
    return next(
        (p.content for p in parts if isinstance(p, UserPromptPart) and not notes.kind_of(p)), None
    )


def _text_of(prompt: str | Sequence[UserContent] | None) -> str:
    items = [prompt] if isinstance(prompt, str) else prompt or []
    return " ".join(item for item in items if isinstance(item, str))
