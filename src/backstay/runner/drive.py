"""A run as data, and the one function that makes an attempt at it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic_ai import Agent, AgentRunResult, RunContext, capture_run_messages
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelMessage, UserContent
from pydantic_ai.models import Model
from pydantic_ai.usage import RunUsage, UsageLimits

from backstay.capabilities.durable import Durable
from backstay.runtime import endings, model_errors
from backstay.runtime.drain import Drain
from backstay.runtime.endings import Ending
from backstay.runtime.run import Feature, Run, capabilities_of_type
from backstay.runtime.upstream import translate_cancellation
from backstay.store import SqlStore

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """All that an attempt needs. Driving the same spec again resumes the run."""

    agent: Agent[Any, Any]
    run_id: str
    store: SqlStore
    """Where the run is recorded, whichever store the agent's own `Durable` has."""
    tenant: str | None = None
    """The run's tenant. By default, that of the agent's own `Durable`."""
    prompt: str | Sequence[UserContent] | None = None
    history: Sequence[ModelMessage] | None = None
    conversation_id: str | None = None
    deps: Any = None
    model: Model | str | None = None
    capabilities: Sequence[AbstractCapability[Any]] = ()
    """Added for this run only. Each replaces the agent's capability with the same id."""
    usage: RunUsage | None = None
    usage_limits: UsageLimits | None = None
    metadata: dict[str, Any] | None = None
    ticket: str | None = None
    """The lease of the worker that took the run. The attempt is refused if it is no longer due."""
    needs: dict[str, int] = field(default_factory=dict)
    """The `needs` of the run's `Start`. An attempt that lacks any of them is refused."""
    on_start: Callable[[], Awaitable[object]] | None = None
    """Called once the attempt holds the run's lease, and so not if it is refused."""
    on_event: EventStreamHandler[Any] | None = None
    """Gets the run's events, but not those of steps that a checkpoint skips."""
    on_subagent_event: EventStreamHandler[Any] | None = None
    on_report: Callable[[str, dict[str, Any]], None] | None = None
    """Gets the kind and the data of what capabilities add to the run's log, such as a check."""


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended."""

    ending: Ending
    messages: Sequence[ModelMessage]
    """The history as far as it got."""
    result: AgentRunResult[Any] | None = None
    error: Exception | None = None

    @property
    def reason(self) -> str:
        """Why the run is not done, in a few plain lines."""
        if self.error:
            is_failure = self.ending.status == "failed"
            return model_errors.explain(self.error) if is_failure else str(self.error)
        return (endings.awaited_by(self.result.output) or "") if self.result else "Interrupted."


async def drive(spec: RunSpec, drain: Drain | None = None) -> Outcome:
    """Make one attempt, and leave the agent as it is. An error becomes an outcome.

    To interrupt it, close the `drain` and then cancel the task. Any other cancellation is raised.
    """
    drain = drain or Drain()
    added = [*spec.capabilities, _Driven(spec, drain)]
    if not capabilities_in(spec.agent, added, Durable):
        added.append(Durable(spec.store))
    with capture_run_messages() as messages:
        try:
            with translate_cancellation():
                result = await spec.agent.run(
                    spec.prompt,
                    run_id=spec.run_id,
                    message_history=spec.history,
                    conversation_id=spec.conversation_id,
                    deps=spec.deps,
                    model=spec.model,
                    capabilities=added,
                    metadata=spec.metadata,
                    usage=spec.usage,
                    usage_limits=spec.usage_limits,
                    event_stream_handler=spec.on_event,
                )
        except asyncio.CancelledError:
            if not drain.is_closed or not (task := asyncio.current_task()):
                raise
            task.uncancel()
            return Outcome(endings.INTERRUPTED, messages)
        except Exception as error:
            return Outcome(endings.of(error), messages, error=error)
    ending = endings.PAUSED if endings.awaited_by(result.output) else endings.DONE
    return Outcome(ending, result.all_messages(), result)


def capabilities_in(
    agent: Agent[Any, Any], added: Sequence[AbstractCapability[Any]], kind: Callable[..., T]
) -> list[T]:
    """The capabilities of a kind among the agent's own and those that are added for a run."""
    roots = (agent.root_capability, *added)
    return [found for root in roots for found in capabilities_of_type(root, kind)]


@dataclass
class _Driven(Feature):
    """Passes to the run the parts of a `RunSpec` that `agent.run` has no argument for."""

    spec: RunSpec
    drain: Drain

    is_inherited = False

    def join(self, run: Run) -> None:
        run.durable_store, run.drain, run.skips_old_events = self.spec.store, self.drain, True
        run.is_driven, run.ticket, run.needs = True, self.spec.ticket, self.spec.needs
        run.tenant = self.spec.tenant or run.tenant
        run.on_subagent_event, run.on_report = self.spec.on_subagent_event, self.spec.on_report

    async def before_run(self, ctx: RunContext[Any]) -> None:
        if self.spec.on_start:
            await self.spec.on_start()
