"""The ledger: a charge for each model request, reserved before it is sent and settled after.

A reservation counts against the cap from the start. If its process dies it stays, unconfirmed,
until a person releases it. One for a request in a provider's batch has no lease. It outlives its
attempt, and counts as spent until a later one settles it.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Literal

from backstay.core import limits
from backstay.core.days import EVERY_DAY, Days
from backstay.core.money import Spend, to_usd
from backstay.store import leases, runs
from backstay.store.database import Transaction

Grouping = Literal["run", "model", "day", "account"]

JOB = "job:"
"""The prefix of a charge's id, if a durable run holds it for a request in a provider's batch."""

_SUMS = """
    count(*), count(*) - count(amount), coalesce(sum(amount), 0),
    coalesce(sum(amount * (1 - confirmed)), 0), sum(input_tokens), sum(output_tokens),
    sum(cache_read_tokens), sum(cache_write_tokens)
"""
_STANDING = f"""
    SELECT ?, NULL, amount, 0 FROM backstay_balances WHERE scope = ? UNION ALL
    SELECT ?, {leases.SUSPECT}, 0, sum((SELECT amount FROM backstay_charges WHERE id = l.id))
    FROM backstay_leases l WHERE replace(subject, ?, '') <> subject AND {leases.UNEXPIRED}
    GROUP BY 2
"""
_DRIFT_PERCENT = 5
"""How much of what was free others may take, between sizing a reservation and making it."""


class Contended(Exception):
    """Others have reserved too much for now. Nothing was done."""


@dataclass(frozen=True)
class Charge:
    id: str
    run: str
    root: str
    """The id of the top-level run."""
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
class Ask:
    """What a request asks to reserve, in units. Each amount includes its input."""

    input: int
    least: int
    enough: int
    """A lone request is granted this much if it is left. More comes only from a small share."""
    most: int


@dataclass(frozen=True)
class Standing:
    """A balance against its cap, in units."""

    scope: str
    cap: int
    spent: int
    """What is spent, including unconfirmed charges."""
    reserved: int
    """What is reserved for requests in flight."""

    @property
    def left(self) -> int:
        return self.cap - self.spent

    @property
    def free(self) -> int:
        return self.left - self.reserved


def standings(tx: Transaction, caps: Mapping[str, int]) -> list[Standing]:
    """Read the balances and reservations in one query, so that they agree without a lock."""
    values = (value for scope in caps for value in (scope, scope, scope, _line(scope)))
    rows = tx.rows(" UNION ALL ".join([_STANDING] * len(caps)), *values)
    dead = leases.dead(tx, (row[1] for row in rows))
    total, reserved = dict.fromkeys(caps, 0), dict.fromkeys(caps, 0)
    for scope, holder, balance, in_flight in rows:
        total[scope] += int(balance)
        reserved[scope] += 0 if holder in dead else int(in_flight or 0)
    return [Standing(s, cap, total[s] - reserved[s], reserved[s]) for s, cap in caps.items()]


def _line(scope: str) -> str:
    """A scope as a line of a reservation's lease subject. No such line is part of another."""
    return f"\n{json.dumps(scope)}"


def run_usd(tx: Transaction, run: str) -> Decimal | None:
    """What a run has cost so far, or None if that is not known."""
    row = tx.row("SELECT amount, unpriced FROM backstay_balances WHERE scope = ?", run_scope(run))
    return to_usd(row[0]) if row and not row[1] else None


