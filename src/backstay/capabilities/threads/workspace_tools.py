"""The proposal tools, which a thread's turn and its sub-agents both have."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic_ai import RunContext, Tool, ToolDefinition
from pydantic_ai.capabilities import ValidatedToolArgs, WrapToolExecuteHandler
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from backstay.capabilities.builtin_tools import IDEMPOTENT
from backstay.capabilities.files.capability import TOOLSET_ID
from backstay.capabilities.files.paths import explaining_errors, locate
from backstay.capabilities.files.versioned import Artifacts, refusal
from backstay.capabilities.threads.session import Session
from backstay.core.rejections import Rejected
from backstay.runtime.run import Feature

Context = RunContext[Session[Any]]


@dataclass
class WorkspaceTools(Feature):
    """The tools for proposals, and the handling of what a workspace rejects."""

    backstay_stage = "thread"

    def __post_init__(self) -> None:
        self._toolset = FunctionToolset(_tools(), id="backstay_proposals")

    def get_toolset(self) -> AbstractToolset[Session[Any]]:
        return self._toolset

    def for_subagent(self, ctx: Context) -> "WorkspaceTools":
        return WorkspaceTools()

    async def wrap_tool_execute(
        self,
        ctx: Context,
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        handler: WrapToolExecuteHandler,
    ) -> Any:
        if tool_def.toolset_id == TOOLSET_ID:
            return await handler(args)
        async with Artifacts(ctx, ctx.deps.backend).watching(args):
            return await handler(args)

    async def on_tool_execute_error(self, ctx: Context, *, error: Exception, **_: Any) -> Any:
        raise refusal(ctx, error) if isinstance(error, Rejected) else error


@cache
def _tools() -> list[Tool[Any]]:
    return [Tool(each, sequential=True, annotations=IDEMPOTENT) for each in (propose, withdraw)]


async def propose(
    ctx: RunContext[Session[Any]],
    file_path: str,
    rationale: str,
    content: str,
    old_string: str | None = None,
) -> str:
    """Propose a change for a person to review, and go on. A note will bring the decision.

    Args:
        content: The whole new file, or what replaces old_string.
    """
    with explaining_errors(file_path):
        place = await locate(ctx, file_path)
    number = await Artifacts(ctx, ctx.deps.backend).propose(place, rationale, old_string, content)
    return f"Proposal {number} is open. {file_path} stays as it is until a person accepts it."


async def withdraw(ctx: RunContext[Session[Any]], proposal: int) -> str:
    """Take back an open proposal of yours."""
    await ctx.deps.workspace.withdraw(proposal)
    return f"Proposal {proposal} is withdrawn."
