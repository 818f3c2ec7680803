"""The `SubAgents` capability, and its `task` tool."""

import asyncio
from collections.abc import Mapping, Sequence
from contextvars import Context, copy_context
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from typing import Any, Self
from uuid import uuid4

import anyio
from pydantic_ai import (
    AgentRunResult,
    ModelRequestNode,
    RunContext,
    Tool,
    ToolDefinition,
    ToolReturn,
)
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.capabilities import (
    AgentNode,
    NodeResult,
    WrapRunHandler,
    WrapToolExecuteHandler,
)
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ToolReturnPart
from pydantic_ai.usage import RunUsage
from pydantic_ai.workspaces import WorkspaceRef

from backstay.capabilities.builtin_tools import IDEMPOTENT, ToolProvider
from backstay.capabilities.cost import CostTracking
from backstay.capabilities.durable import Durable
from backstay.capabilities.recovery.retries import is_outage
from backstay.capabilities.subagents.children import ParentConfig, SubAgent, build
from backstay.core import errors, limits, peer_options
from backstay.core.requests import RunPaused
from backstay.core.text import one_line, well_formed
from backstay.runtime import endings, upstream
from backstay.runtime.journal import running_step
from backstay.runtime.model_errors import describe
from backstay.runtime.run import Run

SUBAGENTS_ID = "backstay_subagents"
GENERAL = SubAgent("general", "Has your tools.")

_USAGE_KEY = "backstay_usage"


