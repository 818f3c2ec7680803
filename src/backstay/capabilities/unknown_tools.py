"""Checking the names that `Approvals` and `Redact` are given against a run's tools."""

import logging
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.exceptions import UserError
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from backstay.capabilities.subagents import SubAgent, SubAgents
from backstay.runtime.run import Run

logger = logging.getLogger("backstay")

# Whether these are offered depends on the backend, which may differ from run to run.
_OURS = {"write", "edit", "delete", "move", "execute", "propose"}


def refuse(
    patterns: Iterable[str], ctx: RunContext[Any], offered: Sequence[ToolDefinition]
) -> None:
    """Raise if a pattern of `Approvals` matches no tool."""
    known, is_complete = _known(ctx, {tool.name for tool in offered})
    for pattern in patterns:
        if any(fnmatchcase(name, pattern) for name in known):
            continue
        if fault := _fault(pattern, known, is_complete):
            raise UserError(
                f"Approvals is to ask about {fault} "
                "For a tool that comes later, give `ask` a function instead."
            )


def warn(names: Iterable[str], ctx: RunContext[Any], offered: Sequence[ToolDefinition]) -> None:
    """Warn of unknown names in `reveal`. One `Redact` may serve agents with other tools."""
    known, is_complete = _known(ctx, {tool.name for tool in offered})
    for name in sorted(set(names) - known):
        if fault := _fault(name, known, is_complete):
            logger.warning("Secrets are to be revealed to %s", fault)


def _fault(name: str, known: set[str], is_complete: bool) -> str | None:
    meant = get_close_matches(name, known, n=1, cutoff=0.6 if is_complete else 0.85)
    guess = f" Did you mean {meant[0]!r}?" if meant else ""
    return f"{name!r}, but no tool has such a name.{guess}" if is_complete or meant else None


def _known(ctx: RunContext[Any], offered: set[str]) -> tuple[set[str], bool]:
    """The tools' names, and whether that is all: a child's MCP server lists its own later."""
    own: list[AbstractToolset[Any]] = []
    for toolset in ctx.agent.toolsets if ctx.agent else ():
        toolset.apply(own.append)
    # A function that is not offered yet counts, unless it is offered under a prefix.
    hidden = {n for n in _functions(own) if not any(o.endswith(f"_{n}") for o in offered)}
    kinds = [kind for each in Run.of(ctx).all(SubAgents) for kind in each.kinds]
    given = [toolset for kind in kinds for toolset in _toolsets_of(kind)]
    is_complete = all(isinstance(toolset, FunctionToolset) for toolset in given)
    return offered | hidden | _functions(given) | _OURS, is_complete


def _toolsets_of(kind: SubAgent) -> list[object]:
    brought = filter(None, (capability.get_toolset() for capability in kind.capabilities))
    return [FunctionToolset(kind.tools or ()), *(kind.toolsets or ()), *brought]


def _functions(toolsets: Iterable[object]) -> set[str]:
    return {name for each in toolsets if isinstance(each, FunctionToolset) for name in each.tools}
