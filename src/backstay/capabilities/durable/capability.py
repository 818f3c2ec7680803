"""The `Durable` capability, and the backend that records pydantic-ai's durable operations.

A pause is not one of pydantic-ai's `control_flow_error_types`, since the harness's
`BackgroundTools` would then refuse to run.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from pydantic_ai import AgentRunResult, RunContext
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import (
    AbstractCapability,
    CombinedCapability,
    HandleDeferredToolCalls,
    RawToolArgs,
    RetryOnModelErrors,
    ValidatedToolArgs,
    WrapModelRequestHandler,
    WrapOutputProcessHandler,
    WrapRunHandler,
)
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    BoundDurableOperation,
    CapabilityOperationId,
    DurabilityEngineSpec,
    DurableOperation,
    DurableOperationBackend,
    ToolsetCallToolParams,
    WorkspaceCallParams,
    conversation_id_from_run_id,
    durable_unit_scope,
    record_durable_unit,
)
from pydantic_ai.exceptions import ApprovalRequired, UserError
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.output import OutputContext
from pydantic_ai.toolsets import AbstractToolset

from backstay.capabilities.approvals import asking
from backstay.capabilities.durable import outputs, waits
from backstay.capabilities.durable.lifecycle import RunLifecycle
from backstay.capabilities.durable.model_requests import RecordedModel
from backstay.capabilities.durable.sent_requests import NotedModel, SentRequests
from backstay.capabilities.durable.tool_calls import (
    InnerTools,
    ProxiedCall,
    ProxyToolset,
    ToolCalls,
    drain_calls,
    record_call,
)
from backstay.capabilities.recovery.capability import Recovery
from backstay.capabilities.recovery.retries import Retries
from backstay.core.codec import digest
from backstay.core.errors import BackstayError, NotReplayable
from backstay.core.names import check_name
from backstay.runtime import endings, fingerprints, upstream
from backstay.runtime.journal import Protection, Record, running_step
from backstay.runtime.provider import run_model
from backstay.runtime.run import Run, capabilities_of_type
from backstay.store import SqlStore
from backstay.workspace import Store

Operation = DurableOperation[Any, Any, Any]


class JournalBackend(DurableOperationBackend[dict[str, Any]]):
    """Records the operations that pydantic-ai hands to a durable engine."""

    def bind(self, operation: Operation) -> BoundDurableOperation[Any, Any, Any]:
        return _RecordedOperation(operation)

    def config_for_tool(
        self, operation: Operation, *, tool: object | None, tool_name: str
    ) -> dict[str, Any]:
        return {}

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()


@dataclass
class _RecordedOperation:
    """A tool call, workspace call or capability operation, run through the journal."""

    operation: Operation

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        codec = self.operation.result_codec
        if isinstance(params, ToolsetCallToolParams):
            assert isinstance(params.tool, ProxiedCall)
            encoded = await record_call(
                params.tool,
                params.tool_args,
                params.ctx,
                make=lambda call: self._run(replace(params, tool=call)),
                encode=codec.dump,
            )
            return codec.load(encoded)
        # A hook may write back the file that it has read, so that must come back exact.
        ctx, is_file = params.run_context, isinstance(params, WorkspaceCallParams)
        secrets: Protection = "encrypt" if is_file else "mask"
        step = Run.of(ctx).journal.step(ctx.run_step, self._name(params), secrets)

        async def work() -> Record:
            result = await self._run(params)
            step.source = result.data if is_file else None
            return {"value": codec.dump(result)}

        return codec.load((await step.run(work) or {})["value"])

    async def _run(self, params: Any) -> Any:
        with durable_unit_scope():
            return await self.operation.handler(params)

    def _name(self, params: Any) -> str:
        # Hooks of parallel tool calls run in any order, so each call counts its own operations.
        call = params.run_context.tool_call_id
        if isinstance(params, WorkspaceCallParams):
            made = params.call
            return f"workspace:{fingerprints.of([call, made.method, made.path])}"
        operation = self.operation.operation_id
        assert isinstance(operation, CapabilityOperationId)
        return f"operation:{digest([call, operation.capability_id, operation.operation])}"


@dataclass(init=False, repr=False, eq=False)  # a spec can name only dataclasses
class Durable(BaseDurabilityCapability[Any]):
    """Records each step of a run, so that running again under its `run_id` resumes it.

    Args:
        store: A `Store`, or the location of one. By default, `Store()`.
        tenant: Whose runs these are. The console shows a tenant only its own.
        models: Model instances that are given to `run(model=...)`. Needed only by capabilities
            that have a `durable_operation`.
    """

    engine_spec: ClassVar[DurabilityEngineSpec] = DurabilityEngineSpec(
        engine_name=upstream.OUR_ENGINE,
        durable_unit_noun="step",
        durable_container_noun="run",
        codec=JSON_CODEC,
        accepts_cancellation_token=True,
    )

    backstay_stage = "durable"
    checkpointed = ()

    def __init__(
        self,
        store: SqlStore | str | os.PathLike[str] | None = None,
        *,
        tenant: str = "default",
        models: Mapping[str, Model] | None = None,
    ) -> None:
        super().__init__(models=models, name="backstay")
        self.store = store if isinstance(store, SqlStore) else Store(store)
        self.tenant = check_name(tenant, "tenant")
        self._proxy = ProxyToolset(id="backstay_relay")
        self._outputs: outputs.Adapters = {}

    @classmethod
    def get_serialization_name(cls) -> str | None:
        return cls.__name__

    @classmethod
    def from_spec(cls, store: str | None = None, *, tenant: str = "default") -> "Durable":
        return cls(store, tenant=tenant)

    @property
    def in_durable_context(self) -> bool:
        return True

    def get_durable_operation_backend(self) -> JournalBackend:
        return JournalBackend()

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        root = agent.root_capability
        if len(capabilities_of_type(root, BaseDurabilityCapability)) > 1:
            raise NotReplayable("An agent can have only one durable engine. Remove the others.")
        own = copy(self)
        own._proxy = proxy = ProxyToolset(id=self._proxy.id)
        own._outputs = outputs.adapters_for(agent.output_type)
        try:
            bound = BaseDurabilityCapability.for_agent(own, upstream.OneToolsetAgent(agent, proxy))
        except UserError as error:
            raise NotReplayable(str(error)) from error
        [durable] = capabilities_of_type(bound, Durable)
        proxy.recorded = BaseDurabilityCapability.get_wrapper_toolset(durable, proxy) or proxy
        lifecycle = RunLifecycle(self.store, proxy, self.tenant, agent.name)
        retries = [] if capabilities_of_type(root, RetryOnModelErrors) else [Retries()]
        recovery = [] if capabilities_of_type(root, Recovery) else [Recovery()]
        return CombinedCapability([lifecycle, *recovery, *retries, bound])

    async def before_run(self, ctx: RunContext[Any]) -> None:
        # Operations are bound when the agent is built. Those that come later would just run again.
        assert ctx.agent is not None
        built_with: set[str | None] = set()
        ctx.agent.root_capability.apply(lambda capability: built_with.add(capability.id))
        for capability in ctx.capabilities.values():
            if isinstance(capability, HandleDeferredToolCalls):
                continue  # its answers are recorded whether it has an id or not
            is_bound = capability.id in built_with - {None}
            if not is_bound and upstream.has_durable_operations(type(capability)):
                raise NotReplayable(
                    f"{type(capability).__name__} has durable operations, so it needs an id and "
                    "must be given to the agent's constructor, not to the run."
                )
        await asking.end_continued_runs(ctx)

    async def durable_sleep(self, seconds: float) -> None:
        await waits.sleep(seconds)

    def external_event_waiter(self) -> waits.SignalWaiter:
        return waits.SignalWaiter()

    def get_default_run_id(self) -> str | None:
        """An agent that runs inside a tool call gets an id beneath that call."""
        if (step := running_step.get()) is None:
            return None
        parent = step.journal.run_id
        return f"{parent[:150]}/{digest([parent, step.step, step.key, next(step.children)])}"

    def get_default_conversation_id(self, run_id: str) -> str:
        return conversation_id_from_run_id(run_id)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return InnerTools(toolset, self._proxy)

    def get_wrapper_model(self, model: Model) -> Model:
        return NotedModel(model)

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        run = Run.of(ctx)
        try:
            result = await super().wrap_run(ctx, handler=handler)
        except BaseException as error:
            # Cancellation comes here before it reaches the tools, which still need the lease and
            # all that other capabilities hold open, such as the shell.
            await drain_calls(list(run.state(ToolCalls).running))
            if isinstance(error, Exception):
                with suppress(BackstayError):  # the first failure is the one to report
                    await run.state(SentRequests).save_unanswered()
            raise
        if not (run.stored_journal.parent or run.waiting or endings.awaited_by(result.output)):
            await run.state(SentRequests).save_history(result.all_messages())
        return result

    async def wrap_node_run(self, ctx: RunContext[Any], *, node: Any, handler: Any) -> Any:
        run = Run.of(ctx)
        run.is_cancelled = False
        try:
            return await handler(node)
        except BaseException as error:
            run.is_cancelled = not isinstance(error, Exception)
            raise

    # The base class would hold a stream back until it is complete, and takes only models that it
    # was told of. `RecordedModel` does its work instead.

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: WrapModelRequestHandler,
    ) -> ModelResponse:
        await (run := Run.of(ctx)).check_cancelled()
        journal = run.stored_journal
        journal.begin_step(ctx.run_step)
        if request_context.streaming:  # it is opened in the listener's task, outside this span
            record_durable_unit(executed=not journal.is_replayed(ctx))
        request_context.model, run.failed_request = run_model(request_context.model), None
        response = await handler(request_context)
        if journal.responses():
            return response

        async def supplied() -> ModelResponse:  # by a hook, in place of the model's
            return response

        return await RecordedModel(request_context.model, run, "model").answer(supplied)

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, error: Exception, **_: Any
    ) -> ModelResponse:
        Run.of(ctx).failed_request = error
        raise error

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        return request_context

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        return request_context

    async def before_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, args: RawToolArgs, **_: Any
    ) -> RawToolArgs:
        calls = Run.of(ctx).state(ToolCalls).step
        calls.given[call.tool_call_id] = fingerprints.of(args)
        return args

    async def after_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, args: ValidatedToolArgs, **_: Any
    ) -> ValidatedToolArgs:
        # As the innermost, this sees them before any other hook.
        Run.of(ctx).state(ToolCalls).step.validated[call.tool_call_id] = fingerprints.stable(args)
        return args

    async def before_tool_execute(
        self, ctx: RunContext[Any], *, args: ValidatedToolArgs, **_: Any
    ) -> ValidatedToolArgs:
        if await asking.is_held(ctx):  # by `Approvals` that the agent has lost
            raise ApprovalRequired
        return args

    async def wrap_output_process(
        self,
        ctx: RunContext[Any],
        *,
        output_context: OutputContext,
        output: Any,
        handler: WrapOutputProcessHandler,
    ) -> Any:
        if ctx.partial_output:
            return await handler(output)
        return await outputs.record_output(
            ctx, output_context, self._outputs, lambda: handler(output)
        )
