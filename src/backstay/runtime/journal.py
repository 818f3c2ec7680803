"""The journal: all that a run records goes through a `StepHandle`, which masks as it writes.

To record a new kind of step, give it a name and call `journal.step(ctx.run_step, name).run(work)`.
`once`, `decision` and `input` are the common cases.

A record's key is its step, kind, call and occurrence. So parallel calls can finish in any order,
and no history is hashed at each step.
"""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal, Protocol, TypeVar, cast

from pydantic_ai import RunContext
from pydantic_ai.durable_exec import JSON_CODEC, record_durable_unit
from pydantic_ai.messages import ModelResponse

from backstay.core.codec import pack
from backstay.core.errors import NotReplayable, RunDeposed, RunMismatch, StoreError
from backstay.core.masking import NOTHING, Masker
from backstay.core.requests import RunPaused
from backstay.runtime.context_vars import bound
from backstay.runtime.error_records import error_record, rebuilt_error
from backstay.runtime.masking import holds_secret, masked, masked_error, masked_record
from backstay.store import SqlStore, journal, runs, sealed, workspace_copies
from backstay.store.database import Transaction
from backstay.store.journal import ENVELOPE, OPAQUE, Entry, FileState, State

T = TypeVar("T")
Record = dict[str, Any]
"""JSON data. A value at its top level may also be a `ModelResponse`."""
Work = Callable[[], Awaitable[Record | None]]
"""Work to be recorded. It returns None if there is nothing to record."""
Protection = Literal["mask", "encrypt"]
"""What is done to a record that holds a secret. Only an encrypted one comes back exact."""

_KINDS_OF_CALLS = ("tool", "held")
_SMALL_BYTES = 50_000
_DONE_WITH_THEIR_STEP = ("model", "held", "guard", "tool")

running_step: ContextVar["StepHandle | None"] = ContextVar("backstay_step", default=None)
"""The recorded work that the calling code is part of."""
# A process that a tool forks must forget that call, or sibling processes would share run ids.
os.register_at_fork(after_in_child=lambda: running_step.set(None))


