"""`Batch`, which submits a run for each row, a few at a time, for a `Scheduler` to drive."""

import asyncio
import json
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import timedelta
from decimal import Decimal
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

from pydantic_ai import Agent, AgentRunResult, RunContext
from pydantic_ai.capabilities import BatchModelRequests
from pydantic_ai.exceptions import ModelNotFoundError, ModelQuotaExceededError
from pydantic_ai.models import Model, ModelRequestContext, infer_model
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from backstay.capabilities.cost import CostTracking, Price
from backstay.capabilities.cost.prices import Amount, PriceList
from backstay.capabilities.durable import Durable
from backstay.capabilities.durable.starts import Start, with_context
from backstay.core import limits
from backstay.core.codec import digest
from backstay.core.errors import BudgetExceeded, InvalidConfig, RunMismatch, UnpricedModel
from backstay.core.masking import Masker
from backstay.core.money import parse_usd
from backstay.core.names import check_name
from backstay.core.rejections import InvalidInput
from backstay.core.text import counted, one_line, well_formed
from backstay.runner.batch.inputs import InputTable, Row
from backstay.runner.batch.outputs import Line, OutputFile
from backstay.runner.batch.template import Template
from backstay.runner.drive import RunSpec, capabilities_in
from backstay.runner.notifier import Notifier, Target
from backstay.runner.scheduler import Scheduler
from backstay.runner.worker import AgentDriver, Capabilities, ForRun, check_deps, masker_of
from backstay.runtime import endings, fingerprints, model_errors, upstream
from backstay.runtime.drain import Drain
from backstay.runtime.run import Feature, Run
from backstay.runtime.secret_fields import masked_data
from backstay.store import SqlStore, batches, notifications
from backstay.store.batches import BatchInfo, RowInfo
from backstay.store.database import Transaction
from backstay.store.outages import patience
from backstay.workspace import Store

logger = logging.getLogger("backstay")

_PAGE = 100
_READ_BYTES = 65_536
_REST = 20  # after a report or a write, pause this many times as long as it took
_OTHER_AGENT = (
    "The agent's %s have changed. Batch %r keeps the results of %s from before that. "
    "To run all rows with the new ones, use a new id."
)


class _RowTask(NamedTuple):
    """What a row's run is given."""

    number: int
    prompt: str
    context: Row | None
    digest: str
    shown: Row
    """The row's cells, masked."""


