"""`RunInfo`, the public view of a run."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any, get_args

from backstay.core.codec import unpack
from backstay.core.names import check_name, check_number
from backstay.core.rejections import InvalidInput
from backstay.core.requests import Request
from backstay.store import ledger, requests, runs
from backstay.store.database import Transaction
from backstay.store.schedule import AGENT


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """A run's status, cost and result. Times are Unix seconds. `Redact` masks its texts."""

    id: str
    status: runs.Status
    task: str
    agent: str | None
    """The name under which a `Worker` can drive it."""
    context: dict[str, Any]
    tenant: str
    parent: str | None
    steps: int
    attempts: int
    usd: Decimal | None
    """What it has cost or reserved, with its sub-agents. None if that is not known."""
    output: Any
    """The answer of a run that is done, as JSON data."""
    error: str | None
    """Why a run that is not done has ended, or what it waits for."""
    waits: list[Request]
    """What it waits for: people's answers, signals and times."""
    due_at: float | None
    """When a worker is to go on with it, unless an answer comes sooner."""
    created_at: float
    updated_at: float


def get(tx: Transaction, run_id: str) -> RunInfo:
    return _described(tx, runs.get(tx, run_id))


def search(
    tx: Transaction,
    *,
    status: runs.Status | None,
    agent: str | None,
    tenant: str | None,
    before: str | None,
    limit: int,
) -> list[RunInfo]:
    if status not in (None, *get_args(runs.Status)):
        raise InvalidInput(f"A status is one of {', '.join(get_args(runs.Status))}.")
    driver = None if agent is None else AGENT + check_name(agent, "agent's name")
    tenant = None if tenant is None else check_name(tenant, "tenant")
    check_number(limit, "limit")
    found = runs.recent(tx, limit, status=status, driver=driver, tenant=tenant, before=before)
    return [_described(tx, run) for run in found]


def _described(tx: Transaction, run: runs.RunRow) -> RunInfo:
    [(outcome, driver, due_at, context)] = tx.rows(
        "SELECT outcome, driver, due_at, context FROM backstay_runs r "
        "LEFT JOIN backstay_schedule s ON s.run = r.id "
        "LEFT JOIN backstay_starts b ON b.run = r.id WHERE r.id = ?",
        run.id,
    )
    outcome = unpack(outcome) if outcome else {}
    return RunInfo(
        id=run.id,
        status=run.status,
        task=runs.task_of(tx, run),
        agent=driver.removeprefix(AGENT) if driver and driver.startswith(AGENT) else None,
        context=unpack(context) if context else {},
        tenant=run.tenant,
        parent=run.parent,
        steps=run.steps,
        attempts=run.attempts,
        usd=ledger.run_usd(tx, run.id),
        output=outcome.get("output"),
        error=outcome.get("error"),
        waits=[] if run.status == "done" else requests.pending(tx, run.id, of_people=False),
        due_at=None if due_at is None or run.status == "running" else due_at or run.updated_at,
        created_at=run.created_at,
        updated_at=run.updated_at,
    )
