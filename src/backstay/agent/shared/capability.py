"""The `ArtifactWorkspace` capability."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import (
    AgentRunResult,
    CallToolsNode,
    DeferredToolRequests,
    ModelRequestNode,
    RunContext,
    Tool,
    ToolDefinition,
    UserPromptNode,
)
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import (
    AbstractCapability,
    AgentNode,
    CombinedCapability,
    Hooks,
    NodeResult,
    ValidatedToolArgs,
    WrapRunHandler,
    WrapToolExecuteHandler,
)
from pydantic_ai.durable_exec import BaseDurabilityCapability
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, UserError
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset
from pydantic_ai.workspaces import WorkspaceBackend, WorkspaceRef
from pydantic_graph import End

from backstay.agent.durable.scope import THREAD_ID, recorder_of
from backstay.agent.files.capability import IDEMPOTENT, Files
from backstay.agent.files.versioned import refusal
from backstay.agent.guarding import masker_of
from backstay.agent.patching.history import mend
from backstay.agent.shared.session import Session
from backstay.agent.shared.tools import propose, withdraw
from backstay.agent.shared.turn import AgentTurn
from backstay.agent.stack import find
from backstay.core import limits
from backstay.core.errors import BackstayError, GuardBlocked, RunMismatch
from backstay.core.rejections import Rejected
from backstay.store import Store

Context = RunContext[Session[Any]]


@dataclass
class ArtifactWorkspace(AbstractCapability[Session[Any]]):
    """Makes each run a turn in the thread of the `Session` that it is given as `deps`.

    Args:
        toolsets: Your own tools, over `RunContext[Session[AppDeps]]`.
        file_tools: Offer Backstay's file tools. Turn this off if the agent has others.
        briefing_chars: How much of the focused artifacts the instructions show.
    """

    toolsets: Sequence[AbstractToolset[Session[Any]]] = ()
    file_tools: bool = True
    briefing_chars: int = limits.BRIEFING_CHARS
    id: str | None = field(default=THREAD_ID, kw_only=True)

    def __post_init__(self) -> None:
        reviewing = [Tool(f, sequential=True, annotations=IDEMPOTENT) for f in (propose, withdraw)]
        self._toolset = FunctionToolset(reviewing, id="backstay_proposals")
        self._turn: AgentTurn | None = None
        self._calling: Context | None = None
        self._step = 0

    @classmethod
    def get_serialization_name(cls) -> str | None:
        return None

    @property
    def conversation(self) -> tuple[Store, str] | None:
        return self._turn.conversation if self._turn else None

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Session[Any]]:
        files = [Files()] if self.file_tools and not find(agent.root_capability, Files) else []
        return CombinedCapability([self, *files, *map(_AppTools, self.toolsets)])

    async def for_run(self, ctx: Context) -> "ArtifactWorkspace":
        return copy(self)

    def get_toolset(self) -> AbstractToolset[Session[Any]]:
        return self._toolset

    def get_instructions(self) -> Any:
        async def instructions(ctx: Context) -> str | None:
            return self._turn.instructions if self._turn else None

        return instructions

    def get_workspace(self, ctx: Context, *, ref: WorkspaceRef | None) -> WorkspaceBackend:
        if not isinstance(ctx.deps, Session):
            raise UserError(
                "An agent with ArtifactWorkspace needs deps=await Session.start(workspace, "
                f"thread=...), not {type(ctx.deps).__name__}. Pass your own deps as its app=."
            )
        return ctx.deps.backend

    async def wrap_run(self, ctx: Context, *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        session, run_id = ctx.deps, str(ctx.run_id)
        idle, mask = session.workspace, masker_of(ctx).mask
        replays = find(ctx.root_capability, BaseDurabilityCapability)
        if not replays and await idle.turn_start(session.thread, run_id):
            raise RunMismatch(f"Thread {session.thread!r} has had a run {run_id!r}. Use a new id.")
        async with idle.turn(session.thread, run=run_id) as held:
            session.backend.workspace = idle.as_actor(idle.actor, run=run_id).with_mask(mask)
            turn = self._turn = AgentTurn(session, held, mask)
            try:
                await turn.brief(self.briefing_chars)
                await _log(ctx, "run.started")
                result = await handler()
                await turn.save(ctx, result.all_messages(), finished=True)
                paused = isinstance(result.output, DeferredToolRequests)
                await _log(ctx, "run.paused" if paused else "run.ended")
                return result
            except BaseException as error:
                with suppress(BackstayError):  # the first failure is the one to report
                    await self._break_off(ctx, turn, error)
                raise
            finally:
                session.backend.workspace = idle

    async def before_node_run(self, ctx: Context, *, node: "AgentNode[Any]") -> "AgentNode[Any]":
        assert self._turn is not None
        if isinstance(node, UserPromptNode) and not ctx.messages:
            moves_on = node.user_prompt is not None and node.deferred_tool_results is None
            ctx.messages[:] = mend(self._turn.history, ctx.model.system, close_last=moves_on)
        elif isinstance(node, ModelRequestNode):
            await self._turn.catch_up(ctx)
        return node

    async def after_node_run(
        self, ctx: Context, *, node: "AgentNode[Any]", result: "NodeResult[Any]"
    ) -> "NodeResult[Any]":
        if self._turn and isinstance(node, CallToolsNode) and isinstance(result, End):
            if not isinstance(result.data.output, DeferredToolRequests):
                await self._turn.listen(ctx)
        return result

    async def prepare_model_request(
        self, ctx: Context, request_context: ModelRequestContext
    ) -> ModelRequestContext:
        assert self._turn is not None
        self._calling, self._step = None, ctx.run_step
        self._turn.delivered()
        await self._turn.save(ctx, ctx.messages)
        return request_context

    async def wrap_tool_execute(
        self,
        ctx: Context,
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        handler: WrapToolExecuteHandler,
    ) -> Any:
        assert self._turn is not None
        if self._calling is None:  # the thread must show the calls before they have any effect
            self._calling = ctx
            await self._turn.save(ctx, ctx.messages)
        recorder = recorder_of(ctx)
        if recorder and recorder.is_settled(ctx.run_step):
            return await handler(args)
        facts = {"step": ctx.run_step, "tool": call.tool_name, "call": call.tool_call_id}
        await _log(ctx, "tool.called", **facts)
        try:
            result = await handler(args)
        except (ApprovalRequired, CallDeferred):
            raise
        except Exception:
            await _log(ctx, "tool.returned", **facts, ok=False)
            raise
        await _log(ctx, "tool.returned", **facts, ok=True)
        return result

    async def on_tool_execute_error(
        self,
        ctx: Context,
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        error: Exception,
    ) -> Any:
        raise refusal(ctx, error) if isinstance(error, Rejected) else error

    async def _break_off(self, ctx: Context, turn: AgentTurn, error: BaseException) -> None:
        if self._calling:  # keep the results of the calls that did finish
            await turn.save(self._calling, self._calling.messages)
        if isinstance(error, GuardBlocked) and error.stage == "input" and error.messages:
            turn.delivered()  # or the message would block every later turn of the thread
            await turn.save(ctx, error.messages)
        code = getattr(error, "code", None)
        kind = "run.paused" if code == "run_paused" else "run.failed"
        await _log(ctx, kind, step=self._step, error=type(error).__name__)


class _AppTools(Hooks[Session[Any]]):
    """pydantic-ai lets the tools of no other kind of capability emit an application's events."""

    def __init__(self, toolset: AbstractToolset[Session[Any]]) -> None:
        super().__init__()
        self._app_toolset = toolset

    def get_toolset(self) -> AbstractToolset[Session[Any]]:
        return self._app_toolset


async def _log(ctx: Context, kind: str, **data: object) -> None:
    """Log once, however often the run is replayed. Arguments and messages may hold secrets."""
    await ctx.deps.workspace.log(kind, data, key=repr((ctx.run_id, kind, data)))