@dataclass
class Batch:
    """Runs an agent once for each row. Running it again under its id goes on with what is left.

    Args:
        agent: Any agent. Each row is a durable run of it, named like `ID:7`.
        rows: The path of a CSV or JSON Lines file, or mappings.
        prompt: A text with `{column}` in it, or a function of the row.
        id: Names the batch.
        out: A file to keep a line for each row in: CSV if it is named so, or else JSON Lines.
        store: By default that of the agent's `Durable`, or else `Store()`.
        budget_usd: A hard cap on all rows together. Left out, the batch keeps the one it had.
        concurrency: How many rows run at once. Those that wait do not count.
        rate: The most requests to the model in a minute.
        batch_api: Send requests through the provider's batch API, at half the price.
        retry_failed: Go on with the rows that have failed, too.
        overwrite: Replace `out` even if it holds something that this batch did not write.
        model: In place of the agent's own.
        prices: As for `CostTracking`.
        deps: Makes a row's deps from its run, whose `context` is the row.
        capabilities: Added to each row's run.
        notify: URLs to tell once the batch has ended, or needs a person.
        on_progress: Called now and then with how the batch stands.
    """

    agent: Agent[Any, Any]
    rows: str | os.PathLike[str] | Iterable[Mapping[str, Any]]
    _: KW_ONLY
    prompt: str | Callable[[Row], str]
    id: str
    out: str | os.PathLike[str] | None = None
    store: SqlStore | str | os.PathLike[str] | None = None
    budget_usd: Amount | None = None
    concurrency: int | None = None
    rate: float | None = None
    batch_api: bool = False
    retry_failed: bool = False
    overwrite: bool = False
    model: Model | str | None = None
    prices: Mapping[str, Price] = field(default_factory=dict)
    deps: ForRun[Any] | None = None
    capabilities: Capabilities = ()
    notify: str | Iterable[str] = field(default=(), repr=False)
    on_progress: Callable[[BatchInfo], object] | None = None

    owner = ""
    """Set by the command, so that its user's workers deliver the notifications that are left."""
    deps_read_rows = True
    """Whether `deps` gets the row. If not, a run depends only on the cells in its prompt."""

    def __post_init__(self) -> None:
        if len(check_name(self.id, "batch id")) > limits.BATCH_ID_CHARS:
            raise InvalidInput(f"A batch id has at most {limits.BATCH_ID_CHARS} characters.")
        if self.rate is not None and not self.rate > 0:
            raise InvalidConfig(f"`rate` must be above 0, not {self.rate!r}.")
        if self.concurrency is not None and self.concurrency < 1:
            raise InvalidConfig(f"`concurrency` must be at least 1, not {self.concurrency!r}.")
        check_deps(self.deps)
        self._reading, self._writing = threading.Lock(), threading.Lock()
        engines = self._all(Durable)
        store = self.store or (engines[0].store if engines else None)
        self._store = store if isinstance(store, SqlStore) else Store(store)
        self._tenant = engines[0].tenant if engines else "default"
        self._masker = masker_of(self.agent, *self.capabilities)

    async def run(self) -> BatchInfo:
        """Go on until every row has ended or waits for a person, or until the budget is spent.

        The whole input is checked first, so a fault in it costs nothing.
        """
        model = self.model or self.agent.model
        if model is None:
            raise InvalidConfig("The agent has no model. Give it one, or give the batch `model`.")
        notifier = Notifier(self._store, Target.each(self.notify))
        # The input is copied, so that it may be a pipe, and may change while the batch runs.
        with tempfile.TemporaryFile() as self._task_file, patience():
            await asyncio.to_thread(self._begin, infer_model(model), notifier)
            try:
                halted_by = await self._drive()
            finally:
                await asyncio.to_thread(self._write_output)
        info = await self._store.write(batches.finish, self.id, self._tenant, halted_by)
        await notifier.finish()
        return replace(info, halted_by=halted_by)

    def results(self) -> Iterator[RowInfo]:
        """The rows that have begun, in order, from the store."""
        after = 0
        while page := self._store.read_sync(batches.rows, self.id, after=after, limit=_PAGE):
            yield from page
            after = page[-1].number

    # Before any row runs

    def _begin(self, model: Model, notifier: Notifier) -> None:
        store, is_batched = self._store, self.batch_api or bool(self._all(BatchModelRequests))
        if is_batched and model.batch_max_requests is None:
            raise InvalidConfig(f"pydantic-ai has no batch API for {model.model_id}.")
        self._concurrency = self.concurrency or (
            limits.BATCH_API_RUNS if is_batched else limits.BATCH_RUNS
        )
        self._setup = {
            "model": model.model_id,
            "batch_api": is_batched,
            "instructions": digest(upstream.fixed_instructions(self.agent)),
            "tools": digest(fingerprints.stable(_tools_of(self.agent))),
        }
        template = Template(self.prompt) if isinstance(self.prompt, str) else None
        table = InputTable(self.rows, template.score if template else lambda _: 0)
        self._output = self.out and OutputFile(self.out, table, overwrite=self.overwrite)
        size = self._copy_tasks(table, template)
        title = (
            one_line(self._masker.mask(str(self.prompt)), limits.TITLE_CHARS) if template else ""
        )
        has_changed = self._check_against_store(size, title)
        budget = None if self.budget_usd is None else parse_usd(self.budget_usd, "budget_usd")
        if budget is None and store.read_sync(batches.exists, self.id):
            budget = store.read_sync(batches.get, self.id, self._tenant).budget_usd
        self._driver = self._make_driver(model, budget, size)
        store.write_sync(
            batches.start,
            self.id,
            tenant=self._tenant,
            prompt=well_formed(title),
            setup=self._setup,
            size=size,
            budget=budget,
        )
        for task, row in zip(self._tasks(), self.results(), strict=False) if has_changed else ():
            if task.digest != row.digest:
                store.write_sync(self._submit, task)
        self._write_output()
        for target in notifier.targets.values():
            own = (self.owner, target.sealed()) if self.owner else ()
            store.write_sync(notifications.subscribe, batches.topic(self.id), target.id, *own)

    def _copy_tasks(self, table: InputTable, template: Template | None) -> int:
        number = 0
        with tempfile.TemporaryFile("w+") as rows:
            for number, row in enumerate(table, 1):
                try:
                    print(json.dumps(fingerprints.jsonable(_encodable(row))), file=rows)
                except (ValueError, RecursionError) as error:
                    raise InvalidInput(f"Row {number:,} is nested too deeply.") from error
            if not number:
                raise InvalidInput(f"{table.name} has no rows.")
            if template:
                template.bind(table.columns, table.repeated)
            fill: Any = template or self.prompt
            rows.seek(0)
            for number, row in enumerate(map(json.loads, rows), 1):
                prompt = well_formed(fill(row))
                context = row if self.deps and self.deps_read_rows else None
                given = digest([prompt, context, self._setup["model"]])
                shown = masked_data(row, self._masker)
                task = _RowTask(number, prompt, context, given, shown)
                self._task_file.write(f"{json.dumps(task)}\n".encode())
        return number

    def _check_against_store(self, size: int, title: str) -> bool:
        """Refuse changes to rows that are done or under way. Returns whether others changed."""
        store = self._store
        if (was := store.read_sync(batches.setup_of, self.id, self._tenant)) is None:
            return False
        info, has_changed = store.read_sync(batches.get, self.id, self._tenant), False
        if was["batch_api"] and not self._setup["batch_api"] and info.unconfirmed_usd:
            raise self._mismatch("has requests in the provider's batch API", "--batch-api")
        if (begun := store.read_sync(batches.begun, self.id)) > size:
            raise self._mismatch(f"has begun {begun:,} rows, and this input has {size:,}", "them")
        for task, row in zip(self._tasks(), self.results(), strict=False):
            if task.digest == row.digest:
                continue
            has_changed = True
            is_free = row.status == "pending" and not store.read_sync(batches.has_begun, row)
            if is_free or row.status in batches.FAILED:
                continue
            if was["model"] != self._setup["model"]:
                raise self._mismatch(f"has rows that {was['model']} worked on", "that model")
            if info.prompt != title:
                raise self._mismatch(f"began with the prompt {info.prompt!r}", "that prompt")
            raise self._changed_row(row)
        # Not refused, since other instructions are one way to mend the rows that failed.
        other = [it for it in ("instructions", "tools") if was.get(it) != self._setup[it]]
        if other and (done := info.counts["done"]):
            logger.warning(_OTHER_AGENT, " and ".join(other), self.id, counted(done, "row"))
        return has_changed

    def _changed_row(self, row: RowInfo) -> RunMismatch:
        return self._mismatch(f"ran row {row.number:,} with other text", "the same rows and prompt")

    def _mismatch(self, fact: str, needed: str) -> RunMismatch:
        return RunMismatch(f"Batch {self.id!r} {fact}. Go on with {needed}, or use a new id.")

    def _make_driver(self, model: Model, budget: Decimal | None, size: int) -> "_RowDriver":
        prices = {name: p for it in self._all(CostTracking) for name, p in it.prices.items()}
        if budget is not None and not PriceList({**prices, **self.prices}).quote(model, 0, {}):
            raise UnpricedModel(
                f"The price of {model.model_id} is not known, so a budget cannot be kept. Give it "
                "with --price IN,OUT, or in Python with `prices`."
            )
        cost = CostTracking(budget, account=batches.account(self.id), prices=self.prices)
        gate = _Gate(60 / self.rate if self.rate else 0)
        added = [*self.capabilities, _Gated(gate)]
        if self.batch_api and not self._all(BatchModelRequests):
            added.append(
                BatchModelRequests(
                    max_requests=self._concurrency,
                    max_wait=timedelta(seconds=limits.FILL_JOB_SECONDS),
                    poll_interval=timedelta(seconds=limits.FIRST_POLL_SECONDS),
                    max_poll_interval=timedelta(seconds=limits.LONGEST_POLL_SECONDS),
                )
            )

        def capabilities(_: object) -> Capabilities:
            # A `CostTracking` remembers its runs, so each row has one of its own.
            return [*added, replace(cost).shared_by(size)]

        return _RowDriver(self._store, self.agent, self.deps, capabilities, batch=self, gate=gate)

    # The rows

    async def _drive(self) -> str | None:
        """Run the rows. Returns why some were left for later, if they were."""
        store, gate, retry = self._store, self._driver.gate, self.retry_failed
        reporting = [asyncio.create_task(self._repeat(self._write_output, limits.OUTPUT_SECONDS))]
        if self.on_progress:
            reporting.append(asyncio.create_task(self._repeat(self._report, 0)))
        try:
            async with Scheduler(store, [self._driver], concurrency=self._concurrency) as scheduler:
                while True:
                    gate.error, after = None, 0
                    before = await store.read(batches.get, self.id, self._tenant)
                    while after := await store.write(
                        batches.resume, self.id, after, _PAGE, all_failed=retry
                    ):
                        pass
                    await self._feed(scheduler)
                    # Reservations that were in the way may have been settled for less since.
                    now, retry = await store.read(batches.get, self.id, self._tenant), False
                    if not isinstance(gate.error, BudgetExceeded) or now.usd == before.usd:
                        return gate.error and self._masker.mask(_explained(gate.error))
        finally:
            for task in reporting:
                task.cancel()

    async def _feed(self, scheduler: Scheduler) -> None:
        """Submit rows a few at a time, until all that are left have ended or wait for a person."""
        store, gate, most = self._store, self._driver.gate, self._concurrency + _PAGE // 5
        tasks = self._tasks(after=await store.read(batches.begun, self.id))
        while not gate.is_shut:
            busy, goes_on = await store.read(batches.outlook, self.id, most)
            if new := [] if gate.error else list(islice(tasks, min(most - busy, _PAGE))):
                await store.write(self._add, new)
                scheduler.nudge()
            elif not goes_on:
                return
            await asyncio.sleep(limits.WORKER_POLL_SECONDS)

    def _add(self, tx: Transaction, tasks: list[_RowTask]) -> None:
        batches.lock(tx, self.id)
        begun = batches.begun(tx, self.id)  # another process may have added some
        for task in tasks:
            if task.number > begun:
                self._submit(tx, task)

    def _submit(self, tx: Transaction, task: _RowTask) -> None:
        run_id = batches.new_run_id(tx, self.id, task.number)
        batches.set_row(tx, self.id, task.number, run_id, task.digest)
        start = Start(task.prompt, metadata=with_context(task.context))
        self._driver.submit(tx, run_id, start, self._tenant)

    def _tasks(self, after: int = 0) -> Iterator[_RowTask]:
        at = 0

        def read() -> list[bytes]:
            nonlocal at
            with self._reading:  # several readers share the file, each from a place of its own
                self._task_file.seek(at)
                lines, at = self._task_file.readlines(_READ_BYTES), self._task_file.tell()
            return lines

        for line in islice(chain.from_iterable(iter(read, [])), after, None):
            yield _RowTask(*json.loads(line))

    # What people see

    async def _repeat(self, work: Callable[[], None], seconds: float) -> None:
        rest = seconds
        while True:
            await asyncio.sleep(max(rest, seconds, limits.WORKER_POLL_SECONDS))
            began = time.monotonic()
            try:
                await asyncio.to_thread(work)
            except Exception as error:  # the rows matter more, and the last write raises it
                logger.warning("%s", error)
                seconds = 2 * seconds + 1
            rest = _REST * (time.monotonic() - began)

    def _report(self) -> None:
        assert self.on_progress is not None
        self.on_progress(self._store.read_sync(batches.get, self.id, self._tenant))

    def _write_output(self) -> None:
        if self._output:
            with self._writing:
                self._output.write(self._lines(), self._store, self.id)

    def _lines(self) -> Iterator[Line]:
        for task, row in zip(self._tasks(), chain(self.results(), repeat(None)), strict=False):
            if row and row.digest != task.digest:  # another process has another input
                raise self._changed_row(row)
            row = row or RowInfo(task.number)
            usd = None if row.usd is None else float(row.usd)
            said = {"status": row.status, "result": row.result, "error": row.error, "usd": usd}
            yield {"row": task.number, **said, "run": row.run, "input": task.shown}

    def _all(self, kind: Any) -> list[Any]:
        return capabilities_in(self.agent, self.capabilities, kind)


