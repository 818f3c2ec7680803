"""Queries that list and summarise one tenant's runs, for the console."""

from collections.abc import Sequence
from dataclasses import dataclass

from backstay.core import limits
from backstay.core.codec import Damaged, unpack
from backstay.core.money import to_usd
from backstay.core.text import printable, well_formed
from backstay.store import checks, folders, leases, ledger, runs
from backstay.store.database import Transaction

_STATUS = "<status>"  # stands for `runs.status_sql`, which differs from moment to moment
_LISTED = f"""
    SELECT r.id, r.title, {_STATUS}, r.attempts, r.steps, r.created_at, r.updated_at,
        r.parent, r.parent_step, r.parent_call, b.amount, b.unpriced,
        CASE WHEN r.status <> 'done' THEN r.outcome END
    FROM backstay_runs r LEFT JOIN backstay_leases l ON l.id = r.lease
        LEFT JOIN backstay_balances b ON b.scope = '{ledger.run_scope("")}' || r.id
"""
_STALLED = f"""
    AND r.status IN ('failed', 'stopped', 'unverified', 'interrupted', 'running')
    AND {_STATUS} <> 'running' AND r.parent IS NULL AND NOT EXISTS
        (SELECT 1 FROM backstay_dismissals d WHERE d.run = r.id AND d.attempts = r.attempts)
"""


@dataclass(frozen=True)
class Listed:
    """`usd` includes sub-agents, and is None if it is not known."""

    id: str
    task: str
    status: runs.Status
    attempts: int
    steps: int
    created_at: float
    updated_at: float
    parent: str | None
    parent_step: int | None
    parent_call: str | None
    usd: float | None
    error: str | None
    check: checks.Check | None


@dataclass(frozen=True)
class Point:
    """A model request. `usd` is what the run had spent by its end."""

    request: int
    input_tokens: int
    cache_read_tokens: int
    usd: float


@dataclass(frozen=True)
class Budget:
    """The tightest cap on the latest request, which other runs may share."""

    usd: float
    spent_usd: float


def one(tx: Transaction, tenant: str, run_id: str) -> Listed | None:
    return next(iter(_listed(tx, "AND r.id = ?", tenant, run_id)), None)


def search(
    tx: Transaction,
    tenant: str,
    *,
    words: str = "",
    status: runs.Status | None = None,
    since: float | None = None,
    before: str | None = None,
    limit: int,
) -> list[Listed]:
    """Runs older than the run `before`, newest first. Sub-agents are found only by `words`."""
    conditions: list[tuple[str, Sequence[object]]] = [
        _mentions(word) for word in printable(words).split()[: limits.SEARCHED_WORDS]
    ] or [("r.parent IS NULL", [])]
    if status is not None:
        conditions.append((f"{_STATUS} = ?", [status]))
    if since is not None:
        conditions.append(("r.created_at >= ?", [since]))
    if before is not None:
        cursor = "(r.created_at, r.id) < (?, ?)"
        conditions.append((cursor, [runs.get(tx, before).created_at, before]))
    where = "".join(f"AND {condition} " for condition, _ in conditions)
    values = [value for _, given in conditions for value in given]
    return _listed(
        tx, f"{where} ORDER BY r.created_at DESC, r.id DESC LIMIT ?", tenant, *values, limit
    )


def children(tx: Transaction, tenant: str, run_id: str, steps: range) -> list[Listed]:
    """The runs that were started at these steps."""
    return _listed(
        tx,
        "AND r.id IN (SELECT id FROM backstay_runs WHERE parent = ? "
        "AND parent_step BETWEEN ? AND ? AND root = (SELECT root FROM backstay_runs WHERE id = ?)) "
        "ORDER BY r.created_at",
        *(tenant, run_id, steps.start, steps.stop - 1, run_id),
        by_id=True,
    )


def stalled(tx: Transaction, tenant: str, limit: int) -> list[Listed]:
    """Runs that ended early, and that nobody has dismissed since. The latest comes first."""
    return _listed(tx, f"{_STALLED} ORDER BY r.updated_at DESC LIMIT ?", tenant, limit)


