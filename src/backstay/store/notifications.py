"""Notifications of what became of runs, and the outbox that holds them until they are delivered.

A notification is written in the same commit as the change that it reports. It goes to the tenant's
event stream, and to the outbox once for each target that has subscribed to the run or its driver.
The store names a target only by a digest, since its URL is a secret.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from secrets import token_hex
from typing import Any

from backstay.core import limits
from backstay.core.codec import pack, unpack
from backstay.core.money import to_usd
from backstay.core.text import one_line, well_formed
from backstay.store import events, ledger, runs
from backstay.store.database import Transaction, marks


@dataclass(frozen=True)
class Delivery:
    """A notification on its way to one target."""

    id: str
    target: str
    sealed_target: bytes | None
    kind: str
    data: dict[str, Any]
    created_at: float
    tries: int


def run_topic(run_id: str) -> str:
    """The topic of one run. The other topics are the names of drivers."""
    return runs.stream(run_id)


def subscribe(
    tx: Transaction, topic: str, target: str, owner: str | None = None, sealed: bytes | None = None
) -> None:
    """Subscribe a target. With `sealed`, any process of its `owner` can open it and deliver."""
    tx.execute(
        "INSERT INTO backstay_subscriptions VALUES (?, ?, ?, ?, {now}) ON CONFLICT (topic, target) "
        "DO UPDATE SET owner = excluded.owner, sealed = excluded.sealed, renewed_at = {now}",
        *(topic, target, owner, sealed),
    )


def announce(tx: Transaction, run_id: str, kind: str, outcome: Mapping[str, object]) -> None:
    """Announce that a top-level run is done, or ended early. The caller has masked `outcome`."""
    said = outcome.get("error") or outcome.get("output") or ""
    text = said if isinstance(said, str) else json.dumps(said, ensure_ascii=False)
    _post_for_run(tx, run_id, kind, {"message": _shortened(text), "requests": []})


def announce_batch(tx: Transaction, topic: str, kind: str, data: Mapping[str, Any]) -> None:
    """Announce how a batch has ended, to the subscribers of its own topic only."""
    _post(tx, topic, None, f"batch.{kind}", {**data, "message": _shortened(data["message"])})


def announce_requests(tx: Transaction, run_id: str) -> None:
    """Announce a top-level run's open requests, each once. Sleeps are left out."""
    untold = "root = ? AND verdict IS NULL AND kind <> 'sleep' AND is_told = 0"
    asked = [
        {"id": id_, "kind": kind, "tool": tool, "summary": _summary(kind, tool, key, unpack(args))}
        for id_, kind, tool, key, args in tx.rows(
            f"SELECT id, kind, tool, key, args FROM backstay_requests WHERE {untold} "
            "ORDER BY created_at, place",
            run_id,
        )
    ]
    if asked:
        tx.execute(f"UPDATE backstay_requests SET is_told = 1 WHERE {untold}", run_id)
        message = _shortened("\n".join(each["summary"] for each in asked))
        _post_for_run(
            tx, run_id, "waiting", {"message": message, "requests": asked[: limits.PAGE_ROWS]}
        )


def due_targets(tx: Transaction, targets: Collection[str], owner: str | None) -> list[str]:
    """Which of `targets`, and of the owner's own, have a notification due."""
    named = ["", *targets]  # PostgreSQL refuses an empty list
    rows = tx.rows(
        "SELECT DISTINCT target FROM backstay_outbox "
        f"WHERE due_at <= (SELECT {{now}}) AND (target IN ({marks(named)}) OR owner = ?)",
        *(*named, owner),
    )
    return [target for (target,) in rows]


def take(tx: Transaction, target: str) -> Delivery | None:
    """Take the target's oldest due notification. If its sender dies, it is soon due again."""
    row = tx.row(
        "SELECT id, sealed, kind, data, created_at, tries FROM backstay_outbox "
        "WHERE target = ? AND due_at <= {now} ORDER BY created_at LIMIT 1 {for_update}",
        target,
    )
    if row is None:
        return None
    id_, sealed, kind, data, created_at, tries = row
    delivery = Delivery(
        id_, target, sealed and bytes(sealed), kind, unpack(data), created_at, tries + 1
    )
    put_off(tx, delivery, limits.NOTIFY_SECONDS + 2)
    return delivery


def put_off(tx: Transaction, delivery: Delivery, seconds: float) -> None:
    tx.execute(
        "UPDATE backstay_outbox SET due_at = {now} + ?, tries = ? WHERE id = ? AND target = ?",
        *(seconds, delivery.tries, delivery.id, delivery.target),
    )


def remove(tx: Transaction, delivery: Delivery) -> None:
    tx.execute(
        "DELETE FROM backstay_outbox WHERE id = ? AND target = ?", delivery.id, delivery.target
    )


def has_own_targets(tx: Transaction, run_id: str, owner: str) -> bool:
    finding = "SELECT 1 FROM backstay_subscriptions WHERE topic = ? AND owner = ?"
    return bool(tx.row(finding, run_topic(run_id), owner))


def is_owed(tx: Transaction, run_id: str, owner: str) -> bool:
    """Whether a notification of this run has yet to reach a target of this owner's."""
    return bool(tx.row("SELECT 1 FROM backstay_outbox WHERE run = ? AND owner = ?", run_id, owner))


def _post_for_run(tx: Transaction, run_id: str, kind: str, details: Mapping[str, object]) -> None:
    [(tenant, task, steps, amount, unpriced)] = tx.rows(
        "SELECT tenant, title, steps, amount, unpriced FROM backstay_runs "
        "LEFT JOIN backstay_balances ON scope = ? WHERE id = ?",
        *(ledger.run_scope(run_id), run_id),
    )
    usd = None if unpriced or (amount is None and steps) else float(to_usd(amount or 0))
    data = {"run": run_id, "tenant": tenant, "task": task, "usd": usd, **details}
    _post(tx, run_topic(run_id), run_id, f"run.{kind}", data)


def _post(
    tx: Transaction, topic: str, run_id: str | None, kind: str, data: Mapping[str, Any]
) -> None:
    events.add(tx, runs.tenant_stream(data["tenant"]), kind, data)
    tx.execute(
        "INSERT INTO backstay_outbox SELECT ?, target, ?, owner, sealed, ?, ?, {now}, {now}, 0 "
        "FROM backstay_subscriptions WHERE topic = ? OR renewed_at > {now} - ? "
        "AND topic = (SELECT driver FROM backstay_schedule WHERE run = ?) "
        "ON CONFLICT DO NOTHING",
        *(f"msg_{token_hex(12)}", run_id or topic, kind, pack(data), topic),
        *(limits.SUBSCRIPTION_DAYS * 86_400, run_id),
    )


def _summary(kind: str, tool: str, key: str | None, stored: Any) -> str:
    args = stored[0] if isinstance(stored, list) else stored
    if kind == "signal":
        said = f"Waits for the signal {key}"
    elif kind == "question":
        said = f"Asks: {args.get('question', args)}"
    else:
        said = f"Needs approval for {tool}: {json.dumps(args, ensure_ascii=False)}"
    return one_line(well_formed(said), limits.NOTICE_CHARS // 4)


def _shortened(text: str) -> str:
    most = limits.NOTICE_CHARS
    return well_formed(text if len(text) <= most else f"{text[: most - 1]}…")