@dataclass
class _Gate:
    """What a batch's rows share: the pace of their requests, and an error that all would meet."""

    interval: float
    next_at: float = 0
    error: Exception | None = None
    halted: set[str] = field(default_factory=set)
    """The runs that have just met such an error."""

    @property
    def is_shut(self) -> bool:
        """Whether all rows must wait. After a spent budget they go on, to collect paid answers."""
        return self.error is not None and not isinstance(self.error, BudgetExceeded)


@dataclass
class _Gated(Feature):
    """Holds a row and its sub-agents to the gate's pace, and tells the gate of its error."""

    gate: _Gate

    backstay_stage = None

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if (gate := self.gate).interval and not Run.of(ctx).journal.is_replayed(ctx):
            at = max(gate.next_at, now := time.monotonic())
            gate.next_at = at + gate.interval
            await asyncio.sleep(at - now)
        return request_context

    async def on_run_error(
        self, ctx: RunContext[Any], *, error: BaseException
    ) -> AgentRunResult[Any]:
        is_shared = (
            isinstance(error, ModelNotFoundError | ModelQuotaExceededError)
            or (isinstance(error, BudgetExceeded) and error.account)
            or endings.of(error).cause == "key"
        )
        if is_shared and isinstance(error, Exception) and not Run.of(ctx).parent:
            self.gate.error = self.gate.error if self.gate.is_shut else error
            self.gate.halted.add(str(ctx.run_id))
        raise error


