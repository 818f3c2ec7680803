"""The console's queries: lists of one tenant's runs, its inbox, and the details of a run."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from backstay.core import limits
from backstay.core.codec import Damaged, unpack
from backstay.core.days import EVERY_DAY, Days
from backstay.core.money import Spend, to_usd
from backstay.core.requests import Request
from backstay.core.text import printable, well_formed
from backstay.store import checks, folder_log, journal, leases, ledger, notifications, runs, workers
from backstay.store.database import Transaction, marks

_STATUS = "<status>"  # stands for `runs.status_sql`, which differs from moment to moment
_BALANCE = f"LEFT JOIN backstay_balances b ON b.scope = '{ledger.run_scope('')}' || r.id"
# The part of that balance which the run and its sub-agents have only reserved.
_UNCONFIRMED = """(
    SELECT coalesce(sum(c.amount), 0) FROM backstay_charges c
    WHERE c.root = r.root AND c.confirmed = 0 AND (r.id = r.root OR c.run IN (
        WITH RECURSIVE inside(id) AS (SELECT r.id UNION ALL
            SELECT s.id FROM backstay_runs s JOIN inside ON s.parent = inside.id
            WHERE s.root = r.root)
        SELECT id FROM inside))
)"""
_SPENT = f"coalesce(b.amount, 0) - {_UNCONFIRMED}"
_ORDERS = {"newest": "r.created_at", "cost": _SPENT}
Order = Literal["newest", "cost"]
_LISTED = f"""
    SELECT r.id, r.title, {_STATUS}, r.attempts, r.steps, r.created_at, r.updated_at,
        r.parent, r.parent_step, r.parent_call, b.amount, b.unpriced, {_UNCONFIRMED},
        CASE WHEN r.status <> 'done' THEN r.outcome END
    FROM backstay_runs r LEFT JOIN backstay_leases l ON l.id = r.lease {_BALANCE}
"""
_PAGE = "LIMIT ? OFFSET ?"
_NO_BATCH_ROW = "NOT EXISTS (SELECT 1 FROM backstay_batch_rows WHERE run = r.id)"
_ENDED_EARLY = ("failed", "stopped", "unverified", "interrupted")
_STALLED = f"""
    AND r.status IN {(*_ENDED_EARLY, "running")}
    AND {_STATUS} <> 'running' AND r.parent IS NULL AND NOT EXISTS
        (SELECT 1 FROM backstay_dismissals d WHERE d.run = r.id AND d.attempts = r.attempts)
