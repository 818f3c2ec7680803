"""`Worker`, which drives the runs of named agents whenever they are due."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from decimal import Decimal
from inspect import isawaitable
from secrets import token_hex
from typing import Any, TypeVar

from pydantic_ai import Agent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelMessage, UserContent

from backstay.capabilities.cost import CostTracking
from backstay.capabilities.durable import Durable
from backstay.capabilities.durable.starts import Start, with_context
from backstay.core import limits
from backstay.core.codec import Damaged
from backstay.core.errors import InvalidConfig, StoreError
from backstay.core.masking import Masker, combined
from backstay.core.names import check_name
from backstay.guards import Redact
from backstay.runner.drive import RunSpec, capabilities_in, drive
from backstay.runner.notifier import Notifier, Target
from backstay.runner.scheduler import Driver, Scheduler
from backstay.runtime import fingerprints, model_errors
from backstay.runtime.drain import Drain
from backstay.runtime.history import text_of
from backstay.runtime.run import capabilities_of_type
from backstay.store import SqlStore, run_info, runs, schedule
from backstay.store.database import Transaction
from backstay.store.run_info import RunInfo
from backstay.store.schedule import AGENT

T = TypeVar("T")
ForRun = Callable[[RunInfo], T | Awaitable[T]]
Capabilities = Sequence[AbstractCapability[Any]]


class Worker(Scheduler):
    """Drives the runs of these agents that are due. Use `async with`, or `await worker.run()`.

    A run is due when it is submitted, when its process has died, when what it waits for has come,
    and some time after an outage. Any number of workers can share a store.

    Args:
        store: Where the runs are, whichever store an agent's own `Durable` has.
        agents: Each needs a name, by which its runs are known.
        deps: Makes a run's deps, such as from its `context`. It may be async.
        capabilities: Makes capabilities for one run, such as a budget of its own.
        notify: URLs to tell when a run waits, fails, is stopped by a limit or finishes.
        notify_secret: Signs what is sent to http(s) URLs. By default `BACKSTAY_NOTIFY_SECRET`.
        console_url: What the links in notifications begin with. By default `BACKSTAY_CONSOLE_URL`.
        concurrency: How many runs it drives at once. Those that wait do not count.
        handover_seconds: How long the steps in flight get to finish when the worker stops.
    """

    def __init__(
        self,
        store: SqlStore,
        agents: Iterable[Agent[Any, Any]] = (),
        *,
        deps: ForRun[Any] | None = None,
        capabilities: ForRun[Capabilities] | None = None,
        notify: str | Iterable[str] = (),
        notify_secret: str | None = None,
        console_url: str | None = None,
        concurrency: int = limits.WORKER_RUNS,
        handover_seconds: float = limits.HANDOVER_SECONDS,
    ) -> None:
        if not isinstance(store, SqlStore):
            raise TypeError(f"A Worker needs a Store, not {type(store).__name__}.")
        check_deps(deps)
        drivers = [AgentDriver(store, agent, deps, capabilities) for agent in agents]
        notifier = Notifier(store, Target.each(notify, notify_secret, console_url))
        super().__init__(
            store, drivers, notifier, concurrency=concurrency, handover_seconds=handover_seconds
        )
        self.agents = {str(driver.agent.name): driver for driver in drivers}
        if len(self.agents) < len(drivers):
            raise InvalidConfig("Two of the worker's agents have the same name.")

    async def submit(
        self,
        agent: str | Agent[Any, Any],
        prompt: str | Sequence[UserContent],
        *,
        run_id: str | None = None,
        context: Mapping[str, Any] | None = None,
        message_history: Sequence[ModelMessage] = (),
        conversation_id: str | None = None,
    ) -> str:
        """Store a run for any worker of this agent to drive, and return its id.

        Submitting the same id again does nothing. `context` is JSON data for the `deps` function.
        """
        name = agent if isinstance(agent, str) else str(agent.name)
        if name not in self.agents:
            known = ", ".join(map(repr, self.agents)) or "none"
            raise InvalidConfig(f"This worker has no agent {name!r}. It has: {known}.")
        run_id = token_hex(8) if run_id is None else run_id
        start = Start(prompt, message_history, with_context(context), conversation_id)
        await self.store.write(self.agents[name].submit, run_id, start)
        self.nudge()
        return run_id

    async def wait(self, run_id: str) -> RunInfo:
        """Wait until a run has ended, or needs a person or a signal to go on."""
        while True:
            run = await self.store.read(run_info.get, run_id)
            is_asleep = all(wait.kind == "sleep" for wait in run.waits)
            goes_on = run.due_at is not None and (is_asleep or run.due_at <= time.time())
            if run.status != "running" and not goes_on:
                return run
            await asyncio.sleep(limits.WORKER_POLL_SECONDS)


@dataclass
class AgentDriver(Driver):
    """Drives an agent's runs in this process, from their stored starts."""

    store: SqlStore
    agent: Agent[Any, Any]
    deps: ForRun[Any] | None = None
    capabilities: ForRun[Capabilities] | None = None

    def __post_init__(self) -> None:
        if not self.agent.name:
            raise InvalidConfig("A worker knows runs by their agent's name. Give each a name=...")
        self.name = AGENT + check_name(self.agent.name, "agent's name")

    @property
    def masker(self) -> Masker:
        return masker_of(self.agent)

    def submit(self, tx: Transaction, run_id: str, start: Start, tenant: str | None = None) -> None:
        """Create a run that is due, unless it exists. By default the tenant is the agent's."""
        engines = capabilities_of_type(self.agent.root_capability, Durable)
        tenant = tenant or (engines[0].tenant if engines else "default")
        if start.conversation_id is not None:
            check_name(start.conversation_id, "conversation id")
        origin = fingerprints.origin(start.prompt, start.history)
        if runs.submit(tx, run_id, origin, self.masker.mask(text_of(start.prompt)), tenant):
            schedule.add(tx, run_id, self.name, *start.stored(self.masker))
            schedule.resume(tx, run_id)
        elif schedule.driver_of(tx, run_id) != self.name:
            raise runs.mismatch(run_id)

    async def drive(self, run_id: str, ticket: str, drain: Drain) -> str | None:
        return await attempt(lambda: self.spec(run_id, ticket), self.masker, drain)

    async def spec(self, run_id: str, ticket: str | None) -> RunSpec:
        run, stored = await self.store.read_inline(
            lambda tx: (run_info.get(tx, run_id), schedule.start_of(tx, run_id))
        )
        start = Start.read(stored, self.masker)
        run = replace(run, context=start.context)
        return RunSpec(
            agent=self.agent,
            run_id=run_id,
            store=self.store,
            tenant=run.tenant,
            prompt=start.prompt,
            history=start.history,
            conversation_id=start.conversation_id,
            deps=await _call_for_run(self.deps, run),
            capabilities=await _call_for_run(self.capabilities, run) or (),
            usage_limits=start.usage_limits,
            metadata=start.metadata or None,
            ticket=ticket,
            needs=start.needs,
        )


