"""Batches: the run of each row, and the rows' progress.

A row's status, result and cost are those of its run. A row that has no run yet is pending.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, get_args

from backstay.core.codec import unpack
from backstay.core.errors import RunMismatch, UnknownRun
from backstay.core.money import format_usd, to_units, to_usd
from backstay.core.text import counted
from backstay.store import leases, ledger, notifications, runs, schedule
from backstay.store.database import Transaction, marks

Status = Literal[
    "done", "failed", "stopped", "unverified", "waiting", "parked", "running", "pending"
]
"""`waiting` is for a person or a signal. `parked` is for a time, a provider's job or an outage."""
FAILED: tuple[Status, ...] = ("failed", "stopped", "unverified")

_OUTSIDE = ("budget", "key", "price")  # causes that are no fault of a row's
_KNOWN_OUTPUTS = 20
_FOR_PEOPLE = """due_at > {now} AND EXISTS (SELECT 1 FROM backstay_requests q
    WHERE q.root = s.run AND q.verdict IS NULL AND q.kind <> 'sleep')"""
_ROWS = """backstay_batch_rows w JOIN backstay_runs r ON r.id = w.run
    JOIN backstay_schedule s ON s.run = w.run LEFT JOIN backstay_leases l ON l.id = r.lease"""


@dataclass(frozen=True, kw_only=True)
class BatchInfo:
    """A batch's progress and cost."""

    id: str
    tenant: str
    prompt: str
    rows: int
    counts: Mapping[Status, int]
    """How many rows have each status."""
    usd: Decimal | None
    """What it has cost, with what is unconfirmed. None if a model's price is unknown."""
    unconfirmed_usd: Decimal
    """What is reserved for requests that are under way, or that never came back."""
    budget_usd: Decimal | None
    created_at: float
    updated_at: float
    halted_by: str | None = None
    """From `Batch.run`: why rows were left for later, such as a budget that ran out."""

    @property
    def ended(self) -> int:
        """How many rows are done or have failed."""
        return self.counts["done"] + sum(self.counts[status] for status in FAILED)

    @property
    def status(self) -> Literal["done", "failed", "stopped", "waiting", "running"]:
        counts = self.counts
        if counts["done"] == self.rows:
            return "done"
        if counts["running"] or counts["parked"]:
            return "running"
        return "stopped" if counts["pending"] else "waiting" if counts["waiting"] else "failed"

    def summary(self) -> str:
        counts = ", ".join(f"{n:,} {status}" for status, n in self.counts.items() if n)
        spent = "Cost: " + format_usd(None if self.usd is None else self.usd - self.unconfirmed_usd)
        held = f" + {format_usd(self.unconfirmed_usd)} unconfirmed" * bool(self.unconfirmed_usd)
        return f"{counted(self.rows, 'row')}: {counts}. {spent}{held}."


@dataclass(frozen=True)
class RowInfo:
    """A row of a batch. The first has the number 1."""

    number: int
    status: Status = "pending"
    run: str | None = None
    result: Any = None
    error: str | None = None
    usd: Decimal | None = Decimal(0)
    digest: str = ""
    """A digest of the input that the row's run was given."""


def driver(batch_id: str) -> str:
    """The name of its rows' driver in the schedule."""
    return f"rows:{batch_id}"


def topic(batch_id: str) -> str:
    return f"batch:{batch_id}"


def account(batch_id: str) -> str:
    """The account that its rows share their budget under."""
    return f"batch {batch_id}"


def search(tx: Transaction, tenant: str, limit: int) -> list[BatchInfo]:
    """A tenant's newest batches."""
    finding = "SELECT id FROM backstay_batches WHERE tenant = ? ORDER BY began_at DESC LIMIT ?"
    return [get(tx, batch_id, tenant) for (batch_id,) in tx.rows(finding, tenant, limit)]


def get(tx: Transaction, batch_id: str, tenant: str) -> BatchInfo:
    found = tx.row(
        "SELECT prompt, size, budget, began_at, touched_at, amount, unpriced FROM backstay_batches "
        "LEFT JOIN backstay_balances ON scope = ? WHERE id = ? AND tenant = ?",
        *(_scope(tenant, batch_id), batch_id, tenant),
    )
    if found is None:
        raise UnknownRun(f"There is no batch {batch_id!r} in {tx.database.name}.")
    prompt, size, budget, began_at, touched_at, amount, unpriced = found
    counts: dict[Status, int] = dict.fromkeys(get_args(Status), 0)
    counting = f"SELECT {_status(tx)}, count(*) FROM {_ROWS} WHERE batch = ? GROUP BY 1"
    counts.update(tx.rows(counting, batch_id))
    counts["pending"] += size - sum(counts.values())
    unconfirmed = tx.value(
        "SELECT sum(amount) FROM backstay_batch_rows w JOIN backstay_charges c ON c.root = w.run "
        "WHERE batch = ? AND confirmed = 0",
        batch_id,
    )
    return BatchInfo(
        id=batch_id,
        tenant=tenant,
        prompt=prompt,
        rows=size,
        counts=counts,
        usd=None if unpriced else to_usd(amount or 0),
        unconfirmed_usd=to_usd(int(unconfirmed or 0)),
        budget_usd=None if budget is None else to_usd(budget),
        created_at=began_at,
        updated_at=touched_at,
    )


