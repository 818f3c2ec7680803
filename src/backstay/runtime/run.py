"""`Run`, which the capabilities of one attempt share, and `Feature`, their base class."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from copy import copy
from typing import Any, ClassVar, TypeVar, cast

from opentelemetry.trace import get_current_span
from pydantic_ai import RunContext
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
    Instrumentation,
    WrapperCapability,
)
from pydantic_ai.durable_exec import DurabilityEngineSpec

from backstay.core.masking import NOTHING, Masker
from backstay.core.requests import Request, RunPaused
from backstay.runtime.budget import Payer
from backstay.runtime.context_vars import bound
from backstay.runtime.drain import Drain, cancellation
from backstay.runtime.journal import Journal, StoredJournal, running_step
from backstay.runtime.order import Kinds, ordering_of, users_kinds
from backstay.runtime.upstream import OUR_ENGINE
from backstay.store import SqlStore
from backstay.store.store import scratch_store
from backstay.workspace import Workspace

T = TypeVar("T")

_KEY = "_backstay_run"
# These fields of an event may quote arguments, output or refused text.
_CONTENT = ("what", "reason", "name", "result", "output", "altered")
_active: ContextVar["Run | None"] = ContextVar("backstay_run", default=None)


class Feature(AbstractCapability[Any]):
    """The base of Backstay's own capabilities."""

    backstay_stage: ClassVar[str | None] = "yours"
    """Its place in `order.ORDER`. One that only offers tools has None: anywhere after yours."""
    checkpointed: ClassVar[tuple[str, ...]] = ()
    """The attributes that it keeps from step to step, which a checkpoint has to hold."""
    is_inherited: ClassVar[bool] = True
    """Whether sub-agents get it too."""

    _yours: Kinds | None = None

    def get_ordering(self) -> CapabilityOrdering | None:
        return ordering_of(self.backstay_stage, self._yours)

    def durable_unsupported_reason(self, spec: DurabilityEngineSpec) -> str | None:
        if spec.engine_name == OUR_ENGINE:
            return None
        return (
            f"it needs {OUR_ENGINE}'s own engine, Durable. To put runs on a DBOS queue, leave "
            "DBOSDurability out, and give the agent to a backstay.dbos.QueueWorker"
        )

    async def for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        # pydantic-ai shows the capabilities of the run here only if one can give a workspace.
        tree = ctx.root_capability or (ctx.agent.root_capability if ctx.agent else None)
        own = self.copy_for_run(ctx)
        vars(own)["_yours"] = users_kinds(tree, is_whole=ctx.root_capability is not None)
        return own

    def copy_for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        return copy(self)  # each run needs its own tree of capabilities, which holds its `Run`

    def join(self, run: "Run") -> None:
        """Called when a `Run` is created, to set it up with what this capability provides."""