@dataclass
class _RowDriver(AgentDriver):
    """Drives the runs of a batch's rows."""

    _: KW_ONLY
    batch: Batch
    gate: _Gate

    def __post_init__(self) -> None:
        self.name = batches.driver(self.batch.id)

    @property
    def masker(self) -> Masker:
        return self.batch._masker

    async def accepts(self, run_id: str) -> bool:
        return not self.gate.is_shut

    async def spec(self, run_id: str, ticket: str | None) -> RunSpec:
        spec = await super().spec(run_id, ticket)
        if not str(spec.prompt).strip():
            raise InvalidInput("The row has nothing in the prompt's columns, so it was not sent.")
        return replace(spec, model=self.batch.model)

    async def drive(self, run_id: str, ticket: str, drain: Drain) -> str | None:
        reason = await super().drive(run_id, ticket, drain)
        if run_id not in self.gate.halted:
            return reason
        self.gate.halted.remove(run_id)
        return None  # the batch reports that error once, for all rows


def _tools_of(agent: Agent[Any, Any]) -> list[object]:
    """What is known of an agent's tools before it runs: functions, and other toolsets' kinds."""
    (functions, others), leaves = upstream.own_tools(agent), list[AbstractToolset[Any]]()
    for toolset in (functions, *others):
        toolset.apply(leaves.append)
    return [
        {
            name: [tool.description, tool.function_schema.json_schema]
            for name, tool in each.tools.items()
        }
        if isinstance(each, FunctionToolset)
        else [type(each).__name__, each.id]
        for each in leaves
    ]


def _explained(error: Exception) -> str:
    return str(error) if isinstance(error, BudgetExceeded) else model_errors.explain(error)


def _encodable(value: Any) -> Any:
    """Escape lone surrogates at any depth. JSON can spell them, but UTF-8 cannot."""
    if isinstance(value, dict):
        return {_encodable(name): _encodable(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_encodable, value))
    return well_formed(value) if isinstance(value, str) else value
