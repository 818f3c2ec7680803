"""The capabilities that give a run its workspace and the tools to work in it."""

from dataclasses import dataclass, field, replace
from functools import cache
from os import PathLike
from typing import Any, Self

from pydantic_ai import AgentRunResult, RunContext, Tool, ToolDefinition
from pydantic_ai.capabilities import WrapRunHandler
from pydantic_ai.messages import ModelMessage
from pydantic_ai.workspaces import WorkspaceBackend, WorkspaceRef

from backstay.capabilities.backends.state import StateBackend
from backstay.capabilities.builtin_tools import IDEMPOTENT, READ_ONLY, ToolProvider
from backstay.capabilities.files import commands, versioned
from backstay.capabilities.files.change_log import logging_run
from backstay.capabilities.files.moving import delete, move
from backstay.capabilities.files.reading import ls, read
from backstay.capabilities.files.searching import glob, grep
from backstay.capabilities.files.surroundings import Surroundings
from backstay.capabilities.files.writing import edit, write
from backstay.core import peer_options
from backstay.core.errors import RunMismatch
from backstay.runtime.run import Feature, Run

TOOLSET_ID = "backstay_files"


@dataclass
class DeepAgentDeps:
    """What a deep agent's run works with. Subclass it to carry your own dependencies too."""

    backend: WorkspaceBackend = field(default_factory=StateBackend)

    def __new__(cls, *_: Any, **fields: Any) -> Self:
        if cls is DeepAgentDeps:  # a subclass may have any fields
            peer_options.refuse(fields, peer_options.PYDANTIC_DEEP_DEPS)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if isinstance(self.backend, str | PathLike):  # the run would write to memory instead
            raise TypeError(f"The backend is a path. Give LocalBackend({str(self.backend)!r}).")


@dataclass
class DepsWorkspace(Feature):
    """Makes `deps.backend` the run's workspace, unless another capability supplies one."""

    id: str | None = field(default="backstay_workspace", kw_only=True)

    backstay_stage = None

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        async with logging_run(ctx), commands.command_scope(ctx):
            return await handler()

    async def before_run(self, ctx: RunContext[Any]) -> None:
        await commands.report_sandbox(ctx)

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


@dataclass
class Files(ToolProvider, DepsWorkspace):
    """File tools on the run's workspace."""

    instructions: str | None = None
    id: str | None = field(default=TOOLSET_ID, kw_only=True)

    toolset_id = TOOLSET_ID

    def get_instructions(self) -> str | None:
        return self.instructions

    def own_tools(self) -> list[Tool[Any]]:
        return _tools()

    async def prepare_tools(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        """Whoever takes `write` away does not mean to leave `delete` and `move`."""
        if any(tool.name.endswith("write") for tool in tool_defs):
            return tool_defs
        return [
            tool
            for tool in tool_defs
            if tool.toolset_id != TOOLSET_ID or tool.name not in ("delete", "move")
        ]

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        return await Run.of(ctx).state(Surroundings).added_to(ctx, messages)


@cache
def _tools() -> list[Tool[Any]]:
    # Changes are sequential, so that those of one response happen in the order that it gave.
    return [
        *(Tool(function, annotations=READ_ONLY) for function in (ls, read, glob, grep)),
        Tool(write, sequential=True, annotations=IDEMPOTENT, prepare=_offer_change),
        Tool(edit, sequential=True, prepare=_offer_change),
        *(Tool(function, sequential=True, prepare=_offer_moving) for function in (delete, move)),
        Tool(commands.execute, sequential=True, prepare=commands.offer),
    ]


async def _offer_change(ctx: RunContext[Any], tool: ToolDefinition) -> ToolDefinition | None:
    if ctx.workspace.read_only:
        return None
    # A change to an artifact has a key, so a call that a kill cut off can be made again.
    return replace(tool, annotations=IDEMPOTENT) if versioned.artifacts_of(ctx) else tool


async def _offer_moving(ctx: RunContext[Any], tool: ToolDefinition) -> ToolDefinition | None:
    return None if ctx.workspace.read_only else tool
