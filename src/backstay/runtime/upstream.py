"""All that leans on what pydantic-ai does not document. Check this file on each of its releases.

Check `batch_api._RecordedPool` too, which wraps the private pool of `BatchedModel`.
"""

import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, fields
from datetime import datetime
from functools import lru_cache
from inspect import currentframe, isfunction
from typing import Any, cast

from pydantic_ai import Agent, ModelRequestNode, RunContext, TemplateStr, ToolDefinition
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import AbstractCapability, CombinedCapability
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.exceptions import RunCancelled, UserError
from pydantic_ai.messages import (
    CompactionPart,
    CompactionRecord,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    ModelResponseRejectedEvent,
    ModelResponseStreamEvent,
)
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.models._batch_codec import BatchJobError as BatchJobError
from pydantic_ai.models._batch_model import BatchedModel as BatchedModel
from pydantic_ai.models._batch_model import _pending_ticket
from pydantic_ai.profiles.anthropic import anthropic_model_profile
from pydantic_ai.settings import ModelSettings
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool
from pydantic_ai.usage import RequestUsage, RunUsage
from pydantic_graph import GraphRunContext

from backstay.core.errors import NotReplayable, StoppedByPerson
from backstay.runtime.context_vars import bound
from backstay.runtime.models import unwrapped
from backstay.store.checkpoints import Segment

OUR_ENGINE = "Backstay"
_COPIED = "message_history appended_messages usage run_step output_retries_used compactions"
_EMPTY_AT_REST = "pending_messages compaction_requests event_stream_buffer"
_SET_BY_EACH_STEP = "last_max_tokens last_model_request_parameters mcp_tool_defs_cache"
_SET_BY_THE_FIRST_STEP = """
    run_id user_id metadata default_output_modes unforced_tool_choice_models conversation_id
    conversation_revision conversation_unsaved conversation_deferred_tool_requests
    conversation_unchecked conversation_saved conversation_merged_tail
"""
_KNOWN = set(f"{_COPIED} {_EMPTY_AT_REST} {_SET_BY_EACH_STEP} {_SET_BY_THE_FIRST_STEP}".split())
_TOOL_OUTCOMES = ("failed_tools", "succeeded_tools", "availability_refused")
_STATELESS = {
    *("ToolSearch", "PendingMessageDrainCapability", "WorkspaceEnsurer", "Caching"),
    *("Instrumentation", "LocalWorkspace", "RetryOnModelErrors", "Thinking", "Toolset"),
    "BatchModelRequests",
}
_SHAPING = "output_type instructions model_settings toolsets retries spec deferred_tool_results"
_LONGEST_UNSTREAMED = 21_333  # tokens
_stops: ContextVar[dict[str | None, str]] = ContextVar("backstay_stops")
Mask = Callable[[list[ModelMessage]], list[ModelMessage]]


def is_upstream(kind: type, package: str = "") -> bool:
    return kind.__module__.startswith(f"pydantic_ai.{package}")


def awaits_batch(response: ModelResponse) -> bool:
    """Whether a response stands for a request that is in a provider's batch."""
    return _pending_ticket(response) is not None


def is_stateless(kind: type) -> bool:
    """Whether this is a built-in capability that knows only the history and the graph's state."""
    return is_upstream(kind) and kind.__name__ in _STATELESS


def is_of_engine(value: object) -> bool:
    """Whether this is a capability that pydantic-ai adds beside a durable engine."""
    return is_upstream(type(value), "durable_exec")


@lru_cache(maxsize=1_000)
def has_durable_operations(kind: type) -> bool:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return any(
        isfunction(member) and member.__code__.co_qualname.startswith("durable_operation.")
        for member in members
    )


def streams_by_itself(model: Model, settings: ModelSettings) -> bool:
    """Anthropic's client streams any request whose answer may be long."""
    most = settings.get("max_tokens")
    return type(model).__name__ == "AnthropicModel" and (not most or most > _LONGEST_UNSTREAMED)


def own_tools(agent: Agent[Any, Any]) -> tuple[FunctionToolset[Any], list[AbstractToolset[Any]]]:
    """An agent's functions and toolsets. It lists those that its capabilities bring last."""
    functions, *toolsets = agent.toolsets
    assert isinstance(functions, FunctionToolset)
    return functions, toolsets if agent.root_capability.get_toolset() is None else toolsets[:-1]


def fixed_instructions(agent: AbstractAgent[Any, Any]) -> list[str]:
    """An agent's own instructions and system prompts, without those that functions make."""
    instructions = (it.instruction for it in getattr(agent, "_instructions", ()))
    given = [*getattr(agent, "_system_prompts", ()), *instructions]
    return [str(it) for it in given if isinstance(it, str | TemplateStr)]


