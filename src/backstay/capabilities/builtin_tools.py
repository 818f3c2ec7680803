"""The base class of the capabilities that offer Backstay's own tools."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from pydantic_ai import RunContext, Tool, ToolDefinition
from pydantic_ai.capabilities import AbstractCapability, CombinedCapability
from pydantic_ai.tools import ToolAnnotations
from pydantic_ai.toolsets import (
    AbstractToolset,
    CombinedToolset,
    FunctionToolset,
    PrefixedToolset,
    RenamedToolset,
    ToolsetTool,
    WrapperToolset,
)

from backstay.runtime.run import Feature

READ_ONLY = ToolAnnotations(read_only=True)
IDEMPOTENT = ToolAnnotations(idempotent=True)


class ToolProvider(Feature):
    """A capability with tools. Each is prepared once a run; a user's of the same name wins.

    For each toolset pydantic-ai starts three tasks a step, so the first of these on an agent offers
    the tools of all.
    """

    backstay_stage = None
    toolset_id: str
    _offers_for: "Sequence[ToolProvider] | None" = None

    def own_tools(self) -> Sequence[Tool[Any]]:
        raise NotImplementedError

    def get_toolset(self) -> AbstractToolset[Any] | None:
        owners = [self] if self._offers_for is None else self._offers_for
        return _Offered([owner._toolset for owner in owners]) if owners else None

    def copy_for_run(self, ctx: RunContext[Any]) -> Self:
        # A provider that is wrapped, or that the run adds or replaces, keeps its own toolset.
        built_with = _providers_in(ctx.agent.root_capability if ctx.agent else None)
        peers = [it for key, it in _providers_in(ctx.root_capability).items() if key in built_with]
        own = copy(self)
        if id(self) in map(id, peers):
            own._offers_for = peers if peers[0] is self else ()
        return own

    @cached_property
    def _toolset(self) -> AbstractToolset[Any]:
        """The toolset, cached because durable engines need the same object in every run."""
        return _Owned(FunctionToolset(self.own_tools(), id=self.toolset_id), self.id)


def is_builtin(tool: ToolDefinition) -> bool:
    return str(tool.toolset_id).startswith("backstay_")


def user_tool_names(ctx: RunContext[Any]) -> set[str]:
    """The names of the function tools that the agent has besides ours."""
    return set().union(*map(_names_in, ctx.agent.toolsets if ctx.agent else ()))


@dataclass
class _Offered(CombinedToolset[Any]):
    """The tools of several providers, listed once a run, less those that the user overrides."""

    _tools: dict[str, ToolsetTool[Any]] | None = field(default=None, init=False)

    async def for_run_step(self, ctx: RunContext[Any]) -> Self:
        return self

    async def get_instructions(self, ctx: RunContext[Any]) -> None:
        return None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        if self._tools is None:
            self._tools = await super().get_tools(ctx)
        taken = user_tool_names(ctx)
        return {name: tool for name, tool in self._tools.items() if name not in taken}


@dataclass
class _Owned(WrapperToolset[Any]):
    """Labels each tool with the id of the capability that provides it."""

    owner: str | None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return {
            name: replace(tool, tool_def=replace(tool.tool_def, capability_id=self.owner))
            for name, tool in (await super().get_tools(ctx)).items()
        }


def _providers_in(root: AbstractCapability[Any] | None) -> dict[int, ToolProvider]:
    members = root.capabilities if isinstance(root, CombinedCapability) else ()
    return {id(m): m for m in members if isinstance(m, ToolProvider) and not m.defer_loading}


def _names_in(toolset: AbstractToolset[Any]) -> set[str]:
    match toolset:
        case _Offered():
            return set()
        case FunctionToolset() if not str(toolset.id).startswith("backstay_"):
            return set(toolset.tools)
        case CombinedToolset():
            return set().union(*map(_names_in, toolset.toolsets))
        case PrefixedToolset():
            return {f"{toolset.prefix}_{name}" for name in _names_in(toolset.wrapped)}
        case RenamedToolset():
            renamed = {old: new for new, old in toolset.name_map.items()}
            return {renamed.get(name, name) for name in _names_in(toolset.wrapped)}
        case WrapperToolset():
            return _names_in(toolset.wrapped)
    inner: list[AbstractToolset[Any]] = []
    toolset.apply(inner.append)
    return set().union(*(_names_in(each) for each in inner if each is not toolset))
