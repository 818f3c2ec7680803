"""The digest of each file, or other named thing, as a conversation last saw it.

A durable run also logs each change by step, so that a fork can begin with what was known then.
"""

from collections.abc import Mapping

from backstay.core.codec import digest
from backstay.store.database import Transaction

_LOGGED = (
    "ON CONFLICT (conversation, file, run, step) DO UPDATE "
    "SET content = excluded.content, read_at = excluded.read_at, at = excluded.at"
)


def key_of(path: str) -> str:
    return digest(path)


def pages_of(file: str) -> str:
    """The key for the record of which pages of a long file were read."""
    return f"pages:{digest(file)}"


def renaming(old: str, new: str) -> dict[str, str]:
    """Map the keys of a file at path `old` to those at `new`."""
    return {key_of(old): key_of(new), pages_of(key_of(old)): pages_of(key_of(new))}


def mark(tx: Transaction, conversation: str, file: str, content: str, read_at: str) -> None:
    """Note the digest of a file's content as the model last saw it, and when it first did."""
    tx.execute(
        "INSERT INTO backstay_seen VALUES (?, ?, ?, ?) ON CONFLICT (conversation, file) DO UPDATE "
        "SET content = excluded.content, read_at = excluded.read_at "
        "WHERE backstay_seen.content <> excluded.content",
        *(conversation, file, content, read_at),
    )
    found = "SELECT content, read_at FROM backstay_seen WHERE conversation = ? AND file = ?"
    log(tx, conversation, file, found, conversation, file)


def log(tx: Transaction, conversation: str, file: str, query: str, *values: object) -> None:
    """Log the `content` and `read_at` that a query finds, under the step that the run is at."""
    if tx.run is not None:
        tx.execute(
            "INSERT INTO backstay_seen_log SELECT ?, ?, r.id, r.steps, content, read_at, {now} "
            f"FROM ({query}) q, backstay_runs r WHERE r.id = ? {_LOGGED}",
            *(conversation, file, *values, tx.run),
        )


def copy(
    tx: Transaction,
    conversations: tuple[str, str],
    runs: tuple[str, str],
    began: float,
    step: int,
    renamed: Mapping[str, str],
) -> None:
    """Copy what a conversation had seen after a step of a run that began at `began`.

    `conversations` and `runs` are each the source and the copy.
    """
    rows = tx.rows(
        "SELECT file, run, step, content, read_at, at FROM backstay_seen_log "
        "WHERE conversation = ? AND CASE WHEN run = ? THEN step <= ? ELSE at <= ? END "
        "ORDER BY at, step",
        *(conversations[0], runs[0], step, began),
    )
    latest = {}
    for file, run, at_step, content, read_at, at in rows:
        key, by = (conversations[1], renamed.get(file, file)), runs[1] if run == runs[0] else run
        adding = "INSERT INTO backstay_seen_log VALUES (?, ?, ?, ?, ?, ?, ?)"
        tx.execute(adding, *key, by, at_step, content, read_at, at)
        latest[key] = content, read_at
    for key, known in latest.items():
        tx.execute("INSERT INTO backstay_seen VALUES (?, ?, ?, ?)", *key, *known)


def forget_steps(tx: Transaction, run: str) -> None:
    """Keep only a pruned run's last row for each file, which forks of later runs need."""
    tx.execute(
        "INSERT INTO backstay_seen_log SELECT conversation, file, '', 0, content, read_at, at "
        "FROM backstay_seen_log l WHERE run = ? AND step = (SELECT max(step) FROM "
        "backstay_seen_log WHERE (conversation, file, run) = (l.conversation, l.file, l.run)) "
        f"{_LOGGED} WHERE backstay_seen_log.at < excluded.at",
        run,
    )
    tx.execute("DELETE FROM backstay_seen_log WHERE run = ?", run)


def last(tx: Transaction, conversation: str, file: str) -> tuple[str, str] | None:
    return tx.row(
        "SELECT content, read_at FROM backstay_seen WHERE conversation = ? AND file = ?",
        *(conversation, file),
    )


def drop(tx: Transaction, conversation: str) -> None:
    tx.execute("DELETE FROM backstay_seen WHERE conversation = ?", conversation)
    tx.execute("DELETE FROM backstay_seen_log WHERE conversation = ?", conversation)


def lock(tx: Transaction, conversation: str, file: str) -> None:
    """Lock a file's row until the commit. A new row has empty content."""
    tx.execute(
        "INSERT INTO backstay_seen VALUES (?, ?, '', '') "
        "ON CONFLICT (conversation, file) DO UPDATE SET read_at = backstay_seen.read_at",
        *(conversation, file),
    )
