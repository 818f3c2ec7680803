"""One attempt's view of a run's journal."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

from pydantic_ai.durable_exec import record_durable_unit

from backstay.capabilities.backends.state import StateBackend
from backstay.core.codec import pack
from backstay.core.errors import RunDeposed, RunMismatch, StoreError
from backstay.core.masking import Masker
from backstay.core.requests import Request, RunPaused
from backstay.runtime.masking import masked, masked_record
from backstay.store import SqlStore, journal, runs
from backstay.store.database import Transaction
from backstay.store.journal import Entry, State

T = TypeVar("T")

_SMALL_BYTES = 50_000
_FIRST_RESPONSE = "model:0"
_DONE_WITH_THEIR_STEP = ("model", "held", "guard", "tool")


@dataclass
class Step:
    """The place of one piece of work in the journal, and what an earlier attempt left there."""

    journal: "Journal"
    step: int
    key: str
    number: int
    found: Entry | None
    children: Iterator[int] = field(default_factory=count)
    call_id: str | None = None
    effects: Counter[str] = field(default_factory=Counter)

    def replay(self) -> dict[str, Any]:
        assert self.found is not None
        record_durable_unit(executed=False)
        return self.found.content()

    @contextmanager
    def running(self) -> Iterator[None]:
        """What happens inside is part of this work, and is not recorded separately."""
        token = running_slot.set(self)
        try:
            yield
        finally:
            running_slot.reset(token)
            record_durable_unit(executed=True)

    async def save(self, content: Mapping[str, object], state: State = "done") -> None:
        await self.journal.save(Entry(self.number, self.step, self.key, state, pack(content)))


@dataclass
class Calls:
    """What has become of the current step's tool calls on this attempt, by call id."""

    given: dict[str, Any] = field(default_factory=dict)
    validated: dict[str, Any] = field(default_factory=dict)
    reached: set[str] = field(default_factory=set)
    """No hook stopped these on the way to their tool."""
    withheld: set[str] = field(default_factory=set)
    """These were not run, as an earlier attempt had not run them and had gone on."""
    raised: list[tuple[Step, dict[str, Any]]] = field(default_factory=list)


running_slot: ContextVar[Step | None] = ContextVar("backstay_slot", default=None)


