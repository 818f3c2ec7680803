"""The `CostTracking` capability."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import KW_ONLY, dataclass, field
from decimal import Decimal
from secrets import token_hex
from typing import Any, Literal

from opentelemetry.trace import get_current_span
from pydantic_ai import AgentRunResult, RunContext
from pydantic_ai.capabilities import (
    AbstractCapability,
    WrapRunHandler,
    WrapToolExecuteHandler,
)
from pydantic_ai.messages import ModelMessage
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters
from pydantic_ai.usage import RunUsage

from backstay.capabilities.cost.metered_model import MeteredModel, most_input, tokens_of
from backstay.capabilities.cost.prices import Amount, Price, PriceList
from backstay.core.codec import digest
from backstay.core.errors import BudgetExceeded, StoreError
from backstay.core.money import Spend, format_usd, parse_usd, to_usd
from backstay.core.names import check_name
from backstay.runtime import notes
from backstay.runtime.budget import Payer, Period
from backstay.runtime.history import appended
from backstay.runtime.provider import SideRequestFeature
from backstay.runtime.run import Feature, Run, activated
from backstay.runtime.side_requests import BUDGET
from backstay.store import SqlStore, ledger
from backstay.store.outages import patience
from backstay.store.store import ScratchStore, scratch_store
from backstay.workspace import Store

COST_ID = "backstay_cost"

_LITTLE_SHARE, _LITTLE_REQUESTS = Decimal("0.15"), Decimal("1.5")
_LIST_PRICES = PriceList({})


@dataclass
class CostTracking(Feature):
    """Counts tokens and USD, and keeps them within a budget.

    Args:
        budget_usd: A hard cap: for each run or, with `account`, for all of them together.
        account: A name that a tenant's runs share their spending under.
        period: Makes an account's budget one for each UTC "day" or "month".
        across_tenants: Makes the account one for all tenants, rather than one for each.
        store: Where the ledger is. By default the run's durable store, or else this process.
        prices: By model name, for models whose price is unknown or differs from the list price.
    """

    budget_usd: Amount | None = None
    _: KW_ONLY
    account: str | None = None
    period: Period | None = None
    across_tenants: bool = False
    store: SqlStore | str | os.PathLike[str] | None = None
    prices: Mapping[str, Price] = field(default_factory=dict)
    id: str | None = COST_ID

    backstay_stage = "budget"
    _runs = 0
    """The number of runs that share the budget, as in a batch. They get no notice to wrap up."""

    def __post_init__(self) -> None:
        if self.budget_usd is not None:
            self.budget_usd = parse_usd(self.budget_usd, "budget_usd")
        if self.account is not None:
            check_name(self.account, "account name")
        if self.period not in (None, "day", "month") or (self.period and not self.account):
            raise ValueError("period is 'day' or 'month', and needs an account.")
        if self.across_tenants and not self.account:
            raise ValueError("across_tenants needs an account.")
        if not all(isinstance(price, Price) for price in self.prices.values()):
            raise TypeError("prices maps model names to Price(input=..., output=...).")
        if not isinstance(self.store, SqlStore | None):
            self.store = Store(self.store)
        if self.account and self.id == COST_ID:  # holds beside a run's own cap, not in its place
            self.id = f"{COST_ID}_{digest([self.account, self.period, self.across_tenants])}"
        self._salt = token_hex(4)
        self._payers: dict[str, Payer] = {}
        self._outermost: dict[str, dict[str, Spend] | None] = {}

    @classmethod
    def from_spec(
        cls,
        budget_usd: Amount | None = None,
        *,
        account: str | None = None,
        period: Period | None = None,
        across_tenants: bool = False,
        store: str | None = None,
        prices: dict[str, dict[str, Amount]] | None = None,
    ) -> "CostTracking":
        declared = {model: Price(**price) for model, price in (prices or {}).items()}
        return cls(
            budget_usd,
            account=account,
            period=period,
            across_tenants=across_tenants,
            store=store,
            prices=declared,
        )

    @property
    def total_usd(self) -> Decimal | None:
        """What all runs of this instance cost, or None if a model's price was unknown."""
        return self.spend().usd

    def spend(self, run_id: str | None = None) -> Spend:
        """Tokens and USD of a run with its sub-agents, or of all runs of this instance."""
        return Spend.total(self.by_model(run_id).values())

    def by_model(self, run_id: str | None = None) -> dict[str, Spend]:
        if run_id is not None:
            # The scratch store evicts old runs. Their totals are kept here.
            return self._of_run(run_id, "model") or self._outermost.get(run_id) or {}
        found = defaultdict(list)
        for run, ended in list(self._outermost.items()):
            for model, spend in (self._of_run(run, "model") if ended is None else ended).items():
                found[model].append(spend)
        return {model: Spend.total(spends) for model, spends in found.items()}

    def by_request(self, run_id: str) -> list[Spend]:
        return list(self._of_run(run_id, "id").values())

    @classmethod
    def combine(cls, capabilities: Sequence[AbstractCapability[Any]]) -> AbstractCapability[Any]:
        raise ValueError("An agent takes one CostTracking for its runs, and one for each account.")

    def shared_by(self, runs: int) -> "CostTracking":
        self._runs = runs
        return self

    def copy_for_run(self, ctx: RunContext[Any]) -> "Meter":
        return Meter(self, id=self.id)

    def _of_run(self, run_id: str, by: Literal["id", "model"]) -> dict[str, Spend]:
        if (payer := self._payers.get(run_id)) is None:
            raise KeyError(f"This CostTracking has not seen a run with the id {run_id!r}.")
        return payer.store.read_sync(ledger.of_run, payer.run, payer.root, by)

    async def _open(self, ctx: RunContext[Any], parent: Payer | None, salt: str) -> Payer:
        own = Run.of(ctx)
        run = own.id
        store = self.store if isinstance(self.store, SqlStore) else own.journal.store
        if store is None:
            # This ledger serves the whole process, in which other agents may use the same run ids.
            store, run = scratch_store(), f"{salt}:{run}"
        budget = None if self.budget_usd is None else Decimal(self.budget_usd)
        tenant = parent.tenant if parent else own.tenant
        self._payers[str(ctx.run_id)] = payer = Payer(
            *(store, run, self.account, self.period, budget, parent, tenant, self.across_tenants),
            share=budget / self._runs if budget is not None and self._runs else None,
        )
        return payer


