"""What runs wait for: approvals, answers, signals and times. The first decision stands.

If the run masks secrets, its decisions are stored masked. What the person typed is kept beside
them, sealed with a public key that comes with the request.
"""

import time
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from backstay.core.codec import digest, pack, unpack, well_typed
from backstay.core.masking import NOTHING, Masker, combined
from backstay.core.requests import (
    FOR_PEOPLE,
    AlreadyDecided,
    Decision,
    Request,
    UnknownRequest,
    checked,
)
from backstay.core.text import one_line
from backstay.store import events, journal, notifications, runs, schedule, sealed, secret_digests
from backstay.store.database import Transaction

_SELECT = """
    SELECT q.id, q.run, q.root, q.step, q.kind, q.tool, q.args, q.created_at, q.expires_at,
        CASE WHEN q.verdict IS NULL AND q.expires_at <= {now} THEN 'expired' ELSE q.verdict END,
        q.decided_by, q.decided_at, q.details, q.key, q.key_id
    FROM backstay_requests q
"""
_OPEN = "verdict IS NULL AND (expires_at IS NULL OR expires_at > {now})"
_PENDING = f"JOIN backstay_runs r ON r.id = q.root WHERE {_OPEN} AND r.status <> 'done'"
# An expression, so that SQLite starts from the few open requests, not from all the runs.
_OF_TENANT = "AND r.tenant || '' = ?"
_ORDER = "ORDER BY q.created_at, q.place"

# For an answer from the process that asked, which knows all of the run's secrets.
_maskers: WeakValueDictionary[str, Masker] = WeakValueDictionary()


def create(tx: Transaction, new: Request, place: int, masker: Masker = NOTHING) -> bool:
    """Store a request, unless it exists. `masker` is the run's. Returns whether it is new."""
    if is_new := tx.changed(
        "INSERT INTO backstay_requests "
        "(id, run, root, step, place, kind, tool, args, created_at, expires_at, key, key_id) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, {now}, {now} + ?, ?, ?) ON CONFLICT (id) DO NOTHING",
        *(new.id, new.run_id, new.root_id, new.step, place, new.kind, new.tool),
        pack([new.args, new.defaults] if new.defaults else new.args),
        new.expires_at and new.expires_at - time.time(),  # on the database's clock
        *(new.key, new.key_id),
    ):
        _log(tx, new, "asked" if new.is_for_people else "waits")
    request = get(tx, new.id) if is_new else settled(tx, new.id)
    _maskers.pop(request.id, None)
    if masker is NOTHING:
        return bool(is_new)
    public = sealed.public_key(masker.private_key())
    tx.execute("UPDATE backstay_requests SET public_key = ? WHERE id = ?", public, request.id)
    if request.decision is None:
        _maskers[request.id] = masker
    else:
        _mask_late(tx, request, request.decision, masker)
    return bool(is_new)


def settled(tx: Transaction, request_id: str) -> Request:
    """The request, with its expiry made final: no answer that is on its way can now win."""
    if tx.changed(
        "UPDATE backstay_requests SET verdict = 'expired' "
        "WHERE id = ? AND verdict IS NULL AND expires_at <= {now}",
        request_id,
    ):
        request = get(tx, request_id)
        _log(tx, request, "expired" if request.is_for_people else "woke")
    return get(tx, request_id)


def find(tx: Transaction, request_id: str) -> Request | None:
    found = _select(tx, "WHERE q.id = ?", request_id) if request_id.isprintable() else []
    return found[0] if found else None


def get(tx: Transaction, request_id: str) -> Request:
    if request := find(tx, request_id):
        return request
    raise UnknownRequest(f"There is no request {one_line(request_id, 60)!r}.")


def of_run(tx: Transaction, run_id: str) -> list[Request]:
    """All requests of a run and of its sub-agents, decided or not, oldest first."""
    runs.get(tx, run_id)
    return _select(tx, f"WHERE q.run = ? OR q.root = ? {_ORDER}", run_id, run_id)


