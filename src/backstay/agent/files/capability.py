"""The capability that gives a run its workspace and the tools to work in it."""

from dataclasses import dataclass, field, replace
from functools import cache
from os import PathLike
from typing import Any

from pydantic_ai import RunContext, Tool, ToolDefinition
from pydantic_ai.tools import ToolAnnotations
from pydantic_ai.toolsets import (
    AbstractToolset,
    CombinedToolset,
    FunctionToolset,
    PrefixedToolset,
    RenamedToolset,
    WrapperToolset,
)
from pydantic_ai.workspaces import (
    SupportsCommands,
    WorkspaceBackend,
    WorkspaceRef,
)

from backstay.agent.backends.state import StateBackend
from backstay.agent.durable.engines import Portable
from backstay.agent.files import versioned
from backstay.agent.files.executing import execute
from backstay.agent.files.places import backend_of
from backstay.agent.files.reading import ls, read
from backstay.agent.files.searching import glob, grep
from backstay.agent.files.writing import edit, write
from backstay.core.errors import RunMismatch

TOOLSET_ID = "backstay_files"
READ_ONLY = ToolAnnotations(read_only=True)
IDEMPOTENT = ToolAnnotations(idempotent=True)


@dataclass
class DeepAgentDeps:
    """What a deep agent's run works with. Subclass it to carry your own dependencies too."""

    backend: WorkspaceBackend = field(default_factory=StateBackend)

    def __post_init__(self) -> None:
        if isinstance(self.backend, str | PathLike):  # the run would write to memory instead
            raise TypeError(f"The backend is a path. Give LocalBackend({str(self.backend)!r}).")


@dataclass
class Files(Portable):
    """File tools on `deps.backend`, or on the workspace that another capability supplies."""

    instructions: str | None = None
    id: str | None = field(default=TOOLSET_ID, kw_only=True)
    _toolset: AbstractToolset[Any] = field(init=False, repr=False, compare=False)

    checkpointed = ()

    def __post_init__(self) -> None:
        self._toolset = FunctionToolset(_tools(), id=TOOLSET_ID).filtered(_is_offered)

    def get_instructions(self) -> str | None:
        return self.instructions

    def get_toolset(self) -> AbstractToolset[Any]:
        return self._toolset

    def get_workspace(
        self, ctx: RunContext[Any], *, ref: WorkspaceRef | None
    ) -> WorkspaceBackend | None:
        backend = getattr(ctx.deps, "backend", ctx.deps)
        if not isinstance(backend, WorkspaceBackend):
            return StateBackend() if ref in (None, StateBackend.ref) else None
        if ref is not None and backend.ref is None:
            raise RunMismatch(
                f"This run has its files in {ref.id!r}, but its backend would start a new, empty "
                f"environment. Build the backend with ref={ref!r}."
            )
        return backend


def user_tool_names(ctx: RunContext[Any]) -> set[str]:
    """The names of the function tools that the agent has besides ours."""
    return set().union(*map(_names_in, ctx.agent.toolsets if ctx.agent else ()))


def _names_in(toolset: AbstractToolset[Any]) -> set[str]:
    match toolset:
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


@cache
def _tools() -> list[Tool[Any]]:
    # Changes are sequential, so that those of one response happen in the order that it gave.
    return [
        *(Tool(function, annotations=READ_ONLY) for function in (ls, read, glob, grep)),
        Tool(write, sequential=True, annotations=IDEMPOTENT),
        Tool(edit, sequential=True, prepare=_idempotent_on_artifacts),
        Tool(execute, sequential=True),
    ]


async def _idempotent_on_artifacts(ctx: RunContext[Any], tool: ToolDefinition) -> ToolDefinition:
    """There each write has a key, so a call that a kill cut off can be made again."""
    return replace(tool, annotations=IDEMPOTENT) if versioned.artifacts_of(ctx) else tool


def _is_offered(ctx: RunContext[Any], tool: ToolDefinition) -> bool:
    workspace = ctx.workspace
    if tool.name in user_tool_names(ctx):
        return False
    if workspace.read_only:
        return tool.annotations == READ_ONLY
    return tool.name != "execute" or isinstance(backend_of(workspace), SupportsCommands)