@dataclass
class StepHandle:
    """The place of one piece of work in the journal, and what an earlier attempt left there."""

    journal: "Journal"
    step: int
    key: str
    number: int
    """The entry's number in the journal, or 0 if this work is not recorded."""
    found: Entry | None
    secrets: Protection = "mask"
    label: dict[str, str] = field(default_factory=dict)
    """The name and id of a tool call, which each of its records has."""
    source: bytes | None = None
    """Bytes that the record holds in encoded form, to be searched for secrets too."""
    error: Record | None = None
    children: Iterator[int] = field(default_factory=count)
    """Numbers the runs that start inside this work."""
    effects: Counter[str] = field(default_factory=Counter)

    @property
    def kind(self) -> str:
        return self.key.partition(":")[0]

    @property
    def state(self) -> State | None:
        return self.found.state if self.found else None

    @property
    def is_open(self) -> bool:
        """Whether the work is still to be done: it has no outcome that the run has acted on."""
        is_handled = self.found and self.state == "raised" and "handled" in self.found.content()
        is_shared = 0 < self.journal.shared_steps >= self.step and self.kind in _KINDS_OF_CALLS
        is_settled = self.state == "done" or is_handled or is_shared
        return not (is_settled or self.journal.is_past(self.step))

    async def run(
        self,
        work: Work,
        *,
        if_cut_off: Work | None = None,
        if_past: Work | None = None,
        keep_errors: bool = False,
        is_atomic: bool = True,
    ) -> Record | None:
        """The record of `work`, from an earlier attempt or from doing it now.

        Args:
            if_cut_off: Makes the work run at most once. Its start is recorded first, and after a
                kill this is done in its place. By default, work that was cut off is repeated.
            if_past: Done in its place, and not recorded, if the run once went on without it.
            keep_errors: Record an error, to raise it again if the run has gone on from it.
            is_atomic: Whether this record stands for all that happens inside the work. If not,
                the work can record steps of its own.
        """
        if self.state == "done":
            return self.replay()
        if not self.is_open:
            if self.state == "raised":
                raise rebuilt_error(self.replay()["error"])
            if if_past:
                return await if_past()
        if if_cut_off and self.state == "started":
            work = if_cut_off
        elif if_cut_off:
            await self.save({}, "started")
        try:
            with self.running() if is_atomic else nullcontext():
                record = await work()
        except Exception as error:
            if keep_errors:
                await self._save_error(error)
            raise
        if record is None:
            self.release()
            return None
        return await self.save(record)

    # A stream ends after its caller has returned, so it uses these parts of `run` by itself.

    def replay(self) -> Record:
        assert self.found is not None
        record_durable_unit(executed=False)
        if self.secrets == "encrypt":
            return journal.opened(self.found, self.journal.masker)
        return self.found.content()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Mark the calling code as part of this work, so that it is not recorded separately."""
        if not self.number:
            yield
            return
        try:
            with bound(running_step, self):
                yield
        finally:
            record_durable_unit(executed=True)

    async def save(self, record: Record, state: State = "done", *, inputs: bool = False) -> Record:
        """Store a record, and return it as replay will. `inputs` adds those of the step."""
        if not self.number:
            return record
        journal, masker = self.journal, self.journal.masker
        if self.secrets == "mask" or state != "done":
            stored = record = _masked(record, masker)
        elif holds_secret([record, self.source], masker):
            stored = {OPAQUE: sealed.enveloped(json.dumps(record), ENVELOPE, masker)}
        else:
            stored = record
        extra = {"inputs": {k: v for k, v in journal._inputs.items() if v}} if inputs else {}
        data = pack({**self.label, **extra, **stored})
        await journal._save(Entry(self.number, self.step, self.key, state, data))
        return record

    async def mark_handled(self) -> None:
        """Record that a hook made a result of the error, and that the run went on."""
        await self.save({"error": self.error, "handled": True}, "raised")

    def release(self) -> None:
        """Give this key back for the next work of this name, unless later keys were taken."""
        name, _, occurrence = self.key.rpartition(":")
        taken = self.journal._taken[self.step] if self.number else None
        if taken and taken[name] == int(occurrence) + 1:
            taken[name] -= 1
            if self.found:
                self.journal._unclaimed[self.step][self.key] = self.found

    async def _save_error(self, error: Exception) -> None:
        if isinstance(error, RunPaused):  # a run inside this work waits, and will go on
            await self.save({}, "paused")
        elif not isinstance(error, NotReplayable):  # then it was done, and must not be repeated
            self.error = error_record(masked_error(error, self.journal.masker))
            await self.save({"error": self.error}, "raised")


class Journal:
    """The journal of a run that is not durable. It has no records, and keeps none."""

    store: SqlStore | None = None
    """The store of a durable run, which outlasts the attempt."""
    run_id = ""
    tenant = "default"
    masker: Masker = NOTHING
    is_finished = False
    answered_steps = 0
    """The last step whose request was answered on an earlier attempt."""
    shared_steps = 0
    """For a fork, the last step that it shares. No call is made up to there."""

    def __init__(self) -> None:
        self.current_step = 0
        self._inputs: Record = {}
        self._unclaimed: dict[int, dict[str, Entry]] = defaultdict(dict)
        self._taken: dict[int, Counter[str]] = defaultdict(Counter)

    def step(self, at: int, name: str, secrets: Protection = "mask") -> StepHandle:
        """A handle for the next work of this name. Parallel work may ask in any order."""
        return StepHandle(Journal(), at, name, 0, None)

    async def once(self, ctx: RunContext[Any], name: str, work: Callable[[], Awaitable[T]]) -> T:
        """Do work that returns a JSON value, unless an earlier attempt did it at this step."""

        async def record() -> Record:
            return {"value": await work()}

        return cast(T, (await self.step(ctx.run_step, name).run(record) or {})["value"])

    async def decision(
        self, ctx: RunContext[Any], name: str, decide: Callable[[], Awaitable[bool]] | None = None
    ) -> bool:
        """A recorded yes or no. A yes is final; so is a no once the run has gone past it."""

        async def record() -> Record | None:
            return {} if decide is None or await decide() else None

        step = self.step(ctx.run_step, name)
        return await step.run(record, if_past=_nothing, is_atomic=False) is not None

    async def input(
        self, ctx: RunContext[Any], name: str, fetch: Callable[[], Awaitable[T]]
    ) -> T | None:
        """A JSON value from outside that shapes this step's request, the same again on replay.

        It is recorded with the response, at no extra commit. An empty one comes back as None.
        """
        self.begin_step(ctx.run_step)
        if name not in self._inputs and not self.is_replayed(ctx):
            self._inputs[name] = masked_record(await fetch(), self.masker)
        return self._inputs.get(name)

    async def applies(self, ctx: RunContext[Any], rule: str) -> bool:
        """Whether a rule applies to this step: always, unless an older release recorded it."""

        async def yes() -> bool:
            return True

        return bool(await self.input(ctx, rule, yes))

    def set_input(self, name: str, record: Record | bool) -> None:
        """Record this with the step's next response, in place of any earlier value."""
        self._inputs[name] = _masked(record, self.masker) if isinstance(record, dict) else record

    def has_input(self, name: str) -> bool:
        return name in self._inputs

    def replayed_input(self, name: str) -> Any:
        """The input that was recorded with the response that this step replays next, if any."""
        responses = sorted(self.unclaimed(self.current_step, "model"), key=lambda e: e.number)
        return responses[0].content()["inputs"].get(name) if responses else None

    def begin_step(self, step: int) -> None:
        if step != self.current_step:
            self.current_step = step
            response = self._unclaimed.get(step, {}).get("model:0")
            self._inputs = response.content()["inputs"] if response else {}
            # A hook may still hold the context of an old step, and use it for work of its own.
            old = self._taken.get(step - 2, ())
            if all(name.partition(":")[0] in _DONE_WITH_THEIR_STEP for name in old):
                self._taken.pop(step - 2, None)

    def is_replayed(self, ctx: RunContext[Any]) -> bool:
        """Whether this step's request was answered on an earlier attempt."""
        return 0 < self.answered_steps >= ctx.run_step

    def is_past(self, step: int) -> bool:
        """Whether an earlier attempt went on past this step."""
        return self.is_finished or step < self.answered_steps

    def unclaimed(self, step: int, kind: str) -> list[Entry]:
        """The entries of this step that have not been replayed yet."""
        return [entry for entry in self._unclaimed.get(step, {}).values() if entry.kind == kind]

    def recorded_calls(self, step: int, *, only_done: bool = False) -> set[str]:
        """The ids of the tool calls that were made at this step and have not been replayed."""
        entries = self.unclaimed(step, "tool")
        return {e.content()["id"] for e in entries if e.state == "done" or not only_done}

    async def log(self, kind: str, data: Mapping[str, object]) -> None:
        """Add an event to the run's log, which people read."""

    async def _save(self, entry: Entry) -> None:
        raise NotImplementedError


