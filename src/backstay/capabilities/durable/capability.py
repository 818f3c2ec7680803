"""The `Durable` capability."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from inspect import isfunction
from typing import Any, ClassVar

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import (
    AbstractCapability,
    CombinedCapability,
    HandleDeferredToolCalls,
    RawToolArgs,
    RetryOnModelErrors,
    ValidatedToolArgs,
    WrapModelRequestHandler,
    WrapOutputProcessHandler,
)
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    conversation_id_from_run_id,
    record_durable_unit,
)
from pydantic_ai.exceptions import ApprovalRequired, UserError
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.output import OutputContext
from pydantic_ai.toolsets import AbstractToolset

from backstay.capabilities.approvals import asking
from backstay.capabilities.durable import outputs
from backstay.capabilities.durable.lifecycle import RunLifecycle
from backstay.capabilities.durable.model_requests import RecordedModel
from backstay.capabilities.durable.operations import JournalBackend
from backstay.capabilities.durable.toolsets import InnerTools, ProxyToolset
from backstay.capabilities.external_engine import OUR_ENGINE
from backstay.capabilities.recovery.capability import Recovery
from backstay.capabilities.recovery.retries import Retries
from backstay.core.codec import digest
from backstay.core.errors import NotReplayable
from backstay.core.names import check_name
from backstay.runtime import fingerprints
from backstay.runtime.journal import running_slot
from backstay.runtime.provider import run_model
from backstay.runtime.run import is_replayed, recorder_of
from backstay.runtime.stack import find
from backstay.store import SqlStore
from backstay.workspace import Store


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
        engine_name=OUR_ENGINE,
        durable_unit_noun="step",
        durable_container_noun="run",
        codec=JSON_CODEC,
        accepts_cancellation_token=True,
    )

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
        self._relay = ProxyToolset(id="backstay_relay")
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
        if len(find(agent.root_capability, BaseDurabilityCapability)) > 1:
            raise NotReplayable("An agent can have only one durable engine. Remove the others.")
        own = copy(self)
        own._relay = relay = ProxyToolset(id=self._relay.id)
        own._outputs = outputs.adapters_for(agent.output_type)
        try:
            bound = BaseDurabilityCapability.for_agent(own, _RelayOnly(agent, relay))
        except UserError as error:
            raise NotReplayable(str(error)) from error
        [durable] = find(bound, Durable)
        relay.recorded = BaseDurabilityCapability.get_wrapper_toolset(durable, relay) or relay
        driver = RunLifecycle(self.store, relay, self.tenant, agent.name)
        retries = [] if find(agent.root_capability, RetryOnModelErrors) else [Retries()]
        recovery = [] if find(agent.root_capability, Recovery) else [Recovery()]
        return CombinedCapability([driver, *recovery, *retries, bound])

    async def before_run(self, ctx: RunContext[Any]) -> None:
        # Operations are bound when the agent is built. Those that come later would just run again.
        assert ctx.agent is not None
        built_with: set[str | None] = set()
        ctx.agent.root_capability.apply(lambda capability: built_with.add(capability.id))
        for capability in ctx.capabilities.values():
            if _has_operations(capability) and capability.id not in built_with - {None}:
                raise NotReplayable(
                    f"{type(capability).__name__} has durable operations, so it needs an id and "
                    "must be given to the agent's constructor, not to the run."
                )
        if journal := recorder_of(ctx):
            await asking.take_over(journal, ctx)

    def get_default_run_id(self) -> str | None:
        """An agent that runs inside a tool call gets an id beneath that call."""
        slot = running_slot.get()
        if slot is None:
            return None
        parent = slot.journal.run_id
        return f"{parent[:150]}/{digest([parent, slot.step, slot.key, next(slot.children)])}"

    def get_default_conversation_id(self, run_id: str) -> str:
        return conversation_id_from_run_id(run_id)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return InnerTools(toolset, self._relay)

    # The base class would hold a stream back until it is complete, and takes only models that it
    # was told of. `RecordedModel` does its work instead.

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: WrapModelRequestHandler,
    ) -> ModelResponse:
        journal = recorder_of(ctx)
        assert journal is not None
        journal.begin_step(ctx.run_step)
        if request_context.streaming:  # it is opened in the listener's task, outside this span
            record_durable_unit(executed=not is_replayed(ctx))
        request_context.model = run_model(request_context.model)
        response = await handler(request_context)
        if journal.has_answered():
            return response
        return await RecordedModel(request_context.model, journal, "model").stand_in(response)

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        return request_context

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        return request_context

    async def before_tool_validate(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: RawToolArgs,
    ) -> RawToolArgs:
        if journal := recorder_of(ctx):
            journal.calls.given[call.tool_call_id] = digest(fingerprints.stable(args))
        return args

    async def after_tool_validate(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
    ) -> ValidatedToolArgs:
        if journal := recorder_of(ctx):  # as the innermost, this sees them before any other hook
            journal.calls.validated[call.tool_call_id] = fingerprints.stable(args)
        return args

    async def before_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
    ) -> ValidatedToolArgs:
        if await asking.is_held(recorder_of(ctx), ctx):  # by `Approvals` that the agent has lost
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
        journal = recorder_of(ctx)
        if journal is None or ctx.partial_output:
            return await handler(output)
        return await outputs.record_output(
            journal, ctx.run_step, output_context, self._outputs, lambda: handler(output)
        )


@contextmanager
def translate_user_errors() -> Iterator[None]:
    """pydantic-ai makes some refusals on this engine's behalf. Ours are all `NotReplayable`."""
    try:
        yield
    except UserError as error:
        if Durable.engine_spec.engine_name not in str(error):
            raise
        raise NotReplayable(str(error)) from error


def _has_operations(capability: object) -> bool:
    if isinstance(capability, HandleDeferredToolCalls):
        return False  # its answers are recorded whether it has an id or not
    members = (member for kind in type(capability).__mro__ for member in vars(kind).values())
    return any(
        isfunction(member) and member.__code__.co_qualname.startswith("durable_operation.")
        for member in members
    )


class _RelayOnly(WrapperAgent[Any, Any]):
    """The agent as the base class sees it, which then asks for no toolset ids and no model."""

    def __init__(self, agent: AbstractAgent[Any, Any], relay: ProxyToolset) -> None:
        super().__init__(agent)
        self._relay = relay

    @property
    def toolsets(self) -> Sequence[AbstractToolset[Any]]:
        return [self._relay]

    @property
    def model(self) -> Model | str:
        return self.wrapped.model or "chosen for each run"
