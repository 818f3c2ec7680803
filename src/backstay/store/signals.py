"""Signals: events from outside. One ends every wait for its key, or is kept for the next wait."""

import json
from contextlib import suppress
from secrets import token_hex

from backstay.core import limits
from backstay.core.codec import digest
from backstay.core.names import check_name
from backstay.core.requests import AlreadyDecided, Decision, Request, as_json
from backstay.store import events, requests, sealed
from backstay.store.database import Transaction

_SEALED = "a signal's payload"


def send(
    tx: Transaction,
    key: str,
    payload: object,
    *,
    by: str,
    tenant: str = "default",
    signal_id: str | None = None,
) -> list[str]:
    """Send a signal, unless one with this id was sent before. Returns the runs that it wakes."""
    for name, kind in ((key, "signal's key"), (by, "sender's name"), (tenant, "tenant")):
        check_name(name, kind)
    signal_id = token_hex(8) if signal_id is None else check_name(signal_id, "signal's id")
    body = as_json({"payload": payload}, "payload")
    number = _lock(tx, tenant)
    if tx.row("SELECT 1 FROM backstay_signals WHERE tenant = ? AND id = ?", tenant, signal_id):
        return []
    ended = []
    for wait in requests.waiting_for(tx, key, tenant):
        with suppress(AlreadyDecided):  # it has just expired
            ended.append(requests.decide(tx, wait.id, Decision("answered", by, args=body)))
    kept = None if ended else json.dumps(body)
    if kept and sealed.FORMATS.spans(kept):  # it is not known yet whether its run masks secrets
        kept = sealed.enveloped(kept, _SEALED, sealed.FORMATS)
    tx.execute(
        "INSERT INTO backstay_signals VALUES (?, ?, ?, ?, ?, {now}, ?)",
        *(tenant, signal_id, number, digest(key), by, kept),
    )
    return list(dict.fromkeys(wait.root_id for wait in ended))


def receive(tx: Transaction, wait: Request, tenant: str) -> None:
    """End a new wait with the oldest signal that was kept for its key, if there is one."""
    _lock(tx, tenant)
    row = tx.row(
        "SELECT id, sent_by, payload FROM backstay_signals WHERE tenant = ? AND key_id = ? "
        "AND payload IS NOT NULL AND sent_at > {now} - ? ORDER BY number LIMIT 1",
        *(tenant, wait.key_id, limits.SIGNAL_DAYS * 86_400),
    )
    if row:
        signal_id, by, kept = row
        body = json.loads(sealed.from_envelope(kept, _SEALED, sealed.FORMATS))
        # The signal was there first, so it counts even if the wait's time is already up.
        tx.execute("UPDATE backstay_requests SET expires_at = NULL WHERE id = ?", wait.id)
        requests.decide(tx, wait.id, Decision("answered", by, args=body))
        using = "UPDATE backstay_signals SET payload = NULL WHERE tenant = ? AND id = ?"
        tx.execute(using, tenant, signal_id)


def drop_old(tx: Transaction) -> None:
    old = "DELETE FROM backstay_signals WHERE sent_at < {now} - ?"
    tx.execute(old, limits.SIGNAL_DAYS * 86_400)


def _lock(tx: Transaction, tenant: str) -> int:
    """Lock the tenant's signals, so that no wait misses one. Returns a sequence number."""
    events.advance(tx, f"signals:{tenant}")
    return events.last(tx, f"signals:{tenant}")