def paused(tx: Transaction, tenant: str, limit: int) -> list[Listed]:
    """Runs that paused for people, and have not been run again since."""
    clauses = (
        "AND r.status = 'waiting' AND EXISTS (SELECT 1 FROM backstay_requests WHERE root = r.id) "
        "ORDER BY r.updated_at DESC LIMIT ?"
    )
    return _listed(tx, clauses, tenant, limit)


def staging(tx: Transaction, tenant: str, limit: int) -> list[Listed]:
    """Runs whose changes to a folder wait for review."""
    staged = folders.AWAITING_REVIEW
    clauses = f"AND r.id IN ({staged}) AND {_STATUS} <> 'running' ORDER BY r.updated_at LIMIT ?"
    return _listed(tx, clauses, tenant, limit, by_id=True)


def dismiss(tx: Transaction, run_id: str, *, by: str) -> None:
    """Take a run out of the inbox, until it is resumed and ends early again."""
    run = runs.lock(tx, run_id)
    if run.status in ("failed", "stopped", "unverified", "interrupted") and tx.changed(
        "INSERT INTO backstay_dismissals VALUES (?, ?) ON CONFLICT (run) DO UPDATE "
        "SET attempts = excluded.attempts WHERE backstay_dismissals.attempts <> excluded.attempts",
        *(run_id, run.attempts),
    ):
        runs.log(tx, run_id, "dismissed", {"step": run.steps, "by": by})


def usage(
    tx: Transaction, tenant: str, run_id: str, most: int
) -> tuple[list[Point], Budget | None]:
    """A sample of about `most` of the run's requests, the largest of each span, and its budget."""
    rows = tx.rows(
        "SELECT run, confirmed, input_tokens, cache_read_tokens, coalesce(amount, 0), cap, "
        "cap_spent FROM backstay_charges WHERE tenant = ? AND ? IN (root, run) "
        "AND root = (SELECT root FROM backstay_runs WHERE id = ?) ORDER BY at",
        *(tenant, run_id, run_id),
    )
    points: list[Point] = []
    budget, spent = None, 0
    for run, confirmed, sent, cached, amount, cap, cap_spent in rows:
        spent += amount
        if run == run_id and confirmed:
            points.append(Point(len(points) + 1, sent, cached, float(to_usd(spent))))
            budget = None if cap is None else (cap, cap_spent + amount - spent)
    stride = -(-len(points) // most) or 1
    kept = [
        max(points[at : at + stride], key=lambda point: point.input_tokens)
        for at in range(0, len(points), stride)
    ]
    if kept and kept[-1] is not points[-1]:
        kept.append(points[-1])
    return kept, budget and Budget(float(to_usd(budget[0])), float(to_usd(budget[1] + spent)))


def _mentions(word: str) -> tuple[str, list[str]]:
    # SQLite folds the case of ASCII only.
    forms = {word} if word.isascii() else {word, word.lower(), word.upper(), word.capitalize()}
    escaped = [form.replace("!", "!!").replace("%", "!%").replace("_", "!_") for form in forms]
    task = "coalesce((SELECT text FROM backstay_long_tasks WHERE run = r.id), r.title)"
    like = f"lower({task} || ' ' || r.id) LIKE lower(?) ESCAPE '!'"
    return f"({' OR '.join([like] * len(forms))})", [f"%{form}%" for form in escaped]


def _listed(tx: Transaction, clauses: str, *values: object, by_id: bool = False) -> list[Listed]:
    # Given a plain column, SQLite would go through all of a tenant's runs to find a few ids.
    tenant = "r.tenant || ''" if by_id else "r.tenant"
    sql, found = f"{_LISTED} WHERE {tenant} = ? {clauses}", []
    sql = sql.replace(_STATUS, runs.status_sql(leases.live(tx)))
    for *fields, amount, unpriced, outcome in tx.rows(sql, *values):
        usd = None if amount is None or unpriced else float(to_usd(amount))
        try:
            error = outcome and unpack(outcome).get("error")
        except Damaged as damage:  # one such run must not hide all the others
            error = str(damage)
        fields += [usd, error and well_formed(error), checks.latest(tx, fields[0])]
        found.append(Listed(*fields))
    return found