def given_options() -> list[str]:
    """The arguments of the `agent.run` being prepared that shape it, and that no store can hold.

    No hook is told of them, so they are read from the call that asks for wrapper toolsets.
    """
    frame = currentframe()
    while frame and frame.f_code.co_qualname != "Agent._prepare_run":
        frame = frame.f_back
    return [f"{name}=" for name in _SHAPING.split() if frame and frame.f_locals.get(name)]


def user_of(ctx: RunContext[Any]) -> dict[str, Any]:
    return {"user_id": ctx.user_id} if hasattr(ctx, "user_id") else {}  # not in 2.81


def tools_of(ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
    """The tools of the current step, by name."""
    return (ctx.tool_manager and ctx.tool_manager.tools) or {}


def can_return_deferred(ctx: RunContext[Any]) -> bool:
    """Whether the run's output type, which may not be its agent's, has `DeferredToolRequests`."""
    return bool(Graph.of(ctx).ctx.deps.output_schema.allows_deferred_tools)


def is_same_model(given: Model | str, used: Any) -> bool:
    """Whether a run uses this model, under whatever wrappers."""
    if isinstance(given, str):
        return given.endswith(unwrapped(used).model_name)
    return unwrapped(given) is unwrapped(used)


def loads_tools(tool_or_part: object) -> bool:
    """Whether this is one of pydantic-ai's tools that reveal others, or the result of one."""
    return getattr(tool_or_part, "tool_kind", None) in ("tool-search", "capability-load")


def runs_code(tool: ToolDefinition) -> bool:
    """Whether this is the tool of code mode, whose code calls other tools."""
    return tool.tool_kind is not None and "code_arg_name" in (tool.metadata or {})


def claude_profile(name: str) -> Mapping[str, object]:
    """Anthropic's profile of a Claude model under any provider's name for it; else empty."""
    if "claude" not in name:
        return {}
    return anthropic_model_profile(name[name.index("claude") :].replace(".", "-")) or {}


def missing_variable(error: Exception) -> str | None:
    """The environment variable that a provider's error asks for."""
    found = re.search(r"Set the `(\w+)` environment variable", str(error))
    return found[1] if found else None


@contextmanager
def translate_user_errors() -> Iterator[None]:
    """Raise `NotReplayable` for a `UserError` that pydantic-ai raises about our engine."""
    try:
        yield
    except UserError as error:
        if OUR_ENGINE not in str(error):
            raise
        raise NotReplayable(str(error)) from error


def cancel(ctx: RunContext[Any], reason: str) -> None:
    """Stop a run for a person. Inside `translate_cancellation` it raises `StoppedByPerson`."""
    _stops.get({})[ctx.run_id] = reason
    ctx.cancel()


@contextmanager
def translate_cancellation() -> Iterator[None]:
    """Raise `StoppedByPerson` after `cancel`, where pydantic-ai always raises `RunCancelled`."""
    reasons: dict[str | None, str] = {}
    try:
        with bound(_stops, reasons):
            yield
    except RunCancelled as cancelled:
        if cancelled.run_id not in reasons:
            raise
        raise StoppedByPerson(reasons[cancelled.run_id], cancelled.all_messages()) from None


class ModelWrappingAgent(Agent[Any, Any]):
    """An agent that wraps `ctx.model`, for which pydantic-ai has no hook."""

    def wrap_model(self, model: Model) -> Model:
        return model

    async def _resolve_model_selection(self, *args: Any, **options: Any) -> Any:
        return self.wrap_model(await super()._resolve_model_selection(*args, **options))


class StreamProxy(StreamedResponse):
    """Passes on another stream. A subclass decides which events come through, and when."""

    adds_events = False
    """Whether to add the events for a part's end and the final result. The source has its own."""

    def __init__(self, source: StreamedResponse) -> None:
        super().__init__(source.model_request_parameters)
        self.canonical_system = source.canonical_system
        self.source = source

    def events(self) -> AsyncIterator[ModelResponseStreamEvent]:
        raise NotImplementedError

    def applied(self, event: ModelResponseStreamEvent) -> ModelResponseStreamEvent:
        """Make the event part of what `StreamedResponse.get` returns for this stream."""
        self._parts_manager.apply_event(event)
        return event

    def _get_event_iterator(self) -> AsyncIterator[ModelResponseStreamEvent]:
        return self.events()

    def __aiter__(self) -> AsyncIterator[ModelResponseStreamEvent]:
        if self.adds_events:
            return super().__aiter__()
        self._event_iterator = self._event_iterator or self.events()
        return self._event_iterator

    def get(self) -> ModelResponse:
        return self.source.get()

    async def close_stream(self) -> None:
        await self.source.cancel()

    @property
    def usage(self) -> RequestUsage:
        return self.source.usage

    @property
    def model_name(self) -> str:
        return self.source.model_name

    @property
    def provider_name(self) -> str | None:
        return self.source.provider_name

    @property
    def provider_url(self) -> str | None:
        return self.source.provider_url

    @property
    def timestamp(self) -> datetime:
        return self.source.timestamp


@dataclass(repr=False, kw_only=True)
class RejectedEvent(ModelResponseRejectedEvent):
    """A rejection that a model's stream can send: pydantic-ai sets `origin` on all its events."""

    origin: object = None


def with_root(
    agent: Agent[Any, Any], members: Sequence[AbstractCapability[Any]]
) -> Agent[Any, Any]:
    """A copy of the agent with other capabilities, which are taken as bound already.

    A durable run takes its workspace only from the capabilities that its agent was built with.
    """
    twin = copy(agent)
    twin._root_capability = CombinedCapability(members)
    return twin


class NamingRuns(AbstractCapability[Any]):
    """A capability that chooses a run's default id from what the run is asked."""

    def run_id_for(self, prompt: object, history: Sequence[ModelMessage], deps: object) -> str:
        raise NotImplementedError

    async def _get_default_run_id_for_inputs(self, get_inputs: Callable[[], Any]) -> str:
        inputs = get_inputs()
        return self.run_id_for(inputs["prompt"], inputs["messages"], inputs["deps"])


class OneToolsetAgent(WrapperAgent[Any, Any]):
    """Shows the durability base class one toolset and a model, so it asks for nothing more."""

    def __init__(self, agent: AbstractAgent[Any, Any], toolset: AbstractToolset[Any]) -> None:
        super().__init__(agent)
        self._toolset = toolset

    @property
    def toolsets(self) -> Sequence[AbstractToolset[Any]]:
        return [self._toolset]

    @property
    def model(self) -> Model | str:
        return self.wrapped.model or "chosen for each run"


@dataclass(frozen=True)
class GraphSnapshot:
    """The result of `Graph.copy`, read back from a checkpoint."""

    state: dict[str, Any]
    start: int
    transcript: list[ModelMessage]
    """The messages from `start` on. The earlier ones are the history that the run was given."""
    rewritten: list[ModelMessage]

    @classmethod
    def read(cls, state: dict[str, Any], segments: Sequence[Segment]) -> "GraphSnapshot":
        start, parse = segments[0].start, ModelMessagesTypeAdapter.validate_json
        transcript: list[ModelMessage] = []
        for segment in segments:
            transcript[segment.start - start :] = parse(segment.messages)
        return cls(state, start, transcript, parse(state["rewritten"]))

    @property
    def messages(self) -> list[ModelMessage]:
        return [*self.transcript, *self.rewritten]

    def relabel(self, ctx: RunContext[Any]) -> None:
        """Mark the run's messages as a replay would. A fork has them from another run."""
        own = {message.run_id for message in self.transcript} - {None}
        for message in (message for message in self.messages if message.run_id in own):
            message.run_id, message.conversation_id = ctx.run_id, ctx.conversation_id
            if isinstance(message, ModelResponse) and message.workspace_ref:
                message.workspace_ref = ctx.workspace.ref


@dataclass
class Graph:
    """pydantic-ai's state of a run, which a checkpoint copies between two steps.

    Beside the history, a run has a transcript: every message, for `result.conversation`.
    """

    ctx: GraphRunContext[Any, Any]
    _final: int = 0
    """How many messages of the transcript are stored, and out of reach of any later change."""

    @classmethod
    def of(cls, ctx: RunContext[Any]) -> "Graph":
        submitter: Any = ctx._output_submitter  # the one way from a hook to the graph
        return cls(GraphRunContext(state=submitter.state(), deps=submitter.deps()))

    @property
    def capabilities(self) -> AbstractCapability[Any]:
        return cast(AbstractCapability[Any], self.ctx.deps.root_capability)

    @property
    def can_be_copied(self) -> bool:
        """Whether we know every field of the state. A later pydantic-ai may add some."""
        return all(field.name in _KNOWN for field in fields(self.ctx.state))

    @property
    def is_at_rest(self) -> bool:
        state = self.ctx.state
        return not (
            state.pending_messages
            or state.event_stream_buffer
            or state.compaction_requests.requested
        )

    def renew_retries(self) -> None:
        """Give the model all its tries again, for the output and for each tool."""
        tools, self.ctx.state.output_retries_used = self.ctx.deps.tool_manager, 0
        tools.ctx.retries.clear()
        tools.failed_tools.clear()

    def copy(self, request: ModelRequest, mask: Mask) -> tuple[dict[str, Any], Segment, int]:
        """The state before `request`, what is new in the transcript, and how many steps that has.

        Raises `ValueError` if a message would not come back as it is.
        """
        state, tools = self.ctx.state, self.ctx.deps.tool_manager
        start = max(self._final, state.appended_messages.new_message_index)
        new = state.appended_messages.messages[start:]
        places = self._places()
        history = [*state.message_history, request]
        copied = {
            "history": [places.get(id(message)) for message in history],
            "rewritten": _dump([m for m in history if id(m) not in places], mask).decode(),
            "usage": JSON_CODEC.dump(RunUsage, state.usage),
            "step": state.run_step,
            "resumed": [self.ctx.deps.resumed_request_index, self.ctx.deps.new_message_index],
            "output_retries": state.output_retries_used,
            "compactions": list(map(_dump_record, state.compactions)),
            "tool_retries": dict(tools.ctx.retries),
            **{name: sorted(getattr(tools, name)) for name in _TOOL_OUTCOMES},
        }
        segment = Segment(start, _dump(new, mask))
        self._note_final()
        return copied, segment, sum(message.kind == "response" for message in new)

    def restore(self, snapshot: GraphSnapshot) -> ModelRequestNode[Any, Any]:
        state, tools, copied = self.ctx.state, self.ctx.deps.tool_manager, snapshot.state
        transcript, rewritten = state.appended_messages.messages, iter(snapshot.rewritten)
        transcript[snapshot.start :] = snapshot.transcript
        *history, request = [
            next(rewritten) if place is None else transcript[place] for place in copied["history"]
        ]
        assert isinstance(request, ModelRequest)
        state.message_history[:] = history
        vars(state.usage).update(vars(JSON_CODEC.load(RunUsage, copied["usage"])))
        state.run_step, state.output_retries_used = copied["step"], copied["output_retries"]
        state.compactions[:] = map(_load_record, copied["compactions"])
        self._find_resumed(*copied["resumed"])
        tools.ctx.retries = copied["tool_retries"]
        for name in _TOOL_OUTCOMES:
            setattr(tools, name, set(copied[name]))
        self._note_final()
        return ModelRequestNode(request)

    def _find_resumed(self, index: int | None, first_new: int) -> None:
        """Restore where the new messages begin. A run with no prompt tracks that by an object."""
        deps, history = self.ctx.deps, self.ctx.state.message_history
        deps.resumed_request_index, deps.new_message_index = index, first_new
        last_old = history[first_new - 1] if first_new else None
        if deps.resumed_request is not None and isinstance(last_old, ModelRequest):
            deps.resumed_request = last_old

    def _places(self) -> dict[int, int]:
        return {id(m): place for place, m in enumerate(self.ctx.state.appended_messages.messages)}

    def _note_final(self) -> None:
        """Count the messages that can no longer change, because they have left the history."""
        places, history = self._places(), self.ctx.state.message_history
        self._final = min((places[id(m)] for m in history if id(m) in places), default=len(places))


def _dump(messages: list[ModelMessage], mask: Mask) -> bytes:
    messages = mask(messages)  # the run may have learned a secret since they were made
    data = ModelMessagesTypeAdapter.dump_json(messages, warnings=False)
    for read, message in zip(ModelMessagesTypeAdapter.validate_json(data), messages, strict=True):
        if _exact_on_replay(read) != _exact_on_replay(message):
            raise ValueError("A message holds something that JSON does not.")
    return data


def _exact_on_replay(message: ModelMessage) -> object:
    """What must survive JSON exactly. Replay reads the rest of a response from JSON too."""
    if isinstance(message, ModelRequest):
        return message
    return message.metadata, [call.args for call in message.tool_calls]


def _dump_record(record: CompactionRecord) -> dict[str, Any]:
    """Like pydantic-ai, we do not store the messages that a compaction replaced."""
    return {**vars(record), "part": JSON_CODEC.dump(CompactionPart, record.part), "replaced": None}


def _load_record(data: dict[str, Any]) -> CompactionRecord:
    return CompactionRecord(**{**data, "part": JSON_CODEC.load(CompactionPart, data["part"])})