def rows(
    tx: Transaction, batch_id: str, *, after: int = 0, limit: int, only: Iterable[Status] = ()
) -> list[RowInfo]:
    """The rows that have runs, in order. `only=FAILED` gives those that ended without a result."""
    status, only = _status(tx), list(only)
    having = f"AND {status} IN ({marks(only)})" * bool(only)
    found = tx.rows(
        f"SELECT number, {status}, w.run, outcome, amount, unpriced, digest FROM {_ROWS} "
        f"LEFT JOIN backstay_balances ON scope = ? || w.run WHERE batch = ? AND number > ? "
        f"{having} ORDER BY number LIMIT ?",
        *(ledger.run_scope(""), batch_id, after, *only, limit),
    )
    return [
        RowInfo(
            *(number, status, run_id, said.get("output")),
            error=said.get("error") if status != "pending" else None,
            usd=None if unpriced else to_usd(amount or 0),
            digest=digest,
        )
        for number, status, run_id, outcome, amount, unpriced, digest in found
        for said in [unpack(outcome) if outcome else {}]
    ]


def exists(tx: Transaction, batch_id: str) -> bool:
    return bool(tx.row("SELECT 1 FROM backstay_batches WHERE id = ?", batch_id))


def of_run(tx: Transaction, run_id: str) -> str | None:
    """The batch that this run is a row of."""
    batch_id: str | None = tx.value("SELECT batch FROM backstay_batch_rows WHERE run = ?", run_id)
    return batch_id


def setup_of(tx: Transaction, batch_id: str, tenant: str) -> dict[str, Any] | None:
    """The setup that a batch was last started with. Raises `RunMismatch` for an unusable id."""
    found = tx.row("SELECT tenant, setup FROM backstay_batches WHERE id = ?", batch_id)
    if found and found[0] != tenant:
        raise RunMismatch(f"The batch id {batch_id!r} is taken by another tenant. Use a new one.")
    count = tx.value("SELECT count(*) FROM backstay_batch_rows WHERE batch = ?", batch_id)
    if count != begun(tx, batch_id) or (not count and runs.was_pruned(tx, run_id(batch_id, 1))):
        raise RunMismatch(f"Batch {batch_id!r} was pruned, so it cannot run again. Use a new id.")
    return dict(json.loads(found[1])) if found else None


def start(
    tx: Transaction,
    batch_id: str,
    *,
    tenant: str,
    prompt: str,
    setup: Mapping[str, object],
    size: int,
    budget: Decimal | None,
) -> None:
    """Create a batch, or bring it up to date. Without a budget it keeps the one that it had."""
    tx.execute(
        "INSERT INTO backstay_batches VALUES (?, ?, ?, ?, ?, ?, 0, '[]', '', {now}, {now}) "
        "ON CONFLICT (id) DO UPDATE SET prompt = excluded.prompt, setup = excluded.setup, "
        "size = excluded.size, budget = coalesce(excluded.budget, backstay_batches.budget), "
        "is_done = 0, touched_at = {now}",
        *(batch_id, tenant, prompt, json.dumps(setup), size),
        None if budget is None else to_units(budget),
    )


def lock(tx: Transaction, batch_id: str) -> None:
    tx.execute("UPDATE backstay_batches SET touched_at = {now} WHERE id = ?", batch_id)
    tx.flush()


def begun(tx: Transaction, batch_id: str) -> int:
    """How many rows have runs. They get them in order."""
    return tx.value("SELECT max(number) FROM backstay_batch_rows WHERE batch = ?", batch_id) or 0


def run_id(batch_id: str, number: int) -> str:
    return f"{batch_id}:{number}"


def new_run_id(tx: Transaction, batch_id: str, number: int) -> str:
    """An id for a row's next run. A row needs another if it was changed after it had failed."""
    first = id_ = run_id(batch_id, number)
    tries = 1
    while runs.is_taken(tx, id_):
        id_ = f"{first}.{(tries := tries + 1)}"
    return id_


def set_row(tx: Transaction, batch_id: str, number: int, run_id: str, digest: str) -> None:
    tx.execute(  # the run that it had, if any, must not go on
        "DELETE FROM backstay_schedule "
        "WHERE run = (SELECT run FROM backstay_batch_rows WHERE batch = ? AND number = ?)",
        *(batch_id, number),
    )
    tx.execute(
        "INSERT INTO backstay_batch_rows VALUES (?, ?, ?, ?) ON CONFLICT (batch, number) "
        "DO UPDATE SET run = excluded.run, digest = excluded.digest",
        *(batch_id, number, run_id, digest),
    )


