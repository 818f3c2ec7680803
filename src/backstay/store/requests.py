"""Requests for approval and questions. The first decision on each one stands."""

from dataclasses import replace
from typing import Any

from backstay.core.packing import pack, unpack
from backstay.core.requests import AlreadyDecided, Decision, Request, UnknownRequest, checked
from backstay.core.text import one_line
from backstay.store import events, runs
from backstay.store.database import Transaction

_SELECT = """
    SELECT q.id, q.run, q.root, q.step, q.kind, q.tool, q.args, q.created_at, q.expires_at,
        CASE WHEN q.verdict IS NULL AND q.expires_at <= {now} THEN 'expired' ELSE q.verdict END,
        q.decided_by, q.decided_at, q.details
    FROM backstay_requests q
"""
_OPEN = "verdict IS NULL AND (expires_at IS NULL OR expires_at > {now})"
_ORDER = " ORDER BY q.created_at, q.place"


def file(tx: Transaction, new: Request, place: int, expires_after: float | None) -> Request:
    """Make a request known, unless it is, and say how it stands."""
    if tx.execute(
        "INSERT INTO backstay_requests "
        "(id, run, root, step, place, kind, tool, args, created_at, expires_at) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, {now}, {now} + ?) ON CONFLICT (id) DO NOTHING",
        *(new.id, new.run_id, new.root_id, new.step, place, new.kind, new.tool, pack(new.args)),
        expires_after,
    ):
        _log(tx, new, "asked")
    return settled(tx, new.id)


def settled(tx: Transaction, request_id: str) -> Request:
    """The request, with its expiry made final: no answer that is on its way can now win."""
    if tx.execute(
        "UPDATE backstay_requests SET verdict = 'expired' "
        "WHERE id = ? AND verdict IS NULL AND expires_at <= {now}",
        request_id,
    ):
        _log(tx, get(tx, request_id), "expired")
    return get(tx, request_id)


def find(tx: Transaction, request_id: str) -> Request | None:
    row = tx.row(_SELECT + "WHERE q.id = ?", request_id) if request_id.isprintable() else None
    return None if row is None else _request(row)


def get(tx: Transaction, request_id: str) -> Request:
    if request := find(tx, request_id):
        return request
    raise UnknownRequest(f"There is no request {one_line(request_id, 60)!r}.")


def of_run(tx: Transaction, run_id: str) -> list[Request]:
    """All requests of a run and of its sub-agents, decided or not, oldest first."""
    runs.get(tx, run_id)
    rows = tx.rows(_SELECT + "WHERE q.run = ? OR q.root = ?" + _ORDER, run_id, run_id)
    return [_request(row) for row in rows]


def pending(
    tx: Transaction, run_id: str | None = None, *, tenant: str | None = None
) -> list[Request]:
    """What waits for an answer, oldest first: in one run and its sub-agents, or in all."""
    sql = f"{_SELECT} JOIN backstay_runs r ON r.id = q.root WHERE {_OPEN} AND r.status <> 'done'"
    values: list[str] = []
    if run_id is not None:
        runs.get(tx, run_id)
        sql, values = f"{sql} AND (q.run = ? OR q.root = ?)", [run_id, run_id]
    if tenant is not None:
        # An expression, so that SQLite starts from the few open requests, not from all the runs.
        sql, values = f"{sql} AND r.tenant || '' = ?", [*values, tenant]
    return [_request(row) for row in tx.rows(sql + _ORDER, *values)]


def decide(tx: Transaction, request_id: str, decision: Decision) -> Request:
    """Record the decision, unless another came first. Repeating one's own is harmless."""
    request = get(tx, request_id)
    decision = checked(request, decision)
    runs.lock(tx, request.run_id)  # in the order that the run's driver takes its locks
    is_first = tx.execute(
        "UPDATE backstay_requests SET verdict = ?, decided_by = ?, details = ?, decided_at = {now} "
        f"WHERE id = ? AND {_OPEN}",
        *(decision.verdict, decision.by, pack([decision.text, decision.args]), request_id),
    )
    request = get(tx, request_id)
    if is_first:
        is_edited = decision.args is not None
        text = decision.text or ("The arguments were edited." if is_edited else "")
        _log(tx, request, decision.verdict, by=decision.by, text=text, edited=is_edited)
    elif request.decision is None or replace(request.decision, at=None) != decision:
        raise AlreadyDecided(request)
    return request


def amend(tx: Transaction, request: Request, text: str) -> None:
    """Replace the text of a request's decision, here and in the log: it held a secret."""
    assert request.decision is not None
    details = pack([text, request.decision.args])
    tx.execute("UPDATE backstay_requests SET details = ? WHERE id = ?", details, request.id)
    stream = runs.stream(request.run_id)
    for event in events.read(tx, stream):
        if event.data.get("request") == request.id and "text" in event.data:
            events.amend(tx, stream, event.seq, {**event.data, "text": text})


def amend_edit(tx: Transaction, request: Request, args: object) -> None:
    assert request.decision is not None
    details = pack([request.decision.text, args])
    tx.execute("UPDATE backstay_requests SET details = ? WHERE id = ?", details, request.id)


def _log(tx: Transaction, request: Request, kind: str, **data: object) -> None:
    facts = {"step": request.step, "request": request.id, "tool": request.tool}
    runs.log(tx, request.run_id, kind, {**facts, **data})


def _request(row: tuple[Any, ...]) -> Request:
    id_, run, root, step, kind, tool, args, created_at, expires_at, verdict, by, at, details = row
    text, edited = ("", None) if details is None else unpack(details)
    decision = verdict and Decision(verdict, by or "", text, edited, at or expires_at)
    return Request(id_, run, root, step, kind, tool, unpack(args), created_at, expires_at, decision)