"""


@dataclass(frozen=True)
class Listed:
    """A run in a list. `usd` includes sub-agents but not unconfirmed charges. None is unknown."""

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
    unconfirmed_usd: float
    error: str | None
    check: checks.Check | None


@dataclass(frozen=True)
class StalledRows:
    """How many `rows` of a batch have ended early."""

    batch: str
    rows: int
    updated_at: float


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
    days: Days = EVERY_DAY,
    order: Order = "newest",
    before: str | None = None,
    limit: int,
) -> list[Listed]:
    """A page of runs, which begins after the run `before`. Only `words` can find sub-agents."""
    conditions: list[tuple[str, Sequence[object]]] = [
        _mentions(word) for word in printable(words).split()[: limits.SEARCHED_WORDS]
    ] or [("r.parent IS NULL", [])]
    if status is not None:
        conditions.append((f"{_STATUS} = ?", [status]))
    elif order == "newest" and not words.strip():  # one batch would bury all other runs
        conditions.append((_NO_BATCH_ROW, []))
    if days != EVERY_DAY:
        conditions.append(("r.created_at >= ? AND r.created_at < ?", days.seconds))
    key = _ORDERS[order]
    if before is not None:
        place = tx.value(f"SELECT {key} FROM backstay_runs r {_BALANCE} WHERE r.id = ?", before)
        conditions.append((f"({key}, r.id) < (?, ?)", [place, before]))
    where = "".join(f"AND {condition} " for condition, _ in conditions)
    values = [value for _, given in conditions for value in given]
    return _listed(tx, f"{where} ORDER BY {key} DESC, r.id DESC LIMIT ?", tenant, *values, limit)


def children(tx: Transaction, tenant: str, run_id: str, steps: range) -> list[Listed]:
    """The sub-agents that a run started at these steps."""
    return _listed(
        tx,
        "AND r.id IN (SELECT id FROM backstay_runs WHERE parent = ? "
        "AND parent_step BETWEEN ? AND ? AND root = (SELECT root FROM backstay_runs WHERE id = ?)) "
        "ORDER BY r.created_at",
        *(tenant, run_id, steps.start, steps.stop - 1, run_id),
        by_id=True,
    )


def stalled(tx: Transaction, tenant: str, limit: int, skip: int = 0) -> list[Listed]:
    """Runs that ended early, and that nobody has dismissed since. The latest comes first.

    The rows of batches are left out, since one batch could bury all the others.
    """
    clauses = f"{_STALLED} AND {_NO_BATCH_ROW} ORDER BY r.updated_at DESC, r.id {_PAGE}"
    return _listed(tx, clauses, tenant, limit, skip)


def stalled_rows(tx: Transaction, tenant: str, limit: int, skip: int = 0) -> list[StalledRows]:
    """For each batch, its rows that ended early and were not dismissed. The latest comes first."""
    rows = tx.rows(
        f"SELECT w.batch, count(*), max(r.updated_at) {_stalled_rows(tx)} AND r.tenant = ? "
        f"GROUP BY w.batch ORDER BY 3 DESC, 1 {_PAGE}",
        *(tenant, limit, skip),
    )
    return [StalledRows(*row) for row in rows]


def dismiss_rows(tx: Transaction, batch_id: str) -> None:
    tx.execute(
        f"INSERT INTO backstay_dismissals SELECT r.id, r.attempts {_stalled_rows(tx)} "
        "AND w.batch = ? ON CONFLICT (run) DO UPDATE SET attempts = excluded.attempts",
        batch_id,
    )


def _stalled_rows(tx: Transaction) -> str:
    return (
        "FROM backstay_runs r JOIN backstay_batch_rows w ON w.run = r.id "
        f"LEFT JOIN backstay_leases l ON l.id = r.lease WHERE 1 = 1 {_STALLED}"
    ).replace(_STATUS, runs.status_sql(leases.live(tx)))


def paused(tx: Transaction, tenant: str, limit: int) -> list[Listed]:
    """Runs that paused for people, and have not been run again since."""
    # One that an outage has parked is waiting too, but for no request.
    clauses = (
        "AND r.status = 'waiting' AND EXISTS (SELECT 1 FROM backstay_requests WHERE root = r.id) "
        "AND NOT EXISTS (SELECT 1 FROM backstay_schedule WHERE run = r.id AND awaits IS NULL) "
        "ORDER BY r.updated_at DESC LIMIT ?"
    )
    return _listed(tx, clauses, tenant, limit)


def stranded(tx: Transaction, tenant: str, limit: int, skip: int = 0) -> list[Listed]:
    """Submitted and parked runs for which no worker is alive."""
    topics = ["", *workers.served(tx)]
    clauses = (
        "AND r.id IN (SELECT run FROM backstay_schedule WHERE due_at IS NOT NULL "
        f"AND awaits IS NULL AND driver NOT IN ({marks(topics)}) "
        f"AND '{notifications.run_topic('')}' || run NOT IN ({marks(topics)})) "
        f"AND r.status IN ('new', 'waiting') AND {_NO_BATCH_ROW} "
        f"ORDER BY r.updated_at, r.id {_PAGE}"
    )
    return _listed(tx, clauses, tenant, *topics, *topics, limit, skip, by_id=True)


def staging(tx: Transaction, tenant: str, limit: int, skip: int = 0) -> list[Listed]:
    """Runs whose changes to a folder wait for review."""
    staged = folder_log.AWAITING_REVIEW
    clauses = f"AND r.id IN ({staged}) AND {_STATUS} <> 'running' ORDER BY r.updated_at {_PAGE}"
    return _listed(tx, clauses, tenant, limit, skip, by_id=True)


def dismiss(tx: Transaction, run_id: str, *, by: str) -> None:
    """Take a run out of the inbox, until it is resumed and ends early again."""
    run = runs.lock(tx, run_id)
    if run.status in _ENDED_EARLY and tx.changed(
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
        "cap_spent FROM backstay_charges WHERE tenant = ? AND root = ? ORDER BY at",
        *(tenant, (own := runs.get(tx, run_id)).root),
    )
    if own.parent is not None:
        inside = {run.id for run in runs.family(tx, run_id)}
        rows = [row for row in rows if row[0] in inside]
    points: list[Point] = []
    budget, spent, settled = None, 0, 0
    for run, confirmed, sent, cached, amount, cap, cap_spent in rows:
        spent, settled = spent + amount, settled + amount * confirmed
        if run == run_id and confirmed:
            points.append(Point(len(points) + 1, sent, cached, float(to_usd(settled))))
            budget = None if cap is None else (cap, cap_spent + amount - spent)
    stride = -(-len(points) // most) or 1
    kept = [
        max(points[at : at + stride], key=lambda point: point.input_tokens)
        for at in range(0, len(points), stride)
    ]
    if kept and kept[-1] is not points[-1]:
        kept.append(points[-1])
    return kept, budget and Budget(float(to_usd(budget[0])), float(to_usd(budget[1] + spent)))


def cost(tx: Transaction, run: runs.RunRow) -> Spend:
    """What a run and its sub-agents spent."""
    spent = ledger.of_run(tx, run.root, run.root, "run")
    inside = spent.keys() if run.parent is None else {it.id for it in runs.family(tx, run.id)}
    return Spend.total(spend for id, spend in spent.items() if id in inside)


def can_go_on(tx: Transaction, run: runs.RunRow) -> bool:
    """Whether a run may take another step. A sub-agent cannot, once its parent has gone past it."""
    if run.status == "done" or run.parent is None:
        return run.status != "done"
    parent = runs.get(tx, run.parent)
    return run.status == "running" or (
        parent.steps <= (run.parent_step or 0) and can_go_on(tx, parent)
    )


def branches(tx: Transaction, tenant: str, run_id: str, limit: int) -> list[Listed]:
    """The latest forks and follow-ups of a run."""
    clauses = "AND r.id IN (SELECT run FROM backstay_branches WHERE source = ?)"
    order = "ORDER BY r.created_at DESC LIMIT ?"
    return _listed(tx, f"{clauses} {order}", tenant, run_id, limit, by_id=True)


def folder(tx: Transaction, run: runs.RunRow) -> str | None:
    """The folder on disk that a run works in, if it has one.

    Once a worktree is accepted, that is the folder which took its changes.
    """
    launch = runs.detail(tx, run.root, "launch") or {}
    moved = "SELECT 1 FROM backstay_folder_log WHERE run = ? AND folder = ? LIMIT 1"
    if (origin := launch.get("origin")) and tx.row(moved, run.root, os.fsencode(origin)):
        return well_formed(origin)
    for entry in journal.at(tx, run.id, 0):
        ref = entry.kind == "workspace" and entry.content().get("value", {}).get("ref")
        if ref and ref["provider"] == "local":
            return well_formed(ref["id"])
    return well_formed(launch["folder"]) if launch else None


def preview(tx: Transaction, request: Request) -> dict[str, Any]:
    """What the run noted for the reviewer of a call: its tool's `parameters`, and any `diff`."""
    entries = journal.at(tx, request.run_id, request.step)
    return next((e.content() for e in entries if e.key == f"held:defaults:{request.id}:0"), {})


def images(tx: Transaction, run_id: str, step: int, call: str) -> list[tuple[str, str]]:
    """The media type and the URL-safe Base64 of each image in a call's result."""

    def inside(value: Any) -> Iterator[tuple[str, str]]:
        if isinstance(value, dict) and value.get("kind") == "binary":
            yield str(value.get("media_type")), str(value.get("data"))
        elif isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                yield from inside(item)

    records = (entry.content() for entry in journal.at(tx, run_id, step) if entry.kind == "tool")
    found = inside([record.get("value") for record in records if record["id"] == call])
    return [image for image in found if image[0].startswith("image/")]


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
    for *fields, amount, unpriced, held, outcome in tx.rows(sql, *values):
        usd = None if amount is None or unpriced else float(to_usd(amount - int(held)))
        try:
            error = outcome and unpack(outcome).get("error")
        except Damaged as damage:  # one such run must not hide all the others
            error = str(damage)
        fields += [usd, float(to_usd(int(held)))]
        fields += [error and well_formed(error), checks.latest(tx, fields[0])]
        found.append(Listed(*fields))
    return found
