"""One attempt at a durable run: taking its lease, opening its journal, and recording its end."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from pydantic_ai import AgentRunResult, CallToolsNode, ModelRequestNode, RunContext
from pydantic_ai.capabilities import AgentNode, NodeResult, WrapRunHandler
from pydantic_ai.durable_exec import external_event_scope, replay_scope
from pydantic_ai.exceptions import RunCancelled, UserError
from pydantic_ai.messages import ModelMessage, UserContent, UserPromptPart
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.tools import (
    DeferredToolRequests,
    DeferredToolResults,
)
from pydantic_ai.toolsets import AbstractToolset
from pydantic_ai.workspaces import WrapperWorkspace
from pydantic_graph import End

from backstay.capabilities.approvals import asking
from backstay.capabilities.backends.artifacts import ArtifactBackend
from backstay.capabilities.backends.state import StateBackend
from backstay.capabilities.durable.answers import record_answers
from backstay.capabilities.durable.checkpoints import Checkpoints
from backstay.capabilities.durable.inbox import RunInbox
from backstay.capabilities.durable.model_requests import RecordedModel
from backstay.capabilities.durable.starts import Start, check_needs
from backstay.capabilities.durable.tool_calls import (
    OuterTools,
    ProxyToolset,
    restore_results,
)
from backstay.capabilities.durable.waits import SignalWaiter
from backstay.capabilities.recovery.retries import is_outage
from backstay.core.codec import Damaged
from backstay.core.errors import (
    BackstayError,
    BudgetExceeded,
    RunBusy,
    RunMismatch,
    StoppedByPerson,
    StoreError,
)
from backstay.core.masking import Masker
from backstay.core.names import check_name
from backstay.core.requests import RunPaused
from backstay.runtime import endings, fingerprints, model_errors, notes, upstream
from backstay.runtime.history import newest_parts, text_of
from backstay.runtime.journal import (
    Journal,
    StepHandle,
    StoredJournal,
    running_step,
)
from backstay.runtime.masking import masked
from backstay.runtime.run import Feature, Run, activated
from backstay.runtime.side_requests import JOURNAL, wrapping_side_requests
from backstay.store import SqlStore, branching, fences, runs, schedule
from backstay.store import journal as entries
from backstay.store.branching import Branch
from backstay.store.database import Transaction
from backstay.store.schedule import AGENT


@dataclass
class RunLifecycle(Feature):
    """The outermost half of `Durable`: its hooks come before and after those of all others."""

    store: SqlStore
    proxy: ProxyToolset
    tenant: str
    agent_name: str | None = None
    """The agent's explicit name. A name that pydantic-ai infers changes with the variable's."""
    id: str | None = field(default="backstay_lifecycle", kw_only=True)
    _options: Sequence[str] = field(default=(), init=False, repr=False)

    backstay_stage = "lifecycle"
    is_inherited = False

    def join(self, run: Run) -> None:
        run.durable_store, run.tenant = run.durable_store or self.store, self.tenant
        self._run, self._asking = run, set[int]()
        self._has_begun, self._is_working, self._stop_reason = False, True, ""

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        run, loop, context = Run.of(ctx), asyncio.get_running_loop(), copy_context()
        store = run.durable_store or self.store

        def on_stop(by: str) -> None:
            loop.call_soon_threadsafe(self._stop, ctx, by, context=context)

        # Check before claiming the run, so that a refused one keeps its status.
        await store.read_inline(_check_agent, ctx, self.agent_name)
        check_needs(ctx, self._options, run.needs)
        with store.heartbeat.lease(on_stop) as lease, replay_scope(), activated(run):
            branch = await _claim(ctx, store, lease, self.agent_name, self._options)
            try:
                run.journal = journal = await _open(ctx, store, lease, branch)
                return await self._complete(journal, handler)
            except BaseException as error:
                with suppress(BackstayError):  # the first failure is the one to report
                    await store.write(_release, run, lease, *_failure(error, run))
                raise
            finally:
                run.journal = Journal()  # hooks that come after the lease record nothing

    async def _complete(
        self, journal: StoredJournal, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        run = self._run
        try:
            with (
                fences.fenced(fences.Fence(journal.store.name, run.id, journal.lease)),
                wrapping_side_requests(JOURNAL, lambda model: RecordedModel(model, run, "aside")),
                external_event_scope(SignalWaiter()),  # pydantic-ai 2.81 does not ask for it
            ):
                result = await handler()
        except (asyncio.CancelledError, RunCancelled):
            if not self._stop_reason:
                raise
            raise StoppedByPerson(self._stop_reason) from None
        finally:
            self._is_working = False
        run.pause_if_waiting()
        if journal.current_step < journal.answered_steps:
            raise journal.diverged()
        status, outcome = _success(result.output, run.masker)
        if status == "done":
            await run.state(RunInbox).force_close()
        ending = status, outcome, schedule.Next()
        await journal.write(lambda tx: _release(tx, run, journal.lease, *ending))
        return result

    def _stop(self, ctx: RunContext[Any], by: str) -> None:
        if self._is_working:
            self._stop_reason = f"{by} stopped the run."
            upstream.cancel(ctx, self._stop_reason)

    async def on_run_error(
        self, ctx: RunContext[Any], *, error: BaseException
    ) -> AgentRunResult[Any]:
        # pydantic-ai asks handlers once a step, and objects if an approved call defers again.
        if isinstance(error, UserError):
            self._run.pause_if_waiting()
        raise error

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        self._options = upstream.given_options()
        return OuterTools(toolset, self.proxy)

    def get_wrapper_model(self, model: Model) -> Model | None:
        # Outside all other wrappers, which therefore see only the requests that are really sent.
        run: Run | None = getattr(self, "_run", None)
        return RecordedModel(model, run, "model") if run and run.is_durable else None

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        """Restore how calls went, and deliver the messages that people have left for this run."""
        run = self._run
        run.stored_journal.check()
        run.pause_if_waiting()  # in case a hook has swallowed the pause
        run.journal.begin_step(ctx.run_step)
        return await run.state(RunInbox).deliver(ctx, await restore_results(ctx, messages))

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._run.state(Checkpoints).before_request(ctx, request_context)
        if not self._has_begun:
            self._has_begun = True
            await _log_changes(ctx, fingerprints.setup(request_context), self.agent_name)
        return request_context

    async def after_node_run(
        self, ctx: RunContext[Any], *, node: "AgentNode[Any]", result: "NodeResult[Any]"
    ) -> "NodeResult[Any]":
        if isinstance(result, End) and not isinstance(result.data.output, DeferredToolRequests):
            # `run_stream` ends from another node, after its caller has got the answer.
            await self._run.state(RunInbox).close(ctx, can_go_on=isinstance(node, CallToolsNode))
        elif isinstance(node, CallToolsNode) and isinstance(result, ModelRequestNode):
            return await self._run.state(Checkpoints).between_steps(ctx, result)
        return result

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Ask the other capabilities, then people, and record the answers."""
        root, own = ctx.root_capability, asking.without_paused(requests)
        if id(requests) in self._asking or root is None:
            return None

        async def ask(remaining: DeferredToolRequests) -> DeferredToolResults | None:
            self._asking.add(id(remaining))  # the root asks this capability first again
            try:
                given = await root.handle_deferred_tool_calls(ctx, requests=remaining)
            finally:
                self._asking.discard(id(remaining))
            return given or await asking.ask(ctx, remaining)

        answers = await record_answers(ctx, own, ask) if own else None
        self._run.pause_if_waiting()
        asking.announce_edits(ctx, answers)
        return answers


