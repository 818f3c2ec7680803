"""`TaskDurability`: replay on retry for the agents that a plain `@task` runs."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from datetime import date
from enum import Enum
from typing import Any
from uuid import UUID

from airflow.sdk import Context, get_current_context
from pydantic import BaseModel
from pydantic_ai import AgentRunResult, RunContext
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, CombinedCapability, WrapRunHandler

from backstay.airflow import masking
from backstay.airflow.mirror import MirroredStore
from backstay.airflow.state import TaskState
from backstay.capabilities.durable import Durable
from backstay.capabilities.durable.lifecycle import RunLifecycle
from backstay.core.codec import digest
from backstay.core.errors import InvalidConfig
from backstay.runtime import fingerprints, upstream
from backstay.runtime.journal import running_step
from backstay.runtime.run import Feature, Run, capabilities_of_type
from backstay.store.store import scratch_store

_opening = threading.Lock()


class TaskDurability(upstream.NamingRuns, Durable):
    """Records an agent's runs in the state of the task that makes them, for its retries.

    A run is known again by what it is asked, so a task may make many, in any order.
    """

    def __init__(self) -> None:
        super().__init__(scratch_store())  # a run gets its task's store as it begins
        self._asked_of: Callable[[], object] = list

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        own = TaskDurability()
        name = agent.name  # one that pydantic-ai infers later is only that of a variable
        own._asked_of = lambda: [name, upstream.fixed_instructions(agent)]
        redact = masking.redact()
        is_masked = any(it is redact for it in capabilities_of_type(agent.root_capability, Feature))
        added = [] if is_masked else [redact.for_agent(agent)]
        bound = Durable.for_agent(own, agent).visit_and_replace(_in_task)
        assert bound is not None
        return CombinedCapability([*added, bound])

    def run_id_for(self, prompt: object, history: Any, deps: object) -> str:
        if inner := self.get_default_run_id():
            return inner
        asked = [self._asked_of(), fingerprints.origin(prompt, history), _identity(deps)]
        return _TaskJournal.current().next_id(digest(asked))


def _in_task(part: AbstractCapability[Any]) -> AbstractCapability[Any]:
    if not isinstance(part, RunLifecycle):
        return part
    return _TaskLifecycle(part.store, part.proxy, part.tenant, part.agent_name)


def _identity(deps: object, depth: int = 3) -> dict[str, object]:
    """The names, numbers and days in the deps and their records, which may say whom a run is for.

    Lists and dicts in them are passed over: tools may fill those, and a replay would not.
    """
    found: dict[str, object] = {}
    for name, it in _fields(deps).items():
        if isinstance(it, str | int | UUID | Enum) or type(it) is date:
            found[str(name)] = str(it)
        elif depth and (is_dataclass(it) or isinstance(it, BaseModel) or hasattr(it, "_asdict")):
            found[str(name)] = _identity(it, depth - 1)
    return found


def _fields(deps: Any) -> Mapping[Any, object]:
    if is_dataclass(deps) and not hasattr(deps, "__dict__"):  # it has slots
        return {field.name: getattr(deps, field.name, None) for field in fields(deps)}
    if isinstance(deps, tuple):
        return dict(enumerate(deps))
    return deps if isinstance(deps, Mapping) else getattr(deps, "__dict__", {"": deps})


class _TaskLifecycle(RunLifecycle):
    """Gives the run its task's store, and sends the last steps before the task can end."""

    def join(self, run: Run) -> None:
        step = running_step.get()  # inside a tool call, the run is recorded beneath that
        run.durable_store = (step and step.journal.store) or _TaskJournal.current().store
        super().join(run)

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        store = Run.of(ctx).durable_store or self.store
        try:
            return await super().wrap_run(ctx, handler=handler)
        finally:
            await store.flush()


class _TaskJournal:
    """The store of one try. It is kept as the task's success callback, which deletes it."""

    def __init__(self, context: Context) -> None:
        self._state = TaskState(context)
        self.store = MirroredStore(self._state, "backstay/agents")
        self._begun: Counter[str] = Counter()

    @classmethod
    def current(cls) -> "_TaskJournal":
        try:
            context = get_current_context()
        except RuntimeError:
            raise InvalidConfig("TaskDurability needs a running task. Use Durable here.") from None
        task: Any = context["task"]
        with _opening:
            if not any(isinstance(it, cls) for it in task.on_success_callback):
                task.on_success_callback = [cls(context), *task.on_success_callback]
        return next(it for it in task.on_success_callback if isinstance(it, cls))

    def next_id(self, asked: str) -> str:
        with _opening:
            self._begun[asked] += 1
            return f"{asked}-{self._begun[asked]}"

    def __call__(self, context: Context) -> None:
        self.store.send()  # or its timer could write a part again
        self._state.delete_parts(self.store.prefix, self.store.part_count)