@dataclass
class SubAgents(ToolProvider):
    """Offers `task`, which hands work to a child run and returns its answer.

    Args:
        agents: Named kinds of child, beside the general one. One named "general" replaces that.
        max_parallel: How many children of one run work at once. The rest wait their turn.
        max_depth: How many generations there may be below the outermost run.
        event_stream_handler: Gets the events of each child, with that child's context.
    """

    agents: Sequence[SubAgent | Mapping[str, Any]] = ()
    _: KW_ONLY
    max_parallel: int = limits.PARALLEL_SUBAGENTS
    max_depth: int = limits.SUBAGENT_DEPTH
    event_stream_handler: EventStreamHandler[Any] | None = None
    id: str | None = SUBAGENTS_ID

    toolset_id = SUBAGENTS_ID

    def __post_init__(self) -> None:
        if self.max_parallel < 1 or self.max_depth < 1:
            raise ValueError("max_parallel and max_depth must be positive.")
        for fields in (a for a in self.agents if isinstance(a, Mapping)):
            peer_options.refuse(fields, peer_options.PYDANTIC_DEEP_SUBAGENT)
        given = [a if isinstance(a, SubAgent) else SubAgent(**a) for a in self.agents]
        if len({kind.name for kind in given}) < len(given):
            raise ValueError("Each sub-agent needs a name of its own.")
        self._kinds = {kind.name: kind for kind in (GENERAL, *given)}

    @classmethod
    def from_spec(
        cls,
        agents: Sequence[dict[str, Any]] = (),
        *,
        max_parallel: int = limits.PARALLEL_SUBAGENTS,
        max_depth: int = limits.SUBAGENT_DEPTH,
    ) -> "SubAgents":
        return cls(agents, max_parallel=max_parallel, max_depth=max_depth)

    @property
    def kinds(self) -> list[SubAgent]:
        return list(self._kinds.values())

    def own_tools(self) -> list[Tool[Any]]:
        return [_tool()]

    def get_workspace(self, ctx: RunContext[Any], *, ref: WorkspaceRef | None) -> None:
        """Offer no workspace. Having this hook makes `ctx.root_capability` whole in `for_run`."""

    def copy_for_run(self, ctx: RunContext[Any]) -> Self:
        assert ctx.root_capability is not None
        own = super().copy_for_run(ctx)
        own._begin(ParentConfig(ctx.model, ctx.root_capability))
        return own

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        try:
            return await handler()
        finally:
            # A cancelled run can get here ahead of its calls. No child may outlast its parent.
            for child in self._children:
                if not child.cancelling():
                    child.cancel()
            if self._children:
                with anyio.CancelScope(shield=True):
                    await asyncio.wait(self._children)

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, args: Any, handler: WrapToolExecuteHandler, **_: Any
    ) -> Any:
        # Inside a recorded call pydantic-ai records nothing more, so a child starts from out here.
        self._outside_calls[ctx.tool_call_id] = copy_context()
        try:
            return await handler(args)
        finally:
            self._outside_calls.pop(ctx.tool_call_id, None)

    async def after_node_run(
        self, ctx: RunContext[Any], *, node: "AgentNode[Any]", result: "NodeResult[Any]"
    ) -> "NodeResult[Any]":
        """Add the sub-agents' usage. It is stored with their answers, so replay adds it too."""
        for part in result.request.parts if isinstance(result, ModelRequestNode) else ():
            if isinstance(part, ToolReturnPart) and isinstance(part.metadata, dict):
                if used := part.metadata.get(_USAGE_KEY):
                    ctx.usage.incr(JSON_CODEC.load(RunUsage, used))
        while self._failed_usage:
            ctx.usage.incr(self._failed_usage.pop())
        return result

    def _begin(self, parent_config: ParentConfig) -> None:
        self._parent_config = parent_config
        self._turns = asyncio.Semaphore(self.max_parallel)
        self._children: set[asyncio.Task[Any]] = set()
        self._failed_usage: list[RunUsage] = []
        self._outside_calls: dict[str | None, Context] = {}

    def _offer(self, ctx: RunContext[Any], tool: ToolDefinition) -> ToolDefinition | None:
        if Run.of(ctx).depth >= self.max_depth:
            return None
        schema = tool.parameters_json_schema
        properties = {"prompt": schema["properties"]["prompt"]}
        if len(self._kinds) > 1:
            listing = "\n".join(f"{kind.name}: {kind.description}" for kind in self._kinds.values())
            choice = {"type": "string", "enum": list(self._kinds), "description": listing}
            properties["agent"] = choice
        return replace(tool, parameters_json_schema={**schema, "properties": properties})

    async def _delegate(self, ctx: RunContext[Any], prompt: str, name: str) -> ToolReturn:
        if name not in self._kinds:
            known = ", ".join(self._kinds)
            raise ToolFailed(f"There is no sub-agent {one_line(name, 60)!a}. Choose from: {known}.")
        if not prompt.strip():
            raise ToolFailed("The prompt is empty. It is all that the sub-agent gets to see.")
        kind = self._kinds[name]
        context = self._outside_calls[ctx.tool_call_id].copy()
        context.run(running_step.set, running_step.get())
        # The child counts on from the parent's usage, so the parent's limits bind it too.
        before, usage = deepcopy(ctx.usage), deepcopy(ctx.usage)
        child = asyncio.create_task(
            self._run(ctx, kind, well_formed(prompt), usage), context=context
        )
        self._children.add(child)
        child.add_done_callback(self._children.discard)
        try:
            answer = await child
        except Exception as error:
            if _ends_the_run(error, kind, ctx):
                if self._children and not isinstance(error, RunPaused):
                    await asyncio.wait(self._children)  # raising would cancel them
                raise
            self._failed_usage.append(usage - before)
            reason = well_formed(one_line(describe(error, advice=False), 1_000))
            raise ToolFailed(
                f"The sub-agent failed, perhaps after changing things. {reason}"
            ) from None
        return ToolReturn(answer, metadata={_USAGE_KEY: JSON_CODEC.dump(RunUsage, usage - before)})

    async def _run(self, ctx: RunContext[Any], kind: SubAgent, prompt: str, usage: RunUsage) -> str:
        engines = (run := Run.of(ctx)).all(Durable)
        run_id = (engines and engines[0].get_default_run_id()) or str(uuid4())
        async with self._turns:
            agent = build(kind, ctx, self._parent_config)
            result: AgentRunResult[str] = await agent.run(
                prompt,
                model=agent.model if kind.model else None,  # over one that a capability picks
                run_id=run_id,
                deps=ctx.deps,
                metadata=ctx.metadata,
                usage=usage,
                usage_limits=ctx.usage_limits,
                event_stream_handler=run.root.on_subagent_event or self.event_stream_handler,
                **upstream.user_of(ctx),
            )
        return result.output


async def task(ctx: RunContext[Any], prompt: str, agent: str = GENERAL.name) -> ToolReturn:
    """Have a sub-agent do a large, self-contained piece of work on your files, and report back. \
It sees only the prompt. Calls in one response run in parallel."""
    return await _of_run(ctx)._delegate(ctx, prompt, agent)


def _ends_the_run(error: Exception, kind: SubAgent, ctx: RunContext[Any]) -> bool:
    """Whether a child's error ends the parent too, because no model can fix it."""
    if isinstance(error, errors.BudgetExceeded):
        own = [c.budget_usd for c in kind.capabilities if isinstance(c, CostTracking)]
        return error.budget_usd not in own
    if (ending := endings.of(error)).cause == "provider" or is_outage(error):
        return Run.of(ctx).is_durable  # resuming keeps the child's work; a new one would not
    return ending.is_external


def _of_run(ctx: RunContext[Any]) -> SubAgents:
    return Run.of(ctx).all(SubAgents)[0]


@cache
def _tool() -> Tool[Any]:
    # Idempotent, since making the call again resumes the same child.
    return Tool(task, annotations=IDEMPOTENT, prepare=lambda ctx, it: _of_run(ctx)._offer(ctx, it))