class Journal:
    def __init__(
        self,
        store: SqlStore,
        run_id: str,
        lease: str,
        entries: Iterable[Entry],
        memory: StateBackend | None,
        *,
        is_finished: bool,
        tenant: str,
        masker: Masker,
        parent: "Journal | None",
    ) -> None:
        self.store = store
        self.run_id = run_id
        self.root: Journal = parent.root if parent else self
        """That of the outermost run that this one is part of."""
        self.tenant = tenant
        self.masker = masker
        self.lease = lease
        self.is_finished = is_finished
        self.calls = Calls()
        self.waiting: list[Request] = []
        """What people have yet to answer, here or in sub-agents. The run pauses after this step."""
        self.step = 0
        self.answered_steps = 0
        self.step_inputs: dict[str, Any] = {}
        self.overflows: Counter[str] = Counter()
        self.inner_tools: Collection[str] = ()
        self.renew_retries: Callable[[], None] = lambda: None
        self._memory = memory
        # Runs that share files in memory keep one record of them, or one would restore stale ones.
        self._keeper: Journal = parent._keeper if parent and parent._memory is memory else self
        self._memory_version = memory.version if memory else 0
        self._pending: dict[int, dict[str, Entry]] = defaultdict(dict)
        self._occurrences: dict[int, Counter[str]] = defaultdict(Counter)
        self.running_calls: set[asyncio.Task[Any]] = set()
        self._failure: Exception | None = None
        last = 0
        for entry in entries:
            self._pending[entry.step][entry.key] = entry
            last = entry.number
            if entry.kind == "model":
                self.answered_steps = entry.step
        self._numbers = count(last + 1)

    @property
    def inside_work(self) -> bool:
        slot = running_slot.get()
        return slot is not None and slot.journal is self

    def is_past(self, step: int) -> bool:
        """Whether an earlier attempt went on past this step."""
        return self.is_finished or step < self.answered_steps

    def recorded_calls(self, step: int) -> set[str]:
        """The ids of the calls that were made at this step and have not been replayed."""
        return {entry.content()["id"] for entry in self.unclaimed(step, "tool")}

    def has_answered(self) -> bool:
        """Whether this step's request got a response through the journal."""
        return self._occurrences[self.step]["model"] > 0

    def begin_step(self, step: int) -> None:
        if step != self.step:
            self.step = step
            response = self._pending.get(step, {}).get(_FIRST_RESPONSE)
            self.step_inputs = response.content()["inputs"] if response else {}
            # A hook may still hold the context of an old step, and use it for work of its own.
            old = self._occurrences.get(step - 2, ())
            if all(name.partition(":")[0] in _DONE_WITH_THEIR_STEP for name in old):
                self._occurrences.pop(step - 2, None)

    def skip_to(self, step: int, *, reached: set[str]) -> None:
        """Go on as if all had been replayed, up to the calls of this step."""
        for skipped in range(1, step + 1):
            self._pending.pop(skipped, None)
        self.step, self.calls = step, Calls(reached=reached)

    def slot(self, step: int, name: str) -> Step:
        """The next place for work of this name. Parallel work may ask in any order."""
        self.check()
        key = f"{name}:{self._occurrences[step][name]}"
        self._occurrences[step][name] += 1
        found = self._pending.get(step, {}).pop(key, None)
        return Step(self, step, key, found.number if found else next(self._numbers), found)

    def give_back(self, slot: Step) -> None:
        """Let the next work of that name have this slot, unless later ones were taken."""
        name, _, occurrence = slot.key.rpartition(":")
        if self._occurrences[slot.step][name] == int(occurrence) + 1:
            self._occurrences[slot.step][name] -= 1
            if slot.found:
                self._pending[slot.step][slot.key] = slot.found

    def unclaimed(self, step: int, kind: str) -> list[Entry]:
        """What was recorded at this step and has not been replayed yet."""
        return [entry for entry in self._pending.get(step, {}).values() if entry.kind == kind]

    def next_inputs(self) -> dict[str, Any]:
        """What was recorded with the response that this step replays next, if there is one."""
        responses = sorted(self.unclaimed(self.step, "model"), key=lambda entry: entry.number)
        return dict(responses[0].content()["inputs"]) if responses else {}

    async def once(self, step: int, name: str, work: Callable[[], Awaitable[Any]]) -> Any:
        """The JSON value that `work` returned, now or on an earlier attempt."""
        if self.inside_work:
            return await work()
        slot = self.slot(step, name)
        if slot.found:
            return slot.replay()["value"]
        with slot.running():
            value = masked_record(await work(), self.masker)
        await slot.save({"value": value})
        return value

    async def input(self, name: str, fetch: Callable[[], Awaitable[T]]) -> T | None:
        """Outside input to this step's request. It is recorded with the response to it."""
        if name not in self.step_inputs and self.step > self.answered_steps:
            self.step_inputs[name] = masked_record(await fetch(), self.masker)
        return self.step_inputs.get(name)

    async def save(self, entry: Entry) -> None:
        steps = entry.step if entry.kind == "model" else 0
        is_small = len(entry.data) < _SMALL_BYTES
        await self.write(
            lambda tx: journal.save(tx, self.run_id, entry), steps=steps, is_small=is_small
        )

    async def log(self, kind: str, **data: object) -> None:
        data = masked(data, self.masker)
        await self.write(lambda tx: runs.log(tx, self.run_id, kind, {"step": self.step, **data}))

    async def write(
        self, work: Callable[[Transaction], object], *, steps: int = 0, is_small: bool = False
    ) -> None:
        """Commit `work` together with the in-memory files, if this attempt still drives the run."""
        self.check()
        keeper = self._keeper

        def commit(tx: Transaction) -> int:
            runs.check_lease(tx, self.run_id, self.lease, steps=steps)
            work(tx)
            if self._memory is None:
                return 0
            if keeper is not self:
                runs.check_lease(tx, keeper.run_id, keeper.lease)
            # Read under the run's lock, so that an older state never overwrites a newer one.
            version, changes = self._memory.changes_since(keeper._memory_version)
            journal.save_files(tx, keeper.run_id, changes, keeper.masker)
            return version

        has_files = self._memory is not None and self._memory.version != keeper._memory_version
        write = self.store.write_inline if is_small and not has_files else self.store.write
        try:
            keeper._memory_version = await write(commit)
        except StoreError as error:
            self._failure = StoreError(
                f"A step of run {self.run_id!r} could not be recorded, so the run stops. "
                f"Run it again to resume. {error}"
            )
            raise self._failure from error
        except RunDeposed as error:
            self._failure = error
            raise

    def diverged(self) -> RunMismatch:
        return RunMismatch(
            f"The replay of run {self.run_id!r} took another course at step {self.step} than the "
            "run did. Resume it with the hooks, output type and run method that it had."
        )

    def check(self) -> None:
        """A hook may swallow a failure to record. The run must stop all the same."""
        if self._failure is not None:
            raise self._failure

    def pause_if_waiting(self) -> None:
        if self.waiting:
            raise RunPaused(self.run_id, self.waiting)


HELD = "backstay_withheld"
