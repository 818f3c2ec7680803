"""What other capabilities may ask of a run's journal. All of it also works without `Durable`."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from pydantic_ai import RunContext

from backstay.capabilities.external_engine import other_engine_of
from backstay.runtime import tracing
from backstay.runtime.guarding import masker_of
from backstay.runtime.journal import Journal, running_slot
from backstay.runtime.masking import masked_record
from backstay.store.store import SqlStore, scratch_store
from backstay.workspace import Workspace

T = TypeVar("T")

DRIVER_ID = "backstay_driver"
THREAD_ID = "backstay_thread"


def recorder_of(ctx: RunContext[Any]) -> Journal | None:
    journal: Journal | None = getattr(ctx.capabilities.get(DRIVER_ID), "journal", None)
    return journal


def lasting_store_of(ctx: RunContext[Any]) -> SqlStore | None:
    """The store that another attempt at this run will have too."""
    keeper = recorder_of(ctx) or other_engine_of(ctx)
    return keeper.store if keeper else None


def store_of(ctx: RunContext[Any]) -> SqlStore:
    """The run's store, or else the scratch store, which keeps its conversation while it runs."""
    return lasting_store_of(ctx) or scratch_store().pin(str(ctx.conversation_id), _lifetime(ctx))


def _lifetime(ctx: RunContext[Any]) -> object:
    """An object that is collected once the run has ended. Usage may be shared with other runs."""
    is_per_run = ctx.agent and ctx.root_capability is not ctx.agent.root_capability
    return ctx.root_capability if is_per_run else ctx.usage


def conversation_of(ctx: RunContext[Any]) -> tuple[SqlStore, str]:
    """Where, and under what name, to keep what must last as long as the run's history."""
    thread = getattr(ctx.capabilities.get(THREAD_ID), "conversation", None)
    return thread or (store_of(ctx), str(ctx.conversation_id))


@contextmanager
def effect_key(about: str) -> Iterator[str | None]:
    """A key for one effect of the recorded work in progress, the same if that work runs again."""
    slot = running_slot.get()
    if slot is None:
        yield None
        return
    slot.effects[about] = number = slot.effects[about] + 1
    try:
        yield repr((slot.journal.run_id, slot.step, slot.key, about, number))
    except Exception:
        if slot.effects[about] == number:  # a try that failed must not shift the later keys
            slot.effects[about] -= 1
        raise


def tenant_of(ctx: RunContext[Any]) -> str:
    """Whose run this is: its parent's, that of its session's workspace, or as `Durable` says."""
    if slot := running_slot.get():
        return slot.journal.tenant
    workspace = getattr(ctx.deps, "workspace", None)
    if isinstance(workspace, Workspace) and workspace.tenant != "default":
        return workspace.tenant
    return str(getattr(ctx.capabilities.get(DRIVER_ID), "tenant", "default"))


async def step_input(
    ctx: RunContext[Any], name: str, fetch: Callable[[], Awaitable[T]]
) -> T | None:
    """A JSON value from outside that shapes this step's request, the same again on replay.

    An empty value is not recorded, and comes back as None.
    """
    journal = recorder_of(ctx)
    if journal is None:
        return await once(ctx, name, fetch)
    journal.begin_step(ctx.run_step)
    return await journal.input(name, fetch)


async def once(ctx: RunContext[Any], name: str, work: Callable[[], Awaitable[T]]) -> T:
    """Do work that returns a JSON value, unless an earlier attempt did it at this step."""
    if journal := recorder_of(ctx):
        value: T = await journal.once(ctx.run_step, name, work)
        return value
    if not (engine := other_engine_of(ctx)):
        return await work()

    async def safe() -> T:
        return cast(T, masked_record(await work(), masker_of(ctx)))

    return await engine.once(ctx, name, safe)


def is_replayed(ctx: RunContext[Any]) -> bool:
    """Whether this step's request was answered on an earlier attempt."""
    journal = recorder_of(ctx)
    return journal is not None and ctx.run_step <= journal.answered_steps


def is_unrecorded(ctx: RunContext[Any], name: str) -> bool:
    """Whether this step is replayed, and did no more work of this name the first time."""
    journal = recorder_of(ctx)
    return bool(journal and is_replayed(ctx) and not journal.unclaimed(ctx.run_step, name))


async def unless_gone_past(ctx: RunContext[Any], name: str) -> bool:
    """Record that the run changes course here. False if it once went past this step without."""
    journal = recorder_of(ctx)
    if journal is None:
        return True
    slot = journal.slot(ctx.run_step, name)
    if not slot.found and not journal.is_past(ctx.run_step):
        await slot.save({})
        return True
    return slot.found is not None


async def log(ctx: RunContext[Any], kind: str, **data: object) -> None:
    """Report what is done to this step's request, unless the step is being replayed."""
    if not is_replayed(ctx):
        await report(ctx, kind, step=ctx.run_step - 1, **data)


async def report(ctx: RunContext[Any], kind: str, **data: object) -> None:
    """Add an event to the run's log, and to the current span."""
    tracing.add_event(ctx, kind, **data)
    if journal := recorder_of(ctx):
        await journal.log(kind, **data)