def pending(
    tx: Transaction, run_id: str | None = None, *, tenant: str | None = None, of_people: bool = True
) -> list[Request]:
    """What waits for an answer, oldest first: in one run and its sub-agents, or in all.

    With `of_people=False`, waits for signals and times are listed too.
    """
    sql = _PENDING + f" AND q.kind IN {FOR_PEOPLE}" * of_people
    values: list[str] = []
    if run_id is not None:
        runs.get(tx, run_id)
        sql, values = f"{sql} AND (q.run = ? OR q.root = ?)", [run_id, run_id]
    if tenant is not None:
        sql, values = f"{sql} {_OF_TENANT}", [*values, tenant]
    return _select(tx, f"{sql} {_ORDER}", *values)


def waiting_for(tx: Transaction, key: str, tenant: str) -> list[Request]:
    """The open waits for a signal with this key."""
    return _select(tx, f"{_PENDING} AND key_id = ? {_OF_TENANT} {_ORDER}", digest(key), tenant)


def open_beside(tx: Transaction, run_id: str) -> list[Request]:
    """The requests of the other waiting runs in this run's conversation."""
    joins = (
        "JOIN backstay_runs r ON r.id = q.run JOIN backstay_runs own "
        "ON own.conversation = r.conversation AND own.tenant = r.tenant AND own.id <> r.id"
    )
    return _select(tx, f"{joins} WHERE own.id = ? AND r.status = 'waiting'", run_id)


def hand_over(tx: Transaction, run_id: str, *, to: str) -> None:
    """Mark a waiting run as done, since run `to` makes its calls. A resume would repeat them."""
    if _end_waiting(tx, runs.lock(tx, run_id), "done", {"output": f"Continued as run {to}."}):
        schedule.withdraw(tx, run_id)
        read = max(journal.delivered(journal.load(tx, run_id)), default=0)
        for message in events.of_kind(tx, runs.stream(run_id), "message", after=read):
            runs.log(tx, to, "message", {**message.data, "step": 0})


def stop_waiting(tx: Transaction, run_id: str, *, by: str) -> None:
    """Stop a top-level run that waits. What it asked is denied, so that nobody answers in vain."""
    run = runs.lock(tx, run_id)
    if run.status not in ("waiting", "stopped") or run.parent is not None:
        return
    for request in pending(tx, run_id):
        decide(tx, request.id, Decision("denied", by, "The run was stopped."))
    outcome = {"error": f"{by} stopped the run."}
    for each in runs.family(tx, run_id):
        _end_waiting(tx, each, "stopped", outcome)
    if run.status == "waiting":
        notifications.announce(tx, run_id, "stopped", outcome)


def _end_waiting(
    tx: Transaction, run: runs.RunRow, status: runs.Status, outcome: dict[str, str]
) -> bool:
    """Give a waiting run its final status. False if it was not waiting."""
    was_waiting = tx.changed(
        "UPDATE backstay_runs SET status = ?, outcome = ?, updated_at = {now} "
        "WHERE id = ? AND status = 'waiting'",
        *(status, pack(outcome), run.id),
    )
    if was_waiting:
        runs.log(tx, run.id, status, {"step": run.steps, "error": outcome.get("error")})
    return bool(was_waiting)


