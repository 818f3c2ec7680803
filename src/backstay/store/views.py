"""Which version of each artifact a model has read. Its changes are merged from there."""

from backstay.store.database import Transaction

_VIEW = "WHERE space = ? AND reader = ? AND path = ?"


def base(tx: Transaction, space: str, reader: str, path: str, step: str) -> int | None:
    """The version that the model knew when it made the calls of `step`."""
    found = tx.value(
        f"SELECT CASE WHEN step = ? THEN prior ELSE version END FROM backstay_views {_VIEW}",
        *(step, space, reader, path.encode()),
    )
    return found or None


def learn(tx: Transaction, space: str, reader: str, path: str, version: int, step: str) -> None:
    """Note that the model will know `version` once `step` is over."""
    follow(tx, space, reader, path)
    tx.execute(
        "UPDATE backstay_views SET prior = CASE WHEN step = ? THEN prior ELSE version END, "
        f"version = ?, step = ? {_VIEW} AND version < ?",
        *(step, version, step, space, reader, path.encode(), version),
    )


def know(tx: Transaction, space: str, reader: str, path: str, version: int) -> None:
    """Note that the model knows `version` already."""
    learn(tx, space, reader, path, version, step="known")


def forget(tx: Transaction, space: str, reader: str, step: str) -> None:
    """Undo the reads of `step`, whose results never reached the model."""
    tx.execute(
        "UPDATE backstay_views SET version = prior WHERE space = ? AND reader = ? AND step = ?",
        *(space, reader, step),
    )


def follow(tx: Transaction, space: str, reader: str, path: str) -> None:
    tx.execute(
        "INSERT INTO backstay_views VALUES (?, ?, ?, 0, 0, '') ON CONFLICT DO NOTHING",
        *(space, reader, path.encode()),
    )


def followed(tx: Transaction, space: str, reader: str) -> dict[str, int]:
    """The paths that the model has used, each with the version that it knows, or 0."""
    known = "SELECT path, version FROM backstay_views WHERE space = ? AND reader = ?"
    return {path.decode(): version for path, version in tx.rows(known, space, reader)}


def drop(tx: Transaction, reader: str) -> None:
    everywhere = "space IN (SELECT id FROM backstay_workspaces)"  # so that the key can be used
    tx.execute(f"DELETE FROM backstay_views WHERE {everywhere} AND reader = ?", reader)
