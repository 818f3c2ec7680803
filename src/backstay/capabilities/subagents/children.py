"""Building a sub-agent from its description and from what it inherits."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pydantic_ai import Agent, RunContext, ToolDefinition
from pydantic_ai.capabilities import AbstractCapability, CombinedCapability, WrapperCapability
from pydantic_ai.durable_exec import BaseDurabilityCapability
from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings
from pydantic_ai.toolsets import AbstractToolset
from pydantic_ai.workspaces import Workspace, WorkspaceRef, WrapperWorkspace

from backstay.capabilities.context import ContextManagerCapability, EvictionCapability
from backstay.capabilities.cost import CostTracking
from backstay.capabilities.durable import Durable
from backstay.capabilities.files.capability import DepsWorkspace
from backstay.capabilities.loops import StuckLoopDetection
from backstay.core import limits
from backstay.runtime import upstream
from backstay.runtime.run import Feature, Run

_INSTRUCTIONS = (
    "Another agent has handed you this task. It sees only your final message, so put everything "
    "that it needs there."
)
# A child's own instance of these takes the parent's place. All others, such as guards, add up.
_REPLACEABLE = (ContextManagerCapability, CostTracking, EvictionCapability, StuckLoopDetection)


@dataclass(frozen=True)
class SubAgent:
    """A kind of child that the model can ask for by name.

    Args:
        name: What the model calls it.
        description: Tells the model what it is for.
        instructions: The child's own.
        model: By default the parent's, with its settings.
        tools: With `toolsets`, takes the place of those that the parent was built with.
        only: The names of the only tools that it is offered, those of capabilities included.
        capabilities: Added to those that it inherits.
    """

    name: str
    description: str
    instructions: str | None = None
    _: KW_ONLY
    model: Model | str | None = None
    model_settings: ModelSettings | None = None
    tools: Sequence[Any] | None = None
    toolsets: Sequence[AbstractToolset[Any]] | None = None
    only: Sequence[str] | None = None
    capabilities: Sequence[AbstractCapability[Any]] = ()

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w-]{1,64}", self.name):
            raise ValueError(f"A sub-agent's name is one word, not {self.name!r}.")
        if isinstance(self.only, str) or any(isinstance(tool, str) for tool in self.tools or ()):
            raise TypeError("`tools` is a list of functions, and `only` a list of tools' names.")


@dataclass(frozen=True)
class ParentConfig:
    """A run's model and capabilities, from before they took on any state of that run."""

    model: Any
    capabilities: AbstractCapability[Any]


def build(kind: SubAgent, ctx: RunContext[Any], parent_config: ParentConfig) -> Agent[Any, str]:
    """The agent for one `task` call of the run that `ctx` belongs to."""
    assert ctx.agent is not None
    inherited = parent_config.capabilities.visit_and_replace(lambda c: _inherited(c, kind, ctx))
    capabilities = [_Child(ctx, _workspace_of(ctx), kind.only), inherited, *kind.capabilities]
    if (run := Run.of(ctx)).is_durable:
        capabilities.append(Durable(run.store))
    functions, toolsets = upstream.own_tools(ctx.agent)
    has_own_tools = kind.tools is not None or kind.toolsets is not None
    settings: Any = None if kind.model else ctx.model_settings
    child = Agent(
        kind.model or parent_config.model,
        name=kind.name,
        instructions=kind.instructions,
        deps_type=ctx.agent.deps_type,
        model_settings=ModelSettings(**{**(settings or {}), **(kind.model_settings or {})}),
        tools=(kind.tools or ()) if has_own_tools else list(functions.tools.values()),
        toolsets=kind.toolsets if has_own_tools else toolsets,
        tool_timeout=functions.timeout,
        validation_context=ctx.validation_context,
        retries={"tools": limits.TOOL_RETRIES, "output": limits.OUTPUT_RETRIES},
        capabilities=[capability for capability in capabilities if capability is not None],
    )
    child.instrument = ctx.agent.instrument
    return child


@dataclass
class _Child(Feature):
    """Ties a sub-agent's run to its parent's."""

    caller: RunContext[Any]
    workspace: Workspace | None
    only: Sequence[str] | None

    def join(self, run: Run) -> None:
        if run.caller is None:  # the others were inherited, and come later
            run.caller = self.caller

    def get_instructions(self) -> str:
        return _INSTRUCTIONS

    def get_workspace(self, ctx: RunContext[Any], *, ref: WorkspaceRef | None) -> Workspace | None:
        return self.workspace

    async def prepare_tools(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        return [tool for tool in tool_defs if self.only is None or tool.name in self.only]


def _inherited(
    capability: AbstractCapability[Any], kind: SubAgent, ctx: RunContext[Any]
) -> AbstractCapability[Any] | None:
    """The capability for the child, or None. An unknown one is kept: it may be a safeguard."""
    if decide := getattr(capability, "for_subagent", None):
        chosen: AbstractCapability[Any] | None = decide(ctx)
        return chosen
    is_replaced = any(
        isinstance(capability, default) and isinstance(own, default)
        for own in kind.capabilities
        for default in _REPLACEABLE
    )
    # An engine, and the companions that pydantic-ai gives it, are bound to one agent.
    is_engine = isinstance(capability, BaseDurabilityCapability)
    is_bound = is_engine or upstream.is_of_engine(capability)
    opts_out = isinstance(capability, Feature) and not capability.is_inherited
    if is_replaced or is_bound or opts_out or _owns_workspace(capability, ctx):
        return None
    return capability


def _owns_workspace(capability: AbstractCapability[Any], ctx: RunContext[Any]) -> bool:
    """Whether the capability supplies the workspace. In a child, it might tear that down."""
    is_group = isinstance(capability, WrapperCapability) and isinstance(
        capability.wrapped, CombinedCapability
    )
    if is_group or isinstance(capability, DepsWorkspace):
        return False
    return capability.get_workspace(ctx, ref=ctx.workspace.ref) is not None


def _workspace_of(ctx: RunContext[Any]) -> Workspace | None:
    workspace = ctx.workspace
    if Run.of(ctx).is_durable and isinstance(workspace, WrapperWorkspace):
        return workspace.wrapped  # the outer layer writes to the parent's journal
    return workspace if workspace.attached else None