async def _claim(
    ctx: RunContext[Any],
    store: SqlStore,
    lease: str,
    agent_name: str | None,
    options: Sequence[str],
) -> Branch | None:
    """Take the run's lease. If another process has it, wait to see whether that is alive.

    Returns where the run comes from, if it is a fork or a follow-up.
    """
    run, first = Run.of(ctx), None
    if step := _enclosing_step(store):
        caller = runs.ParentCall(step.journal.run_id, step.step, step.label.get("id"))
        await store.write(runs.create, run.id, caller, tenant=step.journal.tenant)
    take_lease = partial(
        runs.claim,
        task=run.masker.mask(text_of(ctx.prompt or _last_prompt(ctx.messages))),
        origin=fingerprints.origin(ctx.prompt, ctx.messages),
        tenant=run.tenant,
        is_from_store=run.ticket is not None,
    )
    start = None
    if agent_name and not (run.is_driven or run.enclosing):  # a worker may have to go on with it
        with suppress(ValueError):  # a history that JSON cannot hold is left to its program
            start = Start.of(ctx, options).stored(run.masker)

    branch = None if step else await store.read_inline(branching.of, run.id)
    if branch:  # a history may name its source's conversation, whose state it must not touch
        run.conversation_id = branch.conversation

    def claim(tx: Transaction) -> float | None:
        if run.ticket:
            schedule.check_ticket(tx, run.id, run.ticket)
        seen = take_lease(tx, run.id, lease, conversation=run.conversation_id)
        if not (seen or step):
            if start:
                schedule.add(tx, run.id, f"{AGENT}{agent_name}", *start)
            schedule.begin(tx, run.id, run.ticket)
        return seen

    while seen := await store.write(claim):
        if seen != (first := first or seen):
            raise RunBusy(
                f"Run {run.id!r} is being driven by another live process. If that has fallen "
                "silent, it loses the run when its lease times out."
            )
        await asyncio.sleep(0.05)
    return branch


