"""Running under another durable engine, such as DBOS, in place of `Durable`.

Such an engine records model requests, and runs hooks and function tools again on recovery. So
what our hooks fetch, and each call of our own tools, becomes one of its steps.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from secrets import token_hex
from typing import Any, TypeVar, cast

from pydantic_ai import RunContext
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, CombinedCapability, durable_operation
from pydantic_ai.durable_exec import BaseDurabilityCapability, DurabilityEngineSpec
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset

from backstay.capabilities.backends.state import StateBackend
from backstay.capabilities.builtin_tools import is_builtin
from backstay.core.codec import digest
from backstay.core.errors import NotReplayable, RunMismatch
from backstay.runtime.context_vars import bound
from backstay.runtime.journal import Journal
from backstay.runtime.masking import masked_record
from backstay.runtime.notes import UNKNOWN_OUTCOME
from backstay.runtime.run import Feature, Run, capabilities_of_type
from backstay.store import SqlStore, seen
from backstay.workspace import Store

T = TypeVar("T")

OUR_ENGINE = "Backstay"

_work: ContextVar[Callable[[], Awaitable[Any]] | None] = ContextVar("backstay_work", default=None)


class ExternalEngineSupport(Feature):
    """A capability that brings `ExternalEngineAdapter` along to an agent that needs it."""

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        root = agent.root_capability
        engines = [it.engine_spec for it in capabilities_of_type(root, BaseDurabilityCapability)]
        others = [spec for spec in engines if spec.engine_name != OUR_ENGINE]
        if others and next(iter(capabilities_of_type(root, ExternalEngineSupport)), None) is self:
            return CombinedCapability([self, ExternalEngineAdapter(others[0])])
        return self

    def durable_unsupported_reason(self, spec: DurabilityEngineSpec) -> str | None:
        if spec.thread_wakeable_loop:
            return None
        return needs_our_journal(spec, "it reaches its store from the run's own code")


def needs_our_journal(spec: DurabilityEngineSpec, why: str) -> str | None:
    """A `durable_unsupported_reason` for a capability that works only under `Durable`."""
    if spec.engine_name == OUR_ENGINE:
        return None
    return f"{why}. Leave it out, or use {OUR_ENGINE}'s Durable as the engine"


class EngineJournal(Journal):
    """The journal of a run that another engine records, and of its sub-agents."""

    def __init__(self, engine: "ExternalEngineAdapter") -> None:
        super().__init__()
        self.engine, self.store = engine, engine.store

    async def once(self, ctx: RunContext[Any], name: str, work: Callable[[], Awaitable[T]]) -> T:
        async def safe() -> T:
            return cast(T, masked_record(await work(), Run.of(ctx).masker))

        return await self.engine.once(ctx, name, safe)

    async def input(self, ctx: RunContext[Any], name: str, fetch: Callable[[], Awaitable[T]]) -> T:
        return await self.once(ctx, name, fetch)

    def for_subagent(self) -> Journal:
        return self


@dataclass
class ExternalEngineAdapter(Feature):
    """Records our hooks' inputs and our tools' calls as steps of the other engine."""

    spec: DurabilityEngineSpec
    store: SqlStore = field(default_factory=Store)
    """For what must outlast a kill in the middle of a step, such as a reservation."""
    is_recording: bool = False
    id: str | None = field(default="backstay_engine", kw_only=True)
    _run_key: str | None = field(default=None, init=False)

    is_inherited = False  # a child runs inside one step

    def join(self, run: Run) -> None:
        if self.is_recording:
            run.journal = EngineJournal(self)

    def copy_for_run(self, ctx: RunContext[Any]) -> "ExternalEngineAdapter":
        return replace(self, is_recording=ctx.in_durable_context)

    async def before_run(self, ctx: RunContext[Any]) -> None:
        if not self.is_recording:
            return
        if ctx.workspace.ref == StateBackend.ref:
            raise NotReplayable(
                f"{self.spec.engine_name} cannot bring back files that are kept in memory. "
                "Run the agent with deps=DeepAgentDeps(LocalBackend(folder)), or in a sandbox."
            )
        await self.run_key(ctx)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        if not self.is_recording or "function" in self.spec.wrapped_toolset_kinds:
            return None
        return _OurTools(toolset, self)

    async def run_key(self, ctx: RunContext[Any]) -> str:
        """A unique name for the run in our store. Its id may repeat in another engine database."""

        async def draw() -> str:
            return f"{str(ctx.run_id)[:150]}#{token_hex(8)}"

        self._run_key = self._run_key or await self.once(ctx, "key", draw)
        return self._run_key

    async def once(self, ctx: RunContext[Any], name: str, work: Callable[[], Awaitable[T]]) -> T:
        with bound(_work, work):
            recorded_name, value = await self._step(ctx, f"{ctx.run_step}:{name}")
        if recorded_name != f"{ctx.run_step}:{name}":  # the engine knows steps only by position
            raise RunMismatch(
                f"The replay of run {ctx.run_id!r} took another course at step {ctx.run_step} than "
                "the run did. Recover it with the capabilities that it had."
            )
        return cast(T, value)

    @durable_operation("step")
    async def _step(self, ctx: RunContext[Any], name: str) -> tuple[str, Any]:
        if (work := _work.get()) is None:
            why = needs_our_journal(self.spec, "Our steps cannot run in another process")
            raise NotReplayable(f"{why}.")
        return name, await work()


@dataclass
class _OurTools(WrapperToolset[Any]):
    """Runs each call of one of Backstay's tools as a step of the other engine."""

    engine: ExternalEngineAdapter

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if not _is_ours(tool):
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        hints = tool.tool_def.annotations

        async def call() -> dict[str, Any]:
            if not (hints and hints.read_only) and not await self._begin(ctx):
                return {"failure": UNKNOWN_OUTCOME}
            try:
                return {"result": await self.wrapped.call_tool(name, tool_args, ctx, tool)}
            except ToolFailed as failure:
                return {"failure": failure.message}

        outcome = await self.engine.once(ctx, f"tool:{name}", call)
        if "failure" in outcome:
            raise ToolFailed(outcome["failure"])
        return outcome["result"]

    async def _begin(self, ctx: RunContext[Any]) -> bool:
        """Whether this call starts for the first time. The engine would repeat it after a kill."""
        store, run = self.engine.store, await self.engine.run_key(ctx)
        call = digest([ctx.run_step, ctx.tool_call_id])
        if await store.read(seen.last, run, call):
            return False
        await store.write(seen.mark, run, call, "started", "")
        await store.flush()
        return True


def _is_ours(tool: ToolsetTool[Any]) -> bool:
    """Whether the tool is one of Backstay's. The user's own follow the engine's rules."""
    leaves: list[AbstractToolset[Any]] = []
    tool.toolset.apply(leaves.append)
    source = tool.tool_def.toolset_id
    kinds = (kind for leaf in leaves if leaf.id == source for kind in type(leaf).__mro__)
    return is_builtin(tool.tool_def) or any(
        kind.__module__.startswith("backstay.") for kind in kinds
    )
