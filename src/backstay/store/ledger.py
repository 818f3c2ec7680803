"""The ledger: a charge for each model request, reserved before it is sent and settled after.

A reservation counts as spent from the start. If its process dies, it simply stays.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from decimal import Decimal
from typing import Any, Literal

from backstay.core.money import Spend, to_usd
from backstay.store import leases
from backstay.store.database import Transaction

Grouping = Literal["run", "model", "day", "account"]

_SUMS = """
    count(*), count(*) - count(amount), coalesce(sum(amount), 0),
    coalesce(sum(amount * (1 - confirmed)), 0), sum(input_tokens), sum(output_tokens),
    sum(cache_read_tokens), sum(cache_write_tokens)
"""
_RESERVATION = "reservation:"


@dataclass(frozen=True)
class Charge:
    id: str
    run: str
    root: str
    """The outermost run that this one is part of."""
    account: str | None
    day: str
    model: str
    scopes: Sequence[str]
    """The balances that it counts towards."""
    tenant: str = "default"


@dataclass(frozen=True)
class Tokens:
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0


@dataclass(frozen=True)
class Standing:
    """A balance against its cap, in units."""

    scope: str
    cap: int
    spent: int
    reserved: int
    """For requests that are in flight."""

    @property
    def left(self) -> int:
        return self.cap - self.spent


def standings(tx: Transaction, caps: Mapping[str, int]) -> list[Standing]:
    reserved: Counter[str] = Counter()
    for subject in leases.subjects(tx) if caps else ():
        if subject.startswith(_RESERVATION):
            reserved.update(json.loads(subject.removeprefix(_RESERVATION)))
    return [
        Standing(scope, cap, _balance(tx, scope) - reserved[scope], reserved[scope])
        for scope, cap in caps.items()
    ]


def _balance(tx: Transaction, scope: str) -> int:
    return int(tx.value("SELECT amount FROM backstay_balances WHERE scope = ?", scope) or 0)


def run_usd(tx: Transaction, run: str) -> Decimal | None:
    """What a run has cost so far, or None if that is not known."""
    row = tx.row("SELECT amount, unpriced FROM backstay_balances WHERE scope = ?", run_scope(run))
    return to_usd(row[0]) if row and not row[1] else None


def reserve(
    tx: Transaction, charge: Charge, caps: Mapping[str, int], most: int | None, least: int = 0
) -> int | Standing | None:
    """Reserve `most`, or all that is left if that is `least` or more.

    Returns the amount; or the standing that cannot pay; or None, to try again once the
    reservations of others are settled.
    """
    budget: tuple[int | None, ...] = (None, None)
    if caps:
        _add(tx, charge.scopes, 0, 0)  # locks the balances
        found = standings(tx, caps)
        tightest = min(found, key=lambda standing: standing.left)
        assert most is not None
        if tightest.left < least:
            return tightest
        most, budget = min(most, tightest.left), (tightest.cap, tightest.spent)
        if any(standing.left - standing.reserved < most for standing in found):
            return None
        leases.grant(tx, charge.id, _RESERVATION + json.dumps(dict.fromkeys(charge.scopes, most)))
    _add(tx, charge.scopes, most or 0, most is None)
    tx.execute(
        "INSERT INTO backstay_charges VALUES (?, ?, ?, ?, {now}, ?, ?, 0, ?, 0, 0, 0, 0, ?, ?, ?)",
        *(charge.id, charge.run, charge.root, charge.account, charge.day, charge.model, most),
        *(charge.tenant, *budget),
    )
    return most or 0


def settle(tx: Transaction, charge: Charge, model: str, amount: int | None, used: Tokens) -> None:
    _close(tx, charge, amount or 0, amount is None)
    tx.execute(
        "UPDATE backstay_charges SET confirmed = 1, model = ?, amount = ?, input_tokens = ?, "
        "output_tokens = ?, cache_read_tokens = ?, cache_write_tokens = ? WHERE id = ?",
        *(model, amount, *astuple(used), charge.id),
    )


def cancel(tx: Transaction, charge: Charge) -> None:
    """The request was refused or never sent, so nothing is owed."""
    _close(tx, charge, 0, False)
    tx.execute("DELETE FROM backstay_charges WHERE id = ?", charge.id)


def abandon(tx: Transaction, charge: Charge) -> None:
    """The request may have been served. What was reserved stays counted."""
    leases.revoke(tx, charge.id)


def totals(
    tx: Transaction, by: Grouping, *, since: str = "", tenant: str | None = None
) -> dict[str, Spend]:
    column = "root" if by == "run" else by
    rows = tx.rows(
        f"SELECT {column}, {_SUMS} FROM backstay_charges "
        "WHERE day >= ? AND tenant = coalesce(?, tenant) "
        f"GROUP BY {column} ORDER BY max(at) DESC",
        since,
        tenant,
    )
    return {name: _spend(*sums) for name, *sums in rows}


def of_run(
    tx: Transaction, run: str, root: str, by: Literal["id", "model", "run"], *, since: str = ""
) -> dict[str, Spend]:
    """What a run spent. That of an outermost run includes all that ran inside it."""
    rows = tx.rows(
        f"SELECT {by}, {_SUMS} FROM backstay_charges WHERE root = ? AND ? IN (root, run) "
        f"AND day >= ? GROUP BY {by} ORDER BY min(at)",
        *(root, run, since),
    )
    return {name: _spend(*sums) for name, *sums in rows}


def run_scope(run: str) -> str:
    return f"run:{run}"


def _close(tx: Transaction, charge: Charge, amount: int, unpriced: bool) -> None:
    reserved = tx.value("SELECT amount FROM backstay_charges WHERE id = ?", charge.id)
    _add(tx, charge.scopes, amount - (reserved or 0), unpriced - (reserved is None))
    leases.revoke(tx, charge.id)


def _add(tx: Transaction, scopes: Sequence[str], amount: int, unpriced: int) -> None:
    for scope in sorted(scopes):  # always in one order, so that no two wait for each other
        tx.execute(
            "INSERT INTO backstay_balances VALUES (?, ?, ?) ON CONFLICT (scope) DO UPDATE SET "
            "amount = backstay_balances.amount + excluded.amount, "
            "unpriced = backstay_balances.unpriced + excluded.unpriced",
            *(scope, amount, int(unpriced)),
        )


def _spend(requests: int, unpriced: int, amount: Any, unconfirmed: Any, *tokens: Any) -> Spend:
    return Spend(
        requests, unpriced, to_usd(int(amount)), to_usd(int(unconfirmed)), *map(int, tokens)
    )