def has_begun(tx: Transaction, row: RowInfo) -> bool:
    """Whether a row's run has had an answer from its model, or has submitted a request."""
    submitted = tx.row("SELECT 1 FROM backstay_submissions WHERE run = ?", row.run)
    return bool(submitted or runs.get(tx, str(row.run)).steps)


def outlook(tx: Transaction, batch_id: str, most: int) -> tuple[int, bool]:
    """The number of busy rows, up to `most`, and whether any row will go on without a person.

    A row is busy if it is running, is due, or waits for an outage to end.
    """
    due = "SELECT 1 FROM backstay_schedule s WHERE due_at IS NOT NULL AND driver = ?"
    busy = f"SELECT count(*) FROM ({due} AND (awaits IS NULL OR due_at <= {{now}}) LIMIT ?) b"
    count = tx.value(busy, driver(batch_id), most)
    return count, bool(count or tx.row(f"{due} AND NOT ({_FOR_PEOPLE}) LIMIT 1", driver(batch_id)))


def resume(tx: Transaction, batch_id: str, after: int, limit: int, *, all_failed: bool) -> int:
    """Resume the rows that ended through no fault of their own, or with `all_failed` any.

    A row that a person stopped stays stopped. This looks at `limit` rows after row `after`, and
    returns the number of the last, or 0 if there were none.
    """
    found = tx.rows(
        f"SELECT number, w.run, status, outcome FROM {_ROWS} WHERE batch = ? AND number > ? "
        "AND due_at IS NULL AND wakes_on <> 'nothing' AND status NOT IN ('done', 'waiting') "
        "ORDER BY number LIMIT ?",
        *(batch_id, after, limit),
    )
    for _, id_, status, outcome in found:
        if all_failed or status not in FAILED or unpack(outcome).get("cause") in _OUTSIDE:
            schedule.resume(tx, id_)
    return int(found[-1][0]) if found else 0


def outputs(tx: Transaction, batch_id: str) -> list[str]:
    """The digests of the output files that the batch has last written."""
    return list(json.loads(tx.value("SELECT written FROM backstay_batches WHERE id = ?", batch_id)))


def note_output(tx: Transaction, batch_id: str, digest: str) -> None:
    lock(tx, batch_id)
    written = json.dumps([digest, *outputs(tx, batch_id)][:_KNOWN_OUTPUTS])
    tx.execute("UPDATE backstay_batches SET written = ? WHERE id = ?", written, batch_id)


def finish(tx: Transaction, batch_id: str, tenant: str, halted_by: str | None) -> BatchInfo:
    """Notify people of the batch's result, unless its summary is the one that was last sent."""
    lock(tx, batch_id)
    info = get(tx, batch_id, tenant)
    message = "\n".join(filter(None, [info.summary(), halted_by]))
    if tx.changed(
        "UPDATE backstay_batches SET told = ? WHERE id = ? AND told <> ?",
        *(info.summary(), batch_id, info.summary()),
    ):
        usd = None if info.usd is None else float(info.usd)
        data = {"batch": batch_id, "tenant": tenant, "task": info.prompt, "usd": usd}
        details = {"message": message, "rows": info.rows, "counts": info.counts}
        kind = "stopped" if halted_by else info.status
        notifications.announce_batch(tx, topic(batch_id), kind, data | details)
    is_done = int(info.status == "done")
    tx.execute("UPDATE backstay_batches SET is_done = ? WHERE id = ?", is_done, batch_id)
    return info


def drop_pruned(tx: Transaction, seconds: float) -> None:
    """Remove the old batches that have no runs left."""
    for batch_id, tenant in tx.rows(
        "SELECT id, tenant FROM backstay_batches b WHERE touched_at < {now} - ? "
        "AND NOT EXISTS (SELECT 1 FROM backstay_batch_rows WHERE batch = b.id)",
        seconds,
    ):
        tx.execute("DELETE FROM backstay_batches WHERE id = ?", batch_id)
        tx.execute("DELETE FROM backstay_balances WHERE scope = ?", _scope(tenant, batch_id))
        tx.execute("DELETE FROM backstay_subscriptions WHERE topic = ?", topic(batch_id))
        tx.execute("DELETE FROM backstay_outbox WHERE run = ?", topic(batch_id))


def _scope(tenant: str, batch_id: str) -> str:
    return ledger.account_scopes(tenant, account(batch_id), "")[None]


def _status(tx: Transaction) -> str:
    return f"""CASE WHEN status = 'done' OR status = 'running' AND {leases.live(tx)} THEN status
        WHEN status = 'waiting' AND (due_at IS NULL OR {_FOR_PEOPLE}) THEN 'waiting'
        WHEN status = 'waiting' THEN 'parked'
        WHEN due_at IS NULL AND status IN {FAILED} THEN status ELSE 'pending' END"""