@dataclass
class Meter(SideRequestFeature):
    """`CostTracking` within one run. The first of a run's meters charges the payers of all."""

    tracking: CostTracking

    backstay_stage = "budget"
    checkpointed = ("_is_low",)

    def __post_init__(self) -> None:
        self.payer: Payer | None = None
        self._prices = PriceList(self.tracking.prices)
        self._history: list[ModelMessage] = []
        self._usage = RunUsage()
        self._parameters = ModelRequestParameters()  # of the latest request
        self._is_low = False
        self._tools_running = 0
        self._usage_before_tools: RunUsage | None = None

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if not (run := Run.of(ctx)).is_first(self):
            return await handler()
        outer = [meter for around in list(run.with_enclosing())[1:] for meter in around.all(Meter)]
        payer, prices = (outer[0].payer, outer[0]._prices.declared) if outer else (None, {})
        outermost: list[tuple[CostTracking, Payer]] = []
        for tracking in (meter.tracking for meter in run.all(Meter)):
            payer = await tracking._open(ctx, payer, self.tracking._salt)
            prices = {**prices, **tracking.prices}
            if isinstance(payer.store, ScratchStore):
                payer.store.pin(payer.root, self)
            if all(meter.tracking is not tracking for meter in outer):
                tracking._outermost[run.id] = None
                outermost.append((tracking, payer))
        assert payer is not None
        run.budget = self.payer = payer
        self._prices, self._usage = PriceList(prices), ctx.usage
        for meter in outer:
            if meter._usage is ctx.usage:
                meter._usage_before_tools = None  # this run's requests are metered here
        try:
            with (
                activated(run),
                patience(),
                self.side_layer(ctx, BUDGET, self._meter_side_request),
            ):
                return await handler()
        except BudgetExceeded as error:
            error.messages = list(self._history)
            raise
        finally:
            with suppress(StoreError):  # the run's own outcome is the one to report
                if run.is_traced:
                    await _trace_spend(payer)
                for tracking, own in outermost:
                    spent = await own.store.read_inline(ledger.of_run, own.run, own.root, "model")
                    tracking._outermost[run.id] = spent

    def get_wrapper_model(self, model: Model) -> Model | None:
        return MeteredModel(model, self.payer, self._prices) if self.payer else None

    def _meter_side_request(self, model: Model) -> Model:
        self._usage_before_tools = None  # or a sub-agent on `ctx.model` would be counted twice
        return self.get_wrapper_model(model) or model

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        """Tell the model when little is left, and when that is no longer so."""
        if not self.payer:
            return messages
        run = Run.of(ctx)
        told = await run.journal.input(ctx, "budget", lambda: self._notice(ctx, messages))
        if not told:
            return messages
        self._is_low = not self._is_low
        if not run.journal.is_replayed(ctx):
            run.trace("budget_low" if self._is_low else "budget_grown")
        return appended(messages, notes.note(told))

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._history = ctx.messages
        self._parameters = request_context.model_request_parameters
        return request_context

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, args: Any, handler: WrapToolExecuteHandler, **_: Any
    ) -> Any:
        """Count a sub-agent that has no meter, but was given this run's `usage`."""
        if self.payer and not self._tools_running:
            self._usage_before_tools = copy(ctx.usage)
        self._tools_running += 1
        try:
            return await handler(args)
        finally:
            self._tools_running -= 1
            before = None if self._tools_running else self._usage_before_tools
            if self.payer and before is not None and ctx.usage.total_tokens > before.total_tokens:
                used = ctx.usage - before
                async with self.payer.reserving("sub-agents", None, capped=False) as held:
                    await held.settle("sub-agents", used.cost or None, tokens_of(used))

    async def _notice(self, ctx: RunContext[Any], messages: list[ModelMessage]) -> str | None:
        standing = await self.payer.tightest(with_shared=False) if self.payer else None
        if standing is None:
            return "There is no budget any more. Go on with the task." if self._is_low else None
        left = to_usd(standing.left)
        # A request is sent only if its worst case fits, so that much can never be spent.
        needed = Decimal(0)
        if isinstance(ctx.model, Model):
            size = most_input(messages, self._parameters)
            if quote := self._prices.quote(ctx.model, size, {}):
                needed = quote.base
        little = _LITTLE_SHARE * to_usd(standing.cap) + _LITTLE_REQUESTS * needed
        if left < little and not self._is_low:
            return (
                f"Only {format_usd(left)} of the budget is left, enough for a few more steps. "
                "Wrap up now: finish what matters most, and say what remains to be done."
            )
        if self._is_low and left > 2 * little:
            return f"The budget has grown: {format_usd(left)} is left. Go on with the task."
        return None


def prices_of(ctx: RunContext[Any]) -> PriceList:
    """The list prices, with those that the run's `CostTracking` declares."""
    meters = (meter for run in Run.of(ctx).with_enclosing() for meter in run.all(Meter))
    return next((meter._prices for meter in meters), _LIST_PRICES)


async def _trace_spend(payer: Payer) -> None:
    """Put the run's spend on its span. The ledger includes sub-agents and earlier attempts."""
    spends = await payer.store.read(ledger.of_run, payer.run, payer.root, "model")
    amounts = {"spent_usd": Spend.total(spends.values()).usd}
    if tightest := await payer.tightest():
        amounts |= {"budget_usd": to_usd(tightest.cap), "budget_left_usd": to_usd(tightest.left)}
    known = {f"backstay.{name}": float(usd) for name, usd in amounts.items() if usd is not None}
    get_current_span().set_attributes(known)