class Run:
    """One attempt at a run. Any hook or tool gets it with `Run.of(ctx)`, except for `for_run`."""

    def __init__(self, ctx: RunContext[Any]) -> None:
        self.id, self.conversation_id = str(ctx.run_id), str(ctx.conversation_id)
        self.enclosing = _active.get()
        """The run whose tool or hook has started this one."""
        self.caller: RunContext[Any] | None = None
        """For a sub-agent, the context of its parent's `task` call."""
        self.journal = Journal()
        self.masker: Masker = NOTHING
        self.budget: Payer | None = None
        self.tenant = "default"
        self.thread: tuple[SqlStore, str] | None = None
        """For a turn in a shared workspace, the store and the name of its thread."""
        self.waiting: list[Request] = []
        """What the run waits for, also in sub-agents. It pauses after this step."""
        self.drain: Drain = self.enclosing.drain if self.enclosing else Drain()
        self.is_cancelled = False
        """Whether a cancellation has left a step running, which pydantic-ai has yet to stop."""
        self.durable_store: SqlStore | None = None
        """The store that the journal is to be opened in. A driver may choose it."""
        self.is_driven = False
        """Whether `runner.drive` has started it, rather than a program's own `agent.run`."""
        self.ticket: str | None = None
        """The lease under which a worker has reserved the run, if a worker drives it."""
        self.needs: dict[str, int] = {}
        """The additions to the agent that the run began with, which this attempt must have too."""
        self.failed_request: Exception | None = None
        """The error of the latest request, until the next is made."""
        self.skips_old_events = False
        self.on_subagent_event: EventStreamHandler[Any] | None = None
        self.on_report: Callable[[str, dict[str, Any]], None] | None = None
        self._tree = ctx.root_capability
        self._capabilities: list[Any] = capabilities_of_type(self._tree, AbstractCapability)
        self._deferred = {
            id(leaf)
            for member in getattr(self._tree, "capabilities", ())
            if member.defer_loading
            for leaf in capabilities_of_type(member, Feature)
        }
        self._by_kind: dict[object, Any] = {}
        self._states: dict[object, Any] = {}
        for feature in self.all(Feature):
            feature.join(self)
        workspace = getattr(ctx.deps, "workspace", None)
        if step := running_step.get():
            self.tenant = step.journal.tenant
        elif isinstance(workspace, Workspace) and workspace.tenant != "default":
            self.tenant = workspace.tenant

    @classmethod
    def of(cls, ctx: RunContext[Any]) -> "Run":
        run: Run | None = getattr(tree := ctx.root_capability, _KEY, None)
        if run is None or run._tree is not tree:  # a copy of a tree is another run's
            run = cls(ctx)
            if run.all(Feature):  # otherwise the tree is the agent's, and serves all its runs
                setattr(tree, _KEY, run)
        return run

    @property
    def parent(self) -> "Run | None":
        return Run.of(self.caller) if self.caller else None

    @property
    def root(self) -> "Run":
        """The top-level run. For a sub-agent, its ancestor."""
        return parent.root if (parent := self.parent) else self

    @property
    def depth(self) -> int:
        return parent.depth + 1 if (parent := self.parent) else 0

    @property
    def is_durable(self) -> bool:
        return isinstance(self.journal, StoredJournal)

    @property
    def stored_journal(self) -> StoredJournal:
        """The journal, for code that runs only in a durable run."""
        assert isinstance(self.journal, StoredJournal)
        return self.journal

    @property
    def store(self) -> SqlStore:
        """The journal's store, or else the process's scratch store, pinned for this run."""
        return self.journal.store or scratch_store().pin(self.conversation_id, self)

    @property
    def conversation(self) -> tuple[SqlStore, str]:
        """The store and the id of the conversation, for data that lasts as long as its history."""
        return self.thread or (self.store, self.conversation_id)

    def all(self, kind: Callable[..., T]) -> list[T]:
        """The run's capabilities of this class, outermost first."""
        if kind not in self._by_kind:
            self._by_kind[kind] = [c for c in self._capabilities if isinstance(c, cast(type, kind))]
        return cast(list[T], self._by_kind[kind])

    def is_first(self, feature: Feature) -> bool:
        """Whether this is the run's first capability of its stage, which acts for them all."""
        peers = [f for f in self.all(Feature) if f.backstay_stage == feature.backstay_stage]
        peers.sort(key=lambda peer: id(peer) in self._deferred)  # its hooks may never be called
        return not any(peer is feature for peer in peers[1:])

    def state(self, kind: type[T]) -> T:
        """The run's one instance of this class, for state that a feature's parts share."""
        if kind not in self._states:
            self._states[kind] = kind(self) if issubclass(kind, RunPart) else kind()
        return cast(T, self._states[kind])

    def with_enclosing(self) -> Iterator["Run"]:
        """This run, and then each run around it."""
        yield self
        if self.enclosing:
            yield from self.enclosing.with_enclosing()

    async def check_cancelled(self) -> None:
        """Call this before new work. In a cancelled run, it waits for the cancellation to arrive.

        pydantic-ai stops a step only after `wrap_run` has ended, and so after the lease has. Work
        that began in between would not be recorded, and a resume would do it again.
        """
        if self.is_cancelled:
            await cancellation()

    def pause_if_waiting(self) -> None:
        if self.waiting:
            raise RunPaused(self.id, self.waiting)

    @property
    def is_traced(self) -> bool:
        return bool(self.all(Instrumentation)) and get_current_span().is_recording()

    def trace(self, kind: str, **data: Any) -> None:
        """Add an event to the current span, if pydantic-ai's instrumentation is on."""
        if self.is_traced:
            with_content = self.all(Instrumentation)[0].settings.include_content
            shown = {name: it for name, it in data.items() if with_content or name not in _CONTENT}
            get_current_span().add_event(f"backstay.{kind}", shown)

    async def report(self, kind: str, **data: object) -> None:
        """Add an event to the run's log, and to the current span."""
        self.trace(kind, **data)
        await self.journal.log(kind, data)
        if self.on_report:
            self.on_report(kind, self.masker.mask_json(data))

    async def report_change(self, ctx: RunContext[Any], kind: str, **data: object) -> None:
        """Report a change to this step's request, unless the step is being replayed."""
        if not self.journal.is_replayed(ctx):
            await self.report(kind, step=ctx.run_step - 1, **data)


class RunPart:
    """The base of a class for `Run.state` that needs its run. Others take no arguments."""

    def __init__(self, run: Run) -> None:
        self._run = run


def active_run() -> Run | None:
    """The run that the calling code is part of, for code that has no context."""
    return _active.get()


def activated(run: Run | None) -> AbstractContextManager[None]:
    return bound(_active, run)


def capabilities_of_type(root: AbstractCapability[Any] | None, kind: Callable[..., T]) -> list[T]:
    """Search an agent's tree of capabilities, outermost first. In a run, use `Run.all`."""
    found: list[T] = []

    def visit(capability: AbstractCapability[Any]) -> None:
        while isinstance(capability, WrapperCapability):
            capability = capability.wrapped
        if isinstance(capability, cast(type[T], kind)):
            found.append(capability)

    if root is not None:
        root.apply(visit)
    return found