def reserve(
    tx: Transaction, charge: Charge, caps: Mapping[str, int], ask: Ask | None
) -> int | Standing:
    """Reserve for a request. `ask` is None if its price is unknown.

    Returns the amount, or the standing that cannot pay. The amount is sized without a lock. The
    database checks it as it commits, so no balance stays locked across a round trip.

    Raises:
        Contended: Try again once the reservations of others are settled.
    """
    amount = ask.most if ask else None
    budget: tuple[int | None, ...] = (None, None)
    if found := caps and standings(tx, caps):
        tightest = min(found, key=lambda standing: standing.left)
        assert ask is not None
        if tightest.left < ask.least:
            return tightest
        share = min(map(_share_of, found))
        # Beside others, an answer gets half its usual room, since a kill would hold them all.
        usual = max(ask.least, (ask.input + ask.enough) // 2) if tightest.reserved else ask.enough
        amount = min(ask.most, max(usual, ask.input + share), tightest.left)
        if any(standing.free < amount for standing in found):
            raise Contended
        _add(tx, charge.scopes, amount)
        for each in found:
            drift = each.free * _DRIFT_PERCENT // 100
            most = min(each.cap, each.spent + each.reserved + drift + amount)
            fits = "(SELECT amount FROM backstay_balances WHERE scope = ?) <= ?"
            tx.require(Contended(), fits, each.scope, most)
        if not charge.id.startswith(JOB):
            leases.grant(tx, charge.id, "".join(map(_line, charge.scopes)))
        budget = tightest.cap, tightest.spent
    else:
        _add(tx, charge.scopes, amount)
    tx.execute(
        "INSERT INTO backstay_charges "
        "VALUES (?, ?, ?, ?, {now}, ?, ?, 0, ?, 0, 0, 0, 0, ?, ?, ?, ?)",
        *(charge.id, charge.run, charge.root, charge.account, charge.day, charge.model, amount),
        *(charge.tenant, *budget, json.dumps(charge.scopes)),
    )
    return amount or 0


def held(tx: Transaction, charge: Charge) -> tuple[Charge | None, int | None] | None:
    """The stored charge of this id (None if settled) and its amount, or None if there is none."""
    row = tx.row("SELECT scopes, amount FROM backstay_charges WHERE id = ?", charge.id)
    if row is None:
        return None
    return replace(charge, scopes=json.loads(row[0])) if row[0] else None, row[1]


def _share_of(standing: Standing) -> int:
    """What one answer may hold of a budget. A kill leaves all that is in flight unconfirmed."""
    percent = limits.CROWDED_ANSWER_PERCENT if standing.reserved else limits.ANSWER_PERCENT
    return standing.free * percent // 100


def settle(tx: Transaction, charge: Charge, model: str, amount: int | None, used: Tokens) -> None:
    _close(tx, charge, amount)
    tx.execute(
        "UPDATE backstay_charges SET confirmed = 1, scopes = NULL, model = ?, amount = ?, "
        "input_tokens = ?, output_tokens = ?, cache_read_tokens = ?, cache_write_tokens = ? "
        "WHERE id = ?",
        *(model, amount, used.input, used.output, used.cache_read, used.cache_write, charge.id),
    )


def cancel(tx: Transaction, charge: Charge) -> None:
    """The request was refused or never sent, so nothing is owed."""
    _close(tx, charge, 0)
    tx.execute("DELETE FROM backstay_charges WHERE id = ?", charge.id)


def abandon(tx: Transaction, charge: Charge, most: int | None) -> None:
    """Leave a charge unconfirmed, at `most` or less, as its request may have been served."""
    reserved = tx.value("SELECT amount FROM backstay_charges WHERE id = ?", charge.id)
    if most is not None and reserved is not None and most < reserved:
        _close(tx, charge, most)
        tx.execute("UPDATE backstay_charges SET amount = ? WHERE id = ?", most, charge.id)
    leases.revoke(tx, charge.id)


def unconfirmed(tx: Transaction, scope: str) -> int:
    """How much of a balance is held for requests that never came back."""
    return sum(amount for _, amount, scopes in _lost(tx, None) if scope in scopes)


def release(tx: Transaction, run: str | None) -> Decimal:
    """Count unconfirmed charges as not spent: those of a run's family, or all. Returns the USD."""
    root = run and tx.value("SELECT root FROM backstay_charges WHERE ? IN (root, run) LIMIT 1", run)
    if run is not None and root is None:
        runs.get(tx, run)  # raises if there is no such run
        return Decimal(0)
    released: Counter[str] = Counter()
    total = 0
    for charge, amount, scopes in _lost(tx, root):
        if tx.changed(
            "UPDATE backstay_charges SET confirmed = 1, scopes = NULL, amount = 0 "
            "WHERE id = ? AND confirmed = 0 AND amount = ?",
            *(charge, amount),
        ):
            released.update(dict.fromkeys(scopes, amount))
            total += amount
    for scope in sorted(released):
        _add(tx, [scope], -released[scope])
    return to_usd(total)


def _lost(tx: Transaction, root: str | None) -> list[tuple[str, int, list[str]]]:
    """The id, amount and scopes of each unconfirmed charge whose request is not in flight."""
    rows = tx.rows(
        "SELECT id, amount, scopes, run, root, tenant, account, day FROM backstay_charges "
        "WHERE confirmed = 0 AND amount > 0 AND root = coalesce(?, root) ORDER BY id",
        root,
    )
    return [
        (charge, amount, json.loads(scopes) if scopes else _scopes_from(tx, *facts))
        for charge, amount, scopes, *facts in rows
        if not (charge.startswith(JOB) or leases.last_seen(tx, charge))
    ]


def _scopes_from(
    tx: Transaction, run: str, root: str, tenant: str, account: str | None, day: str
) -> list[str]:
    """The scopes of a charge of format 1 or 2, which did not keep them."""
    scopes = {run_scope(run), run_scope(root)}
    if account:
        own = account_scopes(tenant, account, day)
        is_own = tx.value("SELECT amount FROM backstay_balances WHERE scope = ?", own[None])
        scopes.update((own if is_own else account_scopes(None, account, day)).values())
    return list(scopes)


def totals(
    tx: Transaction,
    by: Grouping,
    *,
    days: Days = EVERY_DAY,
    tenant: str | None = None,
    limit: int = 2**62,
) -> dict[str, Spend]:
    """What was spent on these days. Runs come dearest first, and the others latest first."""
    column = "root" if by == "run" else by
    dearest = "coalesce(sum(amount * confirmed), 0) DESC, " * (by == "run")
    rows = tx.rows(
        f"SELECT {column}, {_SUMS} FROM backstay_charges "
        "WHERE day BETWEEN ? AND ? AND tenant = coalesce(?, tenant) "
        f"GROUP BY {column} ORDER BY {dearest}max(at) DESC LIMIT ?",
        *(str(days.first), str(days.last), tenant, limit),
    )
    return {name: _spend(*sums) for name, *sums in rows}


def of_run(
    tx: Transaction,
    run: str,
    root: str,
    by: Literal["id", "model", "run"],
    *,
    days: Days = EVERY_DAY,
) -> dict[str, Spend]:
    """What a run spent. A top-level run's total includes its sub-agents."""
    rows = tx.rows(
        f"SELECT {by}, {_SUMS} FROM backstay_charges WHERE root = ? AND ? IN (root, run) "
        f"AND day BETWEEN ? AND ? GROUP BY {by} ORDER BY min(at)",
        *(root, run, str(days.first), str(days.last)),
    )
    return {name: _spend(*sums) for name, *sums in rows}


def run_scope(run: str) -> str:
    return f"run:{run}"


def account_scopes(tenant: str | None, account: str, day: str) -> dict[str | None, str]:
    """By period, the balances of an account. With no tenant it is that of all tenants."""
    spans = {None: "", "month": day[:7], "day": day}
    name = json.dumps([tenant, account])
    return {period: f"account:{span}:{name}" for period, span in spans.items()}


def _close(tx: Transaction, charge: Charge, amount: int | None) -> None:
    _add(tx, charge.scopes, amount, in_place_of=charge.id)
    leases.revoke(tx, charge.id)


def _add(
    tx: Transaction, scopes: Sequence[str], amount: int | None, *, in_place_of: str = ""
) -> None:
    """Add an amount to balances, less that of a charge. None counts as a request with no price."""
    tx.execute(
        "INSERT INTO backstay_balances SELECT column1, ? - old_amount, ? - old_unpriced FROM ("
        "SELECT coalesce(max(amount), 0) AS old_amount, count(*) - count(amount) AS old_unpriced "
        f"FROM backstay_charges WHERE id = ?) c, (VALUES {', '.join(['(?)'] * len(scopes))}) s "
        "ORDER BY column1 {bytewise} "  # always in one order, so that no two wait for each other
        "ON CONFLICT (scope) DO UPDATE SET amount = backstay_balances.amount + excluded.amount, "
        "unpriced = backstay_balances.unpriced + excluded.unpriced",
        *(amount or 0, int(amount is None), in_place_of, *scopes),
    )


def _spend(requests: int, unpriced: int, amount: Any, unconfirmed: Any, *tokens: Any) -> Spend:
    return Spend(
        requests, unpriced, to_usd(int(amount)), to_usd(int(unconfirmed)), *map(int, tokens)
    )