class MemoryFiles(Protocol):
    """Files in memory, whose changes are committed together with each record."""

    version: int

    def changes_since(self, version: int) -> tuple[int, dict[str, FileState]]: ...


class StoredJournal(Journal):
    """The journal of a durable run, as one attempt sees it while it holds the run's lease."""

    store: SqlStore

    def __init__(
        self,
        store: SqlStore,
        row: runs.RunRow,
        lease: str,
        entries: Iterable[Entry],
        masker: Masker,
        files: MemoryFiles | None,
        parent: "StoredJournal | None",
    ) -> None:
        super().__init__()
        self.store, self.lease, self.masker, self.parent = store, lease, masker, parent
        self.run_id, self.root_id, self.tenant = row.id, row.root, row.tenant
        self.is_finished = row.status == "done"
        self._files, self._files_version = files, files.version if files else 0
        # Runs that share files in memory keep one record of them, or one would restore stale ones.
        self._files_owner: StoredJournal = (
            parent._files_owner if parent and parent._files is files else self
        )
        self._given_files = files.changes_since(0)[1] if files and self._files_owner is self else {}
        self.space: str | None = None
        """The shared workspace that the run works in. Each record notes where its log ends."""
        self._failure: Exception | None = None
        self.recent: list[Entry] = []
        """The entries saved since the last request, to which the next request's record refers."""
        last = 0
        for entry in entries:
            self._unclaimed[entry.step][entry.key], last = entry, entry.number
            if entry.kind == "model":
                self.answered_steps = entry.step
        self._numbers = count(last + 1)

    @property
    def inside_work(self) -> bool:
        step = running_step.get()
        return step is not None and step.journal is self

    def step(self, at: int, name: str, secrets: Protection = "mask") -> StepHandle:
        if self.inside_work:
            return super().step(at, name)
        self.check()
        key = f"{name}:{self._taken[at][name]}"
        self._taken[at][name] += 1
        found = self._unclaimed.get(at, {}).pop(key, None)
        number = found.number if found else next(self._numbers)
        return StepHandle(self, at, key, number, found, secrets)

    def responses(self) -> int:
        """How many responses this step has had through the journal. Each poll of a job is one."""
        return self._taken[self.current_step]["model"]

    def preload(self, step: int, key: str, record: Record) -> None:
        """Have a record replayed as if an earlier attempt had made it. It is not stored."""
        self._unclaimed[step][key] = Entry(next(self._numbers), step, key, "done", pack(record))

    def skip_to(self, step: int) -> None:
        """Continue from the tool calls of this step, as if all before had been replayed."""
        for skipped in range(1, step + 1):
            self._unclaimed.pop(skipped, None)
        self.current_step = step

    async def log(self, kind: str, data: Mapping[str, object]) -> None:
        event = {"step": self.current_step, **masked(data, self.masker)}
        await self.write(lambda tx: runs.log(tx, self.run_id, kind, event))

    async def _save(self, entry: Entry) -> None:
        def save(tx: Transaction) -> None:
            journal.save(tx, self.run_id, entry)
            if self.space and entry.kind != "unanswered":
                workspace_copies.mark(tx, self.run_id, entry.step, self.space)

        await self.write(
            save,
            steps=entry.step if entry.kind == "model" else 0,
            is_small=len(entry.data) < _SMALL_BYTES,
        )
        if entry.state == "started":
            await self.store.flush()
        else:
            self.recent.append(entry)

    async def write(
        self, work: Callable[[Transaction], object], *, steps: int = 0, is_small: bool = False
    ) -> None:
        """Commit `work` together with the in-memory files, if this attempt still drives the run."""
        self.check()
        owner, files = self._files_owner, self._files

        def commit(tx: Transaction) -> int:
            runs.check_lease(tx, self.run_id, self.lease, steps=steps)
            work(tx)
            saved = owner._files_version
            if files is None or files.version == saved:
                return saved
            if owner is not self:
                runs.check_lease(tx, owner.run_id, owner.lease)
            tx.flush()  # takes the run's lock, so that an older state never overwrites a newer one
            version, changes = files.changes_since(saved)
            step, given = owner.current_step, owner._given_files
            journal.save_files(tx, owner.run_id, step, changes, given, owner.masker)
            return version

        has_files = files is not None and files.version != owner._files_version
        write = self.store.write_inline if is_small and not has_files else self.store.write
        try:
            owner._files_version = await write(commit)
        except StoreError as error:
            self._failure = StoreError(
                f"A step of run {self.run_id!r} could not be recorded, so the run stops. "
                f"Run it again to resume. {error}"
            )
            raise self._failure from error
        except RunDeposed as error:
            self._failure = error
            raise

    def check(self) -> None:
        """Raise an earlier failure to record, which a hook may have swallowed."""
        if self._failure is not None:
            raise self._failure

    def diverged(self) -> RunMismatch:
        return RunMismatch(
            f"The replay of run {self.run_id!r} took another course at step {self.current_step} "
            "than the run did. Resume it with the hooks, output type and run method that it had."
        )


@contextmanager
def effect_key(about: str) -> Iterator[str | None]:
    """A key for one effect of the recorded work in progress, the same if that work runs again."""
    step = running_step.get()
    if step is None:
        yield None
        return
    step.effects[about] = number = step.effects[about] + 1
    try:
        yield repr((step.journal.run_id, step.step, step.key, about, number))
    except Exception:
        if step.effects[about] == number:  # a try that failed must not shift the later keys
            step.effects[about] -= 1
        raise


def _masked(record: Record, masker: Masker) -> Record:
    """A response is masked before it is encoded, since its calls hold JSON as text."""
    responses = {
        name: JSON_CODEC.dump(ModelResponse, masked(value, masker))
        for name, value in record.items()
        if isinstance(value, ModelResponse)
    }
    return {**masked_record(record, masker), **responses}


async def _nothing() -> None:
    return None
