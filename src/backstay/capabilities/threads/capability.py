"""The `ArtifactWorkspace` capability."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic_ai import (
    AgentRunResult,
    CallToolsNode,
    DeferredToolRequests,
    ModelRequestNode,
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
from pydantic_ai.messages import ModelMessage, ModelRequestPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset
from pydantic_ai.workspaces import WorkspaceBackend, WorkspaceRef
from pydantic_graph import End

from backstay.capabilities.files.capability import Files
from backstay.capabilities.threads.session import Session
from backstay.capabilities.threads.turn import AgentTurn
from backstay.capabilities.threads.workspace_tools import Context, WorkspaceTools
from backstay.core import limits, peer_options
from backstay.core.errors import BackstayError, GuardBlocked, RunMismatch
from backstay.runtime import endings
from backstay.runtime.history import last_response
from backstay.runtime.masking import masked
from backstay.runtime.run import Run, capabilities_of_type


@dataclass
class ArtifactWorkspace(WorkspaceTools):
    """Makes each run a turn in the thread of the `Session` that it is given as `deps`.

    Args:
        toolsets: Your own tools, over `RunContext[Session[AppDeps]]`.
        file_tools: Offer Backstay's file tools. Turn this off if the agent has others.
        briefing_chars: How much of the focused artifacts the instructions show.
    """

    toolsets: Sequence[AbstractToolset[Session[Any]]] = ()
    file_tools: bool = True
    briefing_chars: int = limits.BRIEFING_CHARS
    id: str | None = field(default="backstay_thread", kw_only=True)

    checkpointed = ("_step", "_has_called", "_deferred", "_seen")

    def __new__(cls, *args: Any, **options: Any) -> "ArtifactWorkspace":
        first = args[0] if args and isinstance(args[0], Sequence) else ()
        has_types = any(isinstance(each, type) for each in first)  # artifactr's first argument
        if cls is ArtifactWorkspace:
            peer_options.refuse([*["types"] * has_types, *options], peer_options.ARTIFACTR)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._turn: AgentTurn  # set by `wrap_run`
        self._instructions: str | None = None
        self._latest: Context | None = None  # the run's own context has a stale list of messages
        self._is_requesting = False
        self._has_called = False
        self._step = 0
        self._deferred: dict[str, dict[str, object]] = {}

    @classmethod
    def get_serialization_name(cls) -> str | None:
        return None

    @property
    def _seen(self) -> int:
        return self._turn.session.seen

    @_seen.setter
    def _seen(self, seq: int) -> None:
        self._turn.skip_to(seq)

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Session[Any]]:
        has_files = capabilities_of_type(agent.root_capability, Files)
        files = [Files()] if self.file_tools and not has_files else []
        return CombinedCapability([self, *files, *map(_AppTools, self.toolsets)])

    def copy_for_run(self, ctx: Context) -> "ArtifactWorkspace":
        own = copy(self)
        own._deferred = {}
        return own

    def get_instructions(self) -> Any:
        async def instructions(ctx: Context) -> str | None:
            return self._instructions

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
        await _check_run_id(ctx, run_id)
        async with session.workspace.turn(session.thread, run=run_id) as held:
            idle, mask = session.workspace, Run.of(ctx).masker.mask
            session.backend.workspace = idle.as_actor(idle.actor, run=run_id).with_mask(mask)
            turn = self._turn = AgentTurn(session, held, mask)
            Run.of(ctx).thread = turn.conversation
            try:
                self._instructions = await turn.brief(self.briefing_chars)
                await _log(ctx, "run.started")
                result = await handler()
                paused = isinstance(result.output, DeferredToolRequests)
                # A paused run may go on under its own id, and must then be able to save.
                await turn.save(result.all_messages(), finished=not paused)
                await turn.log_ending("run.paused" if paused else "run.ended")
                return result
            except BaseException as error:
                with suppress(BackstayError):  # the first failure is the one to report
                    await self._record_failure(ctx, turn, error)
                raise
            finally:
                session.backend.workspace = idle

    async def before_node_run(self, ctx: Context, *, node: "AgentNode[Any]") -> "AgentNode[Any]":
        self._latest, self._is_requesting = ctx, isinstance(node, ModelRequestNode)
        if isinstance(node, UserPromptNode) and not ctx.messages:
            answering = node.deferred_tool_results is not None
            ctx.messages[:] = await self._turn.load(ctx.model.system, answering=answering)
        if isinstance(node, UserPromptNode) and node.deferred_tool_results is not None:
            calls = last_response(ctx.messages).tool_calls  # an earlier run left them open
            answered = node.deferred_tool_results.to_tool_call_results()
            self._deferred = {
                call.tool_call_id: _facts(ctx, call)
                for call in calls
                if call.tool_call_id in answered
            }
        elif isinstance(node, ModelRequestNode):
            await self._log_answers(ctx, node.request.parts)
            await self._turn.queue_notice(ctx)
        return node

    async def after_node_run(
        self, ctx: Context, *, node: "AgentNode[Any]", result: "NodeResult[Any]"
    ) -> "NodeResult[Any]":
        if isinstance(node, CallToolsNode) and isinstance(result, End):
            if not isinstance(result.data.output, DeferredToolRequests):
                await self._turn.queue_late_message(ctx)
        return result

    async def prepare_model_request(
        self, ctx: Context, request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._latest, self._has_called, self._step = ctx, False, ctx.run_step
        self._turn.delivered()
        if not _has_gone_past(ctx, ctx.run_step - 1):
            # A run that died after its turn's last save goes on if it has since got a message.
            await self._turn.save(ctx.messages, reopen=Run.of(ctx).is_durable)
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
        run = partial(super().wrap_tool_execute, ctx, call=call, tool_def=tool_def, args=args)
        if _has_gone_past(ctx, ctx.run_step):
            return await run(handler=handler)
        if not self._has_called:  # the thread must show the calls before they have any effect
            self._latest, self._has_called = ctx, True
            await self._turn.save(ctx.messages)
        facts = _facts(ctx, call)
        await _log(ctx, "tool.called", **facts)
        self._deferred.pop(call.tool_call_id, None)
        try:
            result = await run(handler=handler)
        except (ApprovalRequired, CallDeferred):
            self._deferred[call.tool_call_id] = facts
            raise
        except Exception:
            await _log(ctx, "tool.returned", **facts, ok=False)
            raise
        await _log(ctx, "tool.returned", **facts, ok=True)
        return result

    async def _log_answers(self, ctx: Context, parts: Sequence[ModelRequestPart]) -> None:
        """Log the results of deferred calls that never ran: denied, or answered from outside."""
        deferred, self._deferred = self._deferred, {}
        for part in parts:
            if facts := deferred.get(getattr(part, "tool_call_id", "")):
                ok = isinstance(part, ToolReturnPart) and part.outcome == "success"
                await _log(ctx, "tool.returned", **facts, ok=ok)

    async def _record_failure(self, ctx: Context, turn: AgentTurn, error: BaseException) -> None:
        messages = self._history_after(error)
        if messages and not _has_gone_past(ctx, self._step - (not self._has_called)):
            turn.delivered(within=messages)
            await turn.save(masked(list(messages), Run.of(ctx).masker))
        kind = "run.paused" if endings.of(error).cause == "paused" else "run.failed"
        await turn.log_ending(kind, step=self._step, error=type(error).__name__)

    def _history_after(self, error: BaseException) -> Sequence[ModelMessage]:
        """The history to save to the thread after the run has failed with this error."""
        if self._is_requesting and isinstance(error, GuardBlocked) and error.stage == "input":
            return error.messages  # without the message, which would block every later turn
        has_begun = self._step or self._has_called
        messages = self._latest.messages if self._latest and has_begun else []
        was_stopped = endings.of(error).cause == "interrupted"
        if messages and messages[-1].kind == "response" and not (self._has_called or was_stopped):
            return messages[:-1]  # the failure may be a guard's or a validator's refusal of it
        return messages


class _AppTools(Hooks[Session[Any]]):
    """Carries a user's toolset. pydantic-ai lets only tools of `Hooks` emit custom events."""

    checkpointed = ()

    def __init__(self, toolset: AbstractToolset[Session[Any]]) -> None:
        super().__init__()
        self._app_toolset = toolset

    def get_toolset(self) -> AbstractToolset[Session[Any]]:
        return self._app_toolset


async def _check_run_id(ctx: Context, run_id: str) -> None:
    thread = ctx.deps.thread
    is_known = await ctx.deps.workspace.turn_start(thread, run_id) is not None
    if is_known and not Run.of(ctx).all(BaseDurabilityCapability):
        raise RunMismatch(f"Thread {thread!r} has had a run {run_id!r}. Use a new id.")
    if not is_known and _has_gone_past(ctx, 0):
        raise RunMismatch(f"Run {run_id!r} belongs to another thread. Use a new id.")


def _has_gone_past(ctx: Context, step: int) -> bool:
    """Whether an earlier attempt went on past this step, and so has saved and logged it."""
    return Run.of(ctx).journal.is_past(max(step, 0))


def _facts(ctx: Context, call: ToolCallPart) -> dict[str, object]:
    return {"step": ctx.run_step, "tool": call.tool_name, "call": call.tool_call_id}


async def _log(ctx: Context, kind: str, **data: object) -> None:
    """Log an event once, also under replay. Give no arguments or messages: they hold secrets."""
    key = repr((ctx.deps.thread, ctx.run_id, kind, data))
    await ctx.deps.workspace.log(kind, data, key=key)
