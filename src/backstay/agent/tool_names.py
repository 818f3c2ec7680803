"""Checking the names in `Approvals(ask=[...])` against the tools that a run can have."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.exceptions import UserError
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from backstay.agent.stack import find
from backstay.agent.subagents import SubAgent, SubAgents

# Whether these are offered depends on the backend, which may differ from run to run.
_OURS = {"write", "edit", "execute", "propose"}


def check(patterns: Iterable[str], ctx: RunContext[Any], offered: Sequence[ToolDefinition]) -> None:
    known, is_complete = _known(ctx, {tool.name for tool in offered})
    for pattern in patterns:
        if any(fnmatchcase(name, pattern) for name in known):
            continue
        meant = get_close_matches(pattern, known, n=1, cutoff=0.6 if is_complete else 0.85)
        if is_complete or meant:
            guess = f" Did you mean {meant[0]!r}?" if meant else ""
            raise UserError(
                f"Approvals is to ask about {pattern!r}, but no tool has such a name.{guess} "
                "For a tool that comes later, give `ask` a function instead."
            )


def _known(ctx: RunContext[Any], offered: set[str]) -> tuple[set[str], bool]:
    """The names, and whether that is all: a child's server lists its tools only once it runs."""
    own: list[AbstractToolset[Any]] = []
    for toolset in ctx.agent.toolsets if ctx.agent else ():
        toolset.apply(own.append)
    # A function that is not offered yet counts, unless it is offered under a prefix.
    hidden = {n for n in _functions(own) if not any(o.endswith(f"_{n}") for o in offered)}
    kinds = [kind for each in find(ctx.root_capability, SubAgents) for kind in each.kinds]
    given = [toolset for kind in kinds for toolset in _toolsets_of(kind)]
    is_complete = all(isinstance(toolset, FunctionToolset) for toolset in given)
    return offered | hidden | _functions(given) | _OURS, is_complete


def _toolsets_of(kind: SubAgent) -> list[object]:
    brought = filter(None, (capability.get_toolset() for capability in kind.capabilities))
    return [FunctionToolset(kind.tools or ()), *(kind.toolsets or ()), *brought]


def _functions(toolsets: Iterable[object]) -> set[str]:
    return {name for each in toolsets if isinstance(each, FunctionToolset) for name in each.tools}
