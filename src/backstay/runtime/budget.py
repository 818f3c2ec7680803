"""Budgets: a request is charged to its run, to the enclosing runs, and to their accounts."""

import asyncio
import json
import random
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal

from backstay.core.errors import BudgetExceeded
from backstay.core.money import format_usd, to_units, to_usd
from backstay.store import SqlStore, fences, ledger
from backstay.store.ledger import Ask, Charge, Standing, Tokens

Period = Literal["day", "month"]


@dataclass(frozen=True)
class Payer:
    """A run or an account that requests are charged to. Its `parent` is charged too."""

    store: SqlStore
    run: str
    account: str | None
    period: Period | None
    budget: Decimal | None
    parent: "Payer | None"
    tenant: str
    across_tenants: bool
    share: Decimal | None = None
    """One run's part of the budget, if that is for a known number of runs, as in a batch."""

    def chain(self) -> Iterator["Payer"]:
        yield self
        if self.parent:
            yield from self.parent.chain()

    @property
    def is_capped(self) -> bool:
        return any(payer.budget is not None for payer in self.chain())

    @property
    def root(self) -> str:
        return self._by_store()[0][-1].run

    async def tightest(self, *, with_shared: bool = True) -> Standing | None:
        """The cap that has the least left. `with_shared` includes those that have a `share`."""
        day, found = _today(), []
        for payers in self._by_store():
            if caps := _caps([it for it in payers if with_shared or it.share is None], day):
                found += await payers[0].store.read_inline(ledger.standings, caps)
        return min(found, key=lambda standing: standing.left, default=None)

    @asynccontextmanager
    async def reserving(
        self, model: str, ask: Ask | None, *, capped: bool = True, what: str = ""
    ) -> AsyncIterator["Reservation"]:
        """Reserve in each ledger. Whatever is neither settled nor cancelled stays counted."""
        async with AsyncExitStack() as stack:
            reservation = Reservation(ask, what)
            await self._reserve(
                reservation, model, capped, lambda it: stack.enter_context(it.heartbeat.lease())
            )
            try:
                yield reservation
            finally:
                await reservation.abandon(None)

    async def holding(
        self, id_: str, model: str, ask: Ask | None, *, capped: bool = True, what: str = ""
    ) -> "Reservation":
        """A reservation that lasts until it is closed. The same id again gives the same one."""
        reservation = Reservation(ask, what, is_lasting=True)
        await self._reserve(reservation, model, capped, lambda _: id_)
        return reservation

    async def _reserve(
        self, reservation: "Reservation", model: str, capped: bool, id_in: Callable[[SqlStore], str]
    ) -> None:
        day = _today()
        try:
            for payers in self._by_store():
                store, caps = payers[0].store, _caps(payers, day) if capped else {}
                charge = Charge(
                    id=id_in(store),
                    run=payers[0].run,
                    root=payers[-1].run,
                    account=next((p.account for p in payers if p.account), None),
                    day=day,
                    model=model,
                    scopes=list({s for p in payers for s in p.scopes_on(day).values()}),
                    tenant=self.tenant,
                )
                await reservation.add(store, charge, caps)
        except BudgetExceeded:
            await reservation.cancel()
            raise

    def _by_store(self) -> list[list["Payer"]]:
        groups: dict[str, list[Payer]] = {}
        for payer in self.chain():
            groups.setdefault(payer.store.name, []).append(payer)
        return list(groups.values())

    def scopes_on(self, day: str) -> dict[str | None, str]:
        scopes: dict[str | None, str] = {"run": ledger.run_scope(self.run)}
        if self.account:
            tenant = None if self.across_tenants else self.tenant
            scopes |= ledger.account_scopes(tenant, self.account, day)
        return scopes


@dataclass
class Reservation:
    """Money held in the ledgers for one request, until it is settled, cancelled or abandoned."""

    ask: Ask | None
    what: str
    """The request in a person's words, for the error if the budget cannot pay for it."""
    is_lasting: bool = False
    units: int | None = None
    _open: list[tuple[SqlStore, Charge]] = field(default_factory=list)

    async def add(self, store: SqlStore, charge: Charge, caps: dict[str, int]) -> None:
        if self.is_lasting and (found := await store.read_inline(ledger.held, charge)):
            earlier, self.units = found
            self._open += [(store, earlier)] if earlier else []
            return
        while True:
            with suppress(ledger.Contended):
                got = await store.write_inline(ledger.reserve, charge, caps, self.ask)
                break
            await asyncio.sleep(random.uniform(0.02, 0.1))
        if isinstance(got, Standing):
            assert self.ask is not None
            held = await store.read(ledger.unconfirmed, got.scope)
            raise _exceeded(
                got, held, f"{self.what} could cost {format_usd(to_usd(self.ask.least))}"
            )
        self._open.append((store, charge))
        await store.flush()
        if self.ask is not None:
            self.ask, self.units = replace(self.ask, most=got), got

    async def settle(self, model: str, usd: Decimal | None, used: Tokens) -> None:
        await self._close(ledger.settle, model, None if usd is None else to_units(usd), used)

    async def cancel(self) -> None:
        await self._close(ledger.cancel)

    async def abandon(self, most: Decimal | None) -> None:
        await self._close(ledger.abandon, None if most is None else to_units(most))

    async def _close(self, how: Callable[..., None], *details: object) -> None:
        closing, self._open = self._open, []
        with fences.fenced(None):  # record the spend even if the run has lost its lease
            for store, charge in closing:
                await store.write_inline(how, charge, *details)


def _exceeded(standing: Standing, unconfirmed: int, reason: str) -> BudgetExceeded:
    spent, held, cap = map(to_usd, (standing.spent - unconfirmed, unconfirmed, standing.cap))
    is_shared = standing.scope.startswith("account:")
    account = json.loads(standing.scope.split(":", 2)[2])[1] if is_shared else None
    budget = format_usd(cap) + (f" for the account {account!r}" if is_shared else "")
    message = f"{format_usd(spent)} of the budget of {budget} is spent, and {reason}."
    if held:
        message += (
            f" Another {format_usd(held)} is unconfirmed: it is held for requests that never came "
            "back. If the provider did not bill them, free it with `backstay cost --release`."
        )
    return BudgetExceeded(message, spent, cap, account, held)


def _caps(payers: Sequence[Payer], day: str) -> dict[str, int]:
    caps: dict[str, int] = {}
    for payer in payers:
        if payer.budget is not None:
            scope = payer.scopes_on(day)[payer.period if payer.account else "run"]
            caps[scope] = min(to_units(payer.budget), caps.get(scope, to_units(payer.budget)))
    return caps


def _today() -> str:
    return datetime.now(UTC).date().isoformat()
