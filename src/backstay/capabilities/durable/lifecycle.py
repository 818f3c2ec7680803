"""The hooks that have to come before and after those of all other capabilities."""

from contextvars import ContextVar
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
from pydantic_ai.exceptions import UserError
from pydantic_ai.messages import ModelMessage
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset
from pydantic_graph import End, GraphRunContext

from backstay.capabilities.approvals import asking
from backstay.capabilities.durable import decisions
from backstay.capabilities.durable.attempt import Attempt
from backstay.capabilities.durable.checkpoints import Checkpoints
from backstay.capabilities.durable.inbox import Inbox
from backstay.capabilities.durable.model_requests import RecordedModel
from backstay.capabilities.durable.toolsets import OuterTools, ProxyToolset
from backstay.core.errors import RunMismatch
from backstay.core.names import check_name
from backstay.runtime import fingerprints
from backstay.runtime.journal import Journal
from backstay.runtime.run import DRIVER_ID, report, tenant_of
from backstay.runtime.side_requests import JOURNAL, wrapping_side_requests
from backstay.runtime.upstream import Graph
from backstay.store import SqlStore, runs
from backstay.store.database import Transaction

_asking: ContextVar[object] = ContextVar("backstay_asking", default=None)


@dataclass
class RunLifecycle(AbstractCapability[Any]):
    """The outermost half of `Durable`. Each run has its own copy."""

    store: SqlStore
    relay: ProxyToolset
    tenant: str
    agent_name: str | None = None
    """The name that the agent was given. One that pydantic-ai infers changes with a variable's."""
    id: str | None = field(default=DRIVER_ID, kw_only=True)
    journal: Journal | None = field(default=None, init=False)
    inbox: Inbox = field(init=False, repr=False, compare=False)
    _compared_setup: bool = field(default=False, init=False)
    _checkpoints: Checkpoints | None = field(default=None, init=False)

    checkpointed = ()

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[AbstractCapability])

    async def for_run(self, ctx: RunContext[Any]) -> "RunLifecycle":
        return replace(self)

    def use_checkpoints(self, graph: GraphRunContext[Any, Any]) -> None:
        """Hooks do not see all of a run's state, so whoever started the run has to hand it in."""
        if self.journal is not None:
            self._checkpoints = Checkpoints(self.journal, self.inbox, Graph(graph))
            self.journal.renew_retries = Graph(graph).renew_retries

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return OuterTools(toolset, self.relay)

    def get_wrapper_model(self, model: Model) -> Model | None:
        # Outside all other wrappers, which therefore see only the requests that are really sent.
        return RecordedModel(model, self.journal, "model") if self.journal else None

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        async def work(inbox: Inbox, journal: Journal) -> AgentRunResult[Any]:
            self.inbox, self.journal = inbox, journal
            with wrapping_side_requests(JOURNAL, lambda it: RecordedModel(it, journal, "aside")):
                return await handler()

        # Before the claim, so that a refused run keeps its status.
        _check_agent(ctx, await self.store.read(_setup_of, str(ctx.run_id), tenant_of(ctx)))
        try:
            return await Attempt(self.store, ctx).make(work)
        finally:
            self.journal = self._checkpoints = None

    async def on_run_error(
        self, ctx: RunContext[Any], *, error: BaseException
    ) -> AgentRunResult[Any]:
        # pydantic-ai asks handlers once a step, and objects if an approved call defers again.
        if isinstance(error, UserError) and self.journal is not None:
            self.journal.pause_if_waiting()
        raise error

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        """Restore how calls went, and deliver the messages that people have left for this run."""
        assert self.journal is not None
        self.journal.check()
        self.journal.pause_if_waiting()  # in case a hook has swallowed the pause
        self.journal.begin_step(ctx.run_step)
        messages = await decisions.keep_verdicts(self.journal, ctx.run_step, messages)
        return await self.inbox.deliver(messages)

    async def after_node_run(
        self, ctx: RunContext[Any], *, node: "AgentNode[Any]", result: "NodeResult[Any]"
    ) -> "NodeResult[Any]":
        if isinstance(result, End) and not isinstance(result.data.output, DeferredToolRequests):
            # `run_stream` ends from another node, after its caller has got the answer.
            await self.inbox.close(ctx, can_go_on=isinstance(node, CallToolsNode))
        elif isinstance(node, CallToolsNode) and isinstance(result, ModelRequestNode):
            if self._checkpoints:
                return await self._checkpoints.between_steps(ctx, result)
        return result

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self._checkpoints:
            self._checkpoints.before_request(ctx, request_context)
        if self.journal is not None and not self._compared_setup:
            self._compared_setup = True
            await _log_changes(
                ctx, self.journal, fingerprints.setup(request_context), self.agent_name
            )
        return request_context

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """As the outermost this is asked first, so it asks the others and records their answers."""
        root, journal = ctx.root_capability, self.journal
        if _asking.get() is self or journal is None or root is None:
            return None

        async def ask(remaining: DeferredToolRequests) -> DeferredToolResults | None:
            given = await root.handle_deferred_tool_calls(ctx, requests=remaining)
            return given or await asking.ask(journal, ctx, remaining)

        token, answers = _asking.set(self), None
        try:
            if own := asking.without_paused(requests):
                answers = await decisions.record_answers(journal, ctx, own, ask)
        finally:
            _asking.reset(token)
        journal.pause_if_waiting()
        asking.announce_edits(ctx, answers)
        return answers


def _setup_of(tx: Transaction, run_id: str, tenant: str) -> dict[str, str] | None:
    """How the run's last attempt was set up. Of another tenant's run nothing is told."""
    setup: dict[str, str] | None = runs.detail(tx, check_name(run_id, "run id"), "setup")
    return setup if setup and runs.get(tx, run_id).tenant == tenant else None


def _check_agent(ctx: RunContext[Any], setup: dict[str, str] | None) -> None:
    """Another agent must not act on this run's history and approvals."""
    owner, name = setup and setup.get("agent"), ctx.agent and ctx.agent.name
    if owner and owner != name:
        raise RunMismatch(
            f"Run {ctx.run_id!r} belongs to the agent {owner!r}, not to "
            f"{repr(name) if name else 'one without a name'}. Resume it with that agent, or use a "
            f"new run id. If the agent was renamed, give it name={owner!r} until its runs are done."
        )


async def _log_changes(
    ctx: RunContext[Any], journal: Journal, setup: dict[str, str], agent_name: str | None
) -> None:
    known = await journal.store.read(runs.detail, journal.run_id, "setup")
    _check_agent(ctx, known)  # another agent may have begun the run since the first check
    if owner := known.get("agent") if known else agent_name:
        setup = {**setup, "agent": owner}
    if known != setup:
        await journal.write(lambda tx: runs.set_detail(tx, journal.run_id, "setup", setup))
    if known is not None and known != setup:
        changed = [name for name in setup if setup[name] != known.get(name)]
        await report(ctx, "changed", what=changed, step=journal.answered_steps)
