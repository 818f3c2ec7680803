"""The capability that gives a run its workspace and the tools to work in it."""

from dataclasses import dataclass, field, replace
from functools import cache
from os import PathLike
from typing import Any

from pydantic_ai import RunContext, Tool, ToolDefinition
from pydantic_ai.workspaces import SupportsCommands, WorkspaceBackend, WorkspaceRef

from backstay.capabilities.backends.state import StateBackend
from backstay.capabilities.builtin_tools import IDEMPOTENT, READ_ONLY, ToolProvider
from backstay.capabilities.external_engine import ExternalEngineSupport
from backstay.capabilities.files import versioned
from backstay.capabilities.files.commands import execute
from backstay.capabilities.files.paths import backend_of
from backstay.capabilities.files.reading import ls, read
from backstay.capabilities.files.searching import glob, grep
from backstay.capabilities.files.writing import edit, write
from backstay.core.errors import RunMismatch

TOOLSET_ID = "backstay_files"


@dataclass
class DeepAgentDeps:
    """What a deep agent's run works with. Subclass it to carry your own dependencies too."""

    backend: WorkspaceBackend = field(default_factory=StateBackend)

    def __post_init__(self) -> None:
        if isinstance(self.backend, str | PathLike):  # the run would write to memory instead
            raise TypeError(f"The backend is a path. Give LocalBackend({str(self.backend)!r}).")


@dataclass
class Files(ToolProvider, ExternalEngineSupport):
    """File tools on `deps.backend`, or on the workspace that another capability supplies."""

    instructions: str | None = None
    id: str | None = field(default=TOOLSET_ID, kw_only=True)

    toolset_id = TOOLSET_ID

    def get_instructions(self) -> str | None:
        return self.instructions

    def own_tools(self) -> list[Tool[Any]]:
        return _tools()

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


@cache
def _tools() -> list[Tool[Any]]:
    # Changes are sequential, so that those of one response happen in the order that it gave.
    return [
        *(Tool(function, annotations=READ_ONLY) for function in (ls, read, glob, grep)),
        Tool(write, sequential=True, annotations=IDEMPOTENT, prepare=_offer_change),
        Tool(edit, sequential=True, prepare=_offer_change),
        Tool(execute, sequential=True, prepare=_offer_commands),
    ]


async def _offer_change(ctx: RunContext[Any], tool: ToolDefinition) -> ToolDefinition | None:
    if ctx.workspace.read_only:
        return None
    # A change to an artifact has a key, so a call that a kill cut off can be made again.
    return replace(tool, annotations=IDEMPOTENT) if versioned.artifacts_of(ctx) else tool


async def _offer_commands(ctx: RunContext[Any], tool: ToolDefinition) -> ToolDefinition | None:
    can_run = isinstance(backend_of(ctx.workspace), SupportsCommands)
    return tool if can_run and not ctx.workspace.read_only else None
