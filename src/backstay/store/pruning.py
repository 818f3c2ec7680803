"""Removing old runs. Their ids stay taken, so that a late retry cannot do their work again."""

import time

from backstay.core import limits
from backstay.store import (
    SqlStore,
    archive,
    batches,
    chats,
    copies,
    events,
    folder_log,
    leases,
    ledger,
    notifications,
    runs,
    scans,
    seen,
    signals,
    threads,
    vault,
    views,
)
from backstay.store.database import T, Transaction
from backstay.store.store import P, Work

_BY_RUN = (
    "journal", "checkpoints", "kept_checkpoints", "transcripts", "run_files", "run_file_log",
    "branches", "marks", "requests", "submissions", "long_tasks", "dismissals",
    "folder_log", "copy_holders", "watches", "worktrees",
    "starts", "schedule", "outbox", "batch_rows",
)  # fmt: skip
"""The tables whose rows belong to the run in their column `run`."""
_OLD = f"""
    SELECT r.id FROM backstay_runs r
    LEFT JOIN backstay_batch_rows w ON w.run = r.id LEFT JOIN backstay_batches b ON b.id = w.batch
    WHERE parent IS NULL AND coalesce(b.touched_at, updated_at) < {{now}} - ?
    AND (? = 1 OR status = 'done' AND coalesce(b.is_done, 1) = 1
        AND r.id NOT IN ({folder_log.AWAITING_REVIEW}))
"""
_EVENTS_PER_COMMIT = 500
_PAUSE_SECONDS = 0.1


def old_runs(tx: Transaction, seconds: float, *, unfinished: bool) -> list[str]:
    """Runs that nobody has touched for `seconds`. One that waits for a review is not finished.

    A row of a batch is as old, and as finished, as its whole batch.
    """
    return [row[0] for row in tx.rows(_old(tx) + "ORDER BY created_at", seconds, int(unfinished))]


def _old(tx: Transaction) -> str:
    held = f"SELECT 1 FROM backstay_leases l WHERE l.id = r.lease AND {leases.live(tx)}"
    return f"{_OLD} AND NOT EXISTS ({held}) "


def prune(store: SqlStore, seconds: float, *, unfinished: bool) -> list[str]:
    """Remove the old runs, and return their ids."""
    old = store.read_sync(old_runs, seconds, unfinished=unfinished)
    removed = [
        run for run in old if _write_then_pause(store, _remove, run, seconds, unfinished=unfinished)
    ]
    _write_then_pause(store, batches.drop_pruned, seconds)
    _write_then_pause(store, scans.drop_unused)
    while _write_then_pause(store, copies.sweep):
        pass
    for space, thread in store.read_sync(threads.with_pruned_turns):
        _write_then_pause(store, threads.drop_pruned_turns, space, thread)
    for stream in store.read_sync(events.streams, runs.tenant_stream("")):
        after: int | None = 0
        while after is not None:
            after = _write_then_pause(store, _drop_statuses, stream, after)
    # By then, nobody still waits to learn whether such a commit was made.
    forgetting = "DELETE FROM backstay_commits WHERE at < {now} - ?"
    store.write_sync(Transaction.execute, forgetting, 2 * limits.MAX_TIMEOUT_SECONDS)
    store.write_sync(signals.drop_old)
    store.free_space()
    return removed


def _write_then_pause(store: SqlStore, work: Work[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Make one small commit, and pause. Back to back, they would starve live runs."""
    began = time.monotonic()
    result = store.write_sync(work, *args, **kwargs)
    time.sleep(min(time.monotonic() - began, _PAUSE_SECONDS))
    return result


def _remove(tx: Transaction, root: str, seconds: float, *, unfinished: bool) -> bool:
    """Remove a run with its sub-agents, unless it has come to life since it was found old."""
    runs.hold(tx, root)
    if not tx.row(_old(tx) + "AND r.id = ?", seconds, int(unfinished), root):
        return False
    family = tx.rows("SELECT id, conversation, lease FROM backstay_runs WHERE root = ?", root)
    tx.execute("DELETE FROM backstay_runs WHERE root = ?", root)
    conversations = {conversation for _, conversation, _ in family}
    for conversation in filter(None, {*conversations, chats.drop_after(tx, root)}):
        _drop_conversation(tx, conversation)
    for run_id, _, lease in family:
        archive.detach(tx, run_id)
        seen.forget_steps(tx, run_id)
        for table in _BY_RUN:
            tx.execute(f"DELETE FROM backstay_{table} WHERE run = ?", run_id)
        events.drop(tx, runs.stream(run_id))
        tx.execute(
            "DELETE FROM backstay_subscriptions WHERE topic = ?", notifications.run_topic(run_id)
        )
        leases.revoke(tx, lease)
        tx.execute("DELETE FROM backstay_balances WHERE scope = ?", ledger.run_scope(run_id))
        tx.execute("INSERT INTO backstay_pruned VALUES (?)", run_id)
    killed_requests = "SELECT id FROM backstay_charges WHERE root = ? AND confirmed = 0"
    tx.execute(f"DELETE FROM backstay_leases WHERE id IN ({killed_requests})", root)
    return True


def _drop_conversation(tx: Transaction, conversation: str) -> None:
    """Remove what a conversation kept between its runs, unless a run or a chat still has it."""
    if not tx.row(
        "SELECT 1 FROM backstay_runs WHERE conversation = ? "
        "UNION ALL SELECT 1 FROM backstay_terminal_chats WHERE id = ? LIMIT 1",
        *(conversation, conversation),
    ):
        vault.release(tx, conversation)
        seen.drop(tx, conversation)
        archive.drop(tx, conversation)
        views.drop(tx, conversation)


def _drop_statuses(tx: Transaction, stream: str, after: int) -> int | None:
    """Remove pruned runs' events from one batch of a tenant's stream. Returns its last `seq`."""
    stretch = events.read(tx, stream, after=after, limit=_EVENTS_PER_COMMIT)
    pruned = {run for run in {e.data.get("run", "") for e in stretch} if runs.was_pruned(tx, run)}
    for event in stretch:
        batch_id = event.data.get("batch")
        if event.data.get("run") in pruned or (batch_id and not batches.exists(tx, batch_id)):
            events.drop_one(tx, stream, event.seq)
    return stretch[-1].seq if stretch else None