async def attempt(
    spec: Callable[[], Awaitable[RunSpec]], masker: Masker, drain: Drain
) -> str | None:
    """Build a spec and drive it. If either fails, return why, masked."""
    try:
        outcome = await drive(await _with_raised_budget(await spec()), drain)
        # After these two, a person or another process has the next move.
        if outcome.error and outcome.ending.cause not in ("paused", "taken"):
            raise outcome.error
    except Exception as error:
        if isinstance(error, StoreError) and not isinstance(error, Damaged):
            raise  # the run is still due, or is parked
        return masker.mask(model_errors.describe(error))
    return None


async def _with_raised_budget(spec: RunSpec) -> RunSpec:
    """Apply the budget that a person gave on resuming the run. An account's cap stays as it is."""
    raised = await spec.store.read_inline(runs.raised_budget, spec.run_id)
    if raised is None:
        return spec
    added = [
        it for it in spec.capabilities if not (isinstance(it, CostTracking) and not it.account)
    ]
    meters = capabilities_in(spec.agent, spec.capabilities, CostTracking)
    own = {meter.id: copy(meter) for meter in meters if not meter.account}
    for meter in own.values() or [CostTracking()]:
        meter.budget_usd = max(raised, Decimal(meter.budget_usd or 0))
        added.append(meter)  # it takes the place of the one with its id
    return replace(spec, capabilities=added)


def masker_of(agent: Agent[Any, Any], *added: AbstractCapability[Any]) -> Masker:
    return combined(*(it.masker for it in capabilities_in(agent, added, Redact)))


def check_deps(deps: object) -> None:
    if not (deps is None or callable(deps)):
        raise TypeError("`deps` is a function of the run, such as: lambda run: Deps(...)")


async def _call_for_run(make: ForRun[T] | None, run: RunInfo) -> T | None:
    made = make(run) if make else None
    return await made if isawaitable(made) else made
