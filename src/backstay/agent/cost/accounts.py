"""Whom a request is charged to: its run, the runs around that one, and their accounts."""

import asyncio
import json
import random
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal

from backstay.core.errors import BudgetExceeded
from backstay.core.money import format_usd, to_units, to_usd
from backstay.store import Store, fences, ledger
from backstay.store.ledger import Charge, Standing, Tokens

Period = Literal["day", "month"]


@dataclass(frozen=True)
class Payer:
    store: Store
    run: str
    account: str | None
    period: Period | None
    budget: Decimal | None
    parent: "Payer | None"
    tenant: str
    across_tenants: bool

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

    async def tightest(self) -> Standing | None:
        """The cap that has the least left."""
        day, found = _today(), []
        for payers in self._by_store():
            if caps := _caps(payers, day):
                found += await payers[0].store.read(ledger.standings, caps)
        return min(found, key=lambda standing: standing.left, default=None)

    @asynccontextmanager
    async def reserving(
        self, model: str, most: Decimal | None, least: Decimal = Decimal(0), *, capped: bool = True
    ) -> AsyncIterator["Reservation"]:
        """Reserve in each ledger. Whatever is neither settled nor cancelled stays counted."""
        day = _today()
        reservation = Reservation(None if most is None else to_units(most))
        async with AsyncExitStack() as stack:
            try:
                for payers in self._by_store():
                    store, caps = payers[0].store, _caps(payers, day) if capped else {}
                    charge = Charge(
                        id=stack.enter_context(store.heartbeat.lease()),
                        run=payers[0].run,
                        root=payers[-1].run,
                        account=next((p.account for p in payers if p.account), None),
                        day=day,
                        model=model,
                        scopes=list({s for p in payers for s in p.scopes_on(day).values()}),
                        tenant=self.tenant,
                    )
                    await reservation.add(store, charge, caps, to_units(least))
            except BudgetExceeded:
                await reservation.cancel()
                raise
            try:
                yield reservation
            finally:
                await reservation.abandon()

    def _by_store(self) -> list[list["Payer"]]:
        groups: dict[str, list[Payer]] = {}
        for payer in self.chain():
            groups.setdefault(payer.store.name, []).append(payer)
        return list(groups.values())

    def scopes_on(self, day: str) -> dict[str | None, str]:
        scopes: dict[str | None, str] = {"run": ledger.run_scope(self.run)}
        if self.account:
            spans = {None: "", "month": day[:7], "day": day}
            name = json.dumps([None if self.across_tenants else self.tenant, self.account])
            scopes |= {period: f"account:{span}:{name}" for period, span in spans.items()}
        return scopes


@dataclass
class Reservation:
    units: int | None
    _open: list[tuple[Store, Charge]] = field(default_factory=list)

    async def add(self, store: Store, charge: Charge, caps: dict[str, int], least: int) -> None:
        while (got := await store.jot(ledger.reserve, charge, caps, self.units, least)) is None:
            await asyncio.sleep(random.uniform(0.02, 0.1))
        if isinstance(got, Standing):
            raise exceeded(got, f"the next request could cost {format_usd(to_usd(least))}")
        self._open.append((store, charge))
        await store.flush()
        if self.units is not None:
            self.units = got

    async def settle(self, model: str, usd: Decimal | None, used: Tokens) -> None:
        await self._close(ledger.settle, model, None if usd is None else to_units(usd), used)

    async def cancel(self) -> None:
        await self._close(ledger.cancel)

    async def abandon(self) -> None:
        await self._close(ledger.abandon)

    async def _close(self, how: Callable[..., None], *details: object) -> None:
        closing, self._open = self._open, []
        with fences.behind(None):  # what was spent is true, whoever drives the run by now
            for store, charge in closing:
                await store.jot(how, charge, *details)


def exceeded(standing: Standing, reason: str) -> BudgetExceeded:
    spent, cap = to_usd(standing.spent), to_usd(standing.cap)
    is_shared = standing.scope.startswith("account:")
    account = json.loads(standing.scope.split(":", 2)[2])[1] if is_shared else None
    budget = format_usd(cap) + (f" for the account {account!r}" if is_shared else "")
    message = f"{format_usd(spent)} of the budget of {budget} is spent, and {reason}."
    return BudgetExceeded(message, spent, cap, account)


def _caps(payers: Sequence[Payer], day: str) -> dict[str, int]:
    caps: dict[str, int] = {}
    for payer in payers:
        if payer.budget is not None:
            scope = payer.scopes_on(day)[payer.period if payer.account else "run"]
            caps[scope] = min(to_units(payer.budget), caps.get(scope, to_units(payer.budget)))
    return caps


def _today() -> str:
    return datetime.now(UTC).date().isoformat()