async def _open(
    ctx: RunContext[Any], store: SqlStore, lease: str, branch: Branch | None
) -> StoredJournal:
    run, workspace, step = Run.of(ctx), ctx.workspace, _enclosing_step(store)
    row, found = await store.read(lambda tx: (runs.get(tx, run.id), entries.load(tx, run.id)))
    backend = workspace.wrapped.backend if isinstance(workspace, WrapperWorkspace) else None
    files = backend if isinstance(backend, StateBackend) else None
    parent = cast(StoredJournal, step.journal) if step else None
    known, ref = entries.place_of(found, run.masker), workspace.ref
    # Replay does not write files again, so the run must go on where they are.
    if known and ref and (known.provider, known.id) != (ref.provider, ref.id):
        raise RunMismatch(
            f"Run {run.id!r} has its files in {known.id!r}, not in {ref.id!r}. "
            "Resume it with the same backend, or use a new run id."
        )
    if files is not None and files.join((store.name, run.id)) and (found or branch):
        files.restore(await store.read(entries.load_files, run.id, run.masker.private_key))
    journal = StoredJournal(store, row, lease, found, run.masker, files, parent)
    journal.shared_steps = branch.steps if branch else 0
    if isinstance(backend, ArtifactBackend) and not parent:
        journal.space = backend.workspace.id
    return journal


def _enclosing_step(store: SqlStore) -> StepHandle | None:
    """The work of another run in this store that this run happens inside."""
    step = running_step.get()
    return step if step and step.journal.store and step.journal.store.name == store.name else None


def _check_agent(tx: Transaction, ctx: RunContext[Any], given_name: str | None) -> Any:
    """Refuse an agent that must not act on this run's approvals. Returns the run's last setup."""
    run_id, name = check_name(str(ctx.run_id), "run id"), ctx.agent and ctx.agent.name
    setup = runs.detail(tx, run_id, "setup")
    if not setup or (row := runs.get(tx, run_id)).tenant != Run.of(ctx).tenant:
        return None  # reveal nothing about another tenant's run
    owner = setup.get("agent")
    if (owner and owner != name) or (owner == "" and given_name and row.status == "waiting"):
        began, now = (repr(each) if each else "one without a name" for each in (owner, name))
        raise RunMismatch(
            f"Run {run_id!r} belongs to {'the agent ' * bool(owner)}{began}, not to {now}. Resume "
            "it with that agent, or use a new run id. If the agent was renamed, give it "
            f"name={owner or None!r} until its runs are done."
        )
    return setup


async def _log_changes(ctx: RunContext[Any], setup: dict[str, str], agent_name: str | None) -> None:
    journal = (run := Run.of(ctx)).stored_journal
    # Another agent may have begun the run since the first check.
    known = await journal.store.read_inline(_check_agent, ctx, agent_name)
    if (owner := known.get("agent") if known else agent_name or "") is not None:
        setup = {**setup, "agent": owner}
    if known != setup:
        await journal.write(lambda tx: runs.set_detail(tx, run.id, "setup", setup), is_small=True)
    if known is not None and known != setup:
        changed = [name for name in setup if setup[name] != known.get(name)]
        await run.report("changed", what=changed, step=journal.answered_steps)


def _success(output: object, masker: Masker) -> tuple[runs.Status, Mapping[str, object]]:
    if awaited := endings.awaited_by(output):
        return "waiting", {"error": awaited}
    return "done", {"output": masked(fingerprints.jsonable(output), masker)}


def _failure(
    error: BaseException, run: Run
) -> tuple[runs.Status, Mapping[str, object], schedule.Next]:
    ending, then = endings.of(error), schedule.Next()
    status = ending.status
    if status == "interrupted":
        return status, {}, schedule.Next(is_handed_over=bool(run.ticket and run.drain.is_closed))
    reason = str(error) if status == "waiting" else model_errors.describe(error)
    if isinstance(error, RunPaused):
        then = schedule.Next(awaits=[request.id for request in error.requests])
    elif _may_pass(error):
        then = schedule.Next(retry_after=getattr(error, "retry_after", None) or 0)
        if run.ticket:  # any other caller gets the error, and the advice to resume
            status, reason = "waiting", model_errors.describe(error, advice=False)
    outcome = {"error": run.masker.mask(reason), "cause": ending.cause, "way_on": ending.way_on}
    if isinstance(error, BudgetExceeded):
        outcome |= {"budget_usd": str(error.budget_usd), "account": error.account}
    return status, outcome, then


def _may_pass(error: BaseException) -> bool:
    """Whether the error is an outage, of the store or of a service that the agent needs."""
    if isinstance(error, StoreError):
        return not isinstance(error, Damaged)
    return isinstance(error, Exception) and is_outage(error)


def _release(
    tx: Transaction,
    run: Run,
    lease: str,
    status: runs.Status,
    outcome: Mapping[str, object],
    then: schedule.Next,
) -> None:
    if run.is_durable and run.stored_journal.parent:
        runs.release(tx, run.id, lease, status, outcome)
    else:
        schedule.release(tx, run.id, lease, status, outcome, then)


def _last_prompt(messages: Sequence[ModelMessage]) -> str | Sequence[UserContent] | None:
    """The user's last prompt in the history, which is where a front end puts it."""
    prompts = (part for part in newest_parts(messages) if isinstance(part, UserPromptPart))
    return next((part.content for part in prompts if not notes.kind_of(part)), None)