def decide(
    tx: Transaction, request_id: str, decision: Decision, masker: Masker = sealed.FORMATS
) -> Request:
    """Record the decision, unless another came first. Repeating one's own is harmless."""
    request = get(tx, request_id)
    decision = checked(request, decision)
    runs.lock(tx, request.run_id)  # in the order that the run's driver takes its locks
    of_run = _maskers.get(request_id) or secret_digests.masker_for(tx, request.root_id)
    masker = combined(of_run, masker)
    decision, exact = _masked(tx, request_id, decision, masker)
    is_first = tx.changed(
        "UPDATE backstay_requests SET verdict = ?, decided_by = ?, details = ?, exact = ?, "
        f"decided_at = {{now}} WHERE id = ? AND {_OPEN}",
        *(decision.verdict, decision.by, _details(decision), exact, request_id),
    )
    request = get(tx, request_id)
    if is_first:
        is_signal = request.kind == "signal" and decision.verdict == "answered"
        is_edited = decision.args is not None and not is_signal
        text = decision.text or ("The arguments were edited." if is_edited else "")
        kind = "signalled" if is_signal else decision.verdict
        _log(tx, request, kind, by=decision.by, text=text, edited=is_edited)
        schedule.wake(tx, request.root_id)
    elif request.decision is None or replace(request.decision, at=None) != decision:
        raise AlreadyDecided(request)
    return request


def remove(tx: Transaction, request_id: str) -> None:
    tx.execute("DELETE FROM backstay_requests WHERE id = ?", request_id)


def as_typed(tx: Transaction, request_id: str, masker: Masker) -> Request:
    """The request with its decision unmasked, for the run that asked."""
    request = get(tx, request_id)
    exact = tx.value("SELECT exact FROM backstay_requests WHERE id = ?", request_id)
    if exact is None or request.decision is None:
        return request
    # A fork's copy of an external event is sealed under the original's id, which is its key.
    for name in filter(None, (request_id, request.key)):
        if details := sealed.received(masker.private_key(), name, bytes(exact)):
            text, args = unpack(details)
            return replace(request, decision=replace(request.decision, text=text, args=args))
    if request.decision.args is not None:
        raise sealed.wrong_key("a signal's payload" if request.key else "a reviewer's edit")
    return request  # a text is for the model, which does without the secret


def _masked(
    tx: Transaction, request_id: str, decision: Decision, masker: Masker
) -> tuple[Decision, bytes | None]:
    """The decision as the store may show it, and the exact one, sealed, if that differs."""
    public = tx.value("SELECT public_key FROM backstay_requests WHERE id = ?", request_id)
    if public is None:
        return decision, None
    safe = replace(decision, text=masker.mask(decision.text), args=masker.mask_json(decision.args))
    if safe == decision:
        return decision, None
    return safe, sealed.seal_for(bytes(public), request_id, _details(decision))


def _mask_late(tx: Transaction, request: Request, decision: Decision, masker: Masker) -> None:
    """Mask a decision again: whoever answered may not have known all of the run's secrets."""
    safe, exact = _masked(tx, request.id, decision, masker)
    if exact is None:
        return
    tx.execute(
        "UPDATE backstay_requests SET details = ?, exact = COALESCE(exact, ?) WHERE id = ?",
        *(_details(safe), exact, request.id),
    )
    stream = runs.stream(request.run_id)
    for event in events.read(tx, stream):
        if event.data.get("request") == request.id and event.data.get("text") == decision.text:
            events.amend(tx, stream, event.seq, {**event.data, "text": safe.text})


def _details(decision: Decision) -> bytes:
    return pack([decision.text, decision.args])


def _log(tx: Transaction, request: Request, kind: str, **data: object) -> None:
    facts = {"step": request.step, "request": request.id, "tool": request.tool}
    runs.log(tx, request.run_id, kind, {**facts, **data})


def _select(tx: Transaction, clauses: str, *values: object) -> list[Request]:
    return list(map(_request, tx.rows(_SELECT + clauses, *values)))


def _request(row: tuple[Any, ...]) -> Request:
    *head, args, created_at, expires_at, verdict, by, at, details, key, key_id = row
    text, edited = ("", None) if details is None else unpack(details)
    decision = verdict and Decision(verdict, by or "", text, edited, at or expires_at)
    args, defaults = call if isinstance(call := unpack(args), list) else (call, {})
    fields: list[Any] = [*head, args, created_at, expires_at, decision, defaults, key, key_id]
    return well_typed(Request(*fields))
