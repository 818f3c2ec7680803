"""Removing old runs. Their ids stay taken, so that a late retry cannot do their work again."""

from backstay.store import archive, runs
from backstay.store.database import Transaction

_BY_RUN = (
    "journal",
    "checkpoints",
    "transcripts",
    "run_files",
    "requests",
    "folder_changes",
    "dismissals",
    "long_tasks",
)
_OLD = """
    SELECT r.id FROM backstay_runs r WHERE parent IS NULL AND updated_at < {now} - ?
    AND NOT EXISTS (SELECT 1 FROM backstay_leases l WHERE l.id = r.lease AND expires_at > {now})
    AND (? = 1 OR status = 'done' AND NOT EXISTS (
        SELECT 1 FROM backstay_folder_changes c WHERE c.run = r.id AND state = 'staged'))
"""


def old_runs(tx: Transaction, seconds: float, *, unfinished: bool) -> list[str]:
    """Runs that nobody has touched for so long. One that waits for a review is not finished."""
    return [row[0] for row in tx.rows(_OLD + "ORDER BY created_at", seconds, int(unfinished))]


def remove(tx: Transaction, root: str, seconds: float, *, unfinished: bool) -> bool:
    """Remove a run with its sub-agents, unless it has come to life since it was found old."""
    tx.row("SELECT 1 FROM backstay_runs WHERE id = ? {for_update}", root)
    if not tx.row(_OLD + "AND r.id = ?", seconds, int(unfinished), root):
        return False
    family = tx.rows("SELECT id, conversation, lease FROM backstay_runs WHERE root = ?", root)
    tx.execute("DELETE FROM backstay_runs WHERE root = ?", root)
    for run_id, conversation, lease in family:
        if not tx.row("SELECT 1 FROM backstay_runs WHERE conversation = ? LIMIT 1", conversation):
            for table in ("backstay_seen", "backstay_archive"):
                tx.execute(f"DELETE FROM {table} WHERE conversation = ?", conversation)
            tx.execute("DELETE FROM backstay_terminal_chats WHERE id = ?", conversation)
        archive.detach(tx, run_id)
        for table in _BY_RUN:
            tx.execute(f"DELETE FROM backstay_{table} WHERE run = ?", run_id)
        tx.execute("DELETE FROM backstay_events WHERE stream = ?", runs.stream(run_id))
        tx.execute("DELETE FROM backstay_streams WHERE name = ?", runs.stream(run_id))
        tx.execute("DELETE FROM backstay_leases WHERE id = ?", lease)
        tx.execute("INSERT INTO backstay_pruned VALUES (?)", run_id)
    return True
