"""Which version of each artifact a model has read. Its changes are merged from there."""

from backstay.store import seen
from backstay.store.database import Transaction

_VIEW = "WHERE space = ? AND reader = ? AND path = ?"
_LOGGED = "view:"


def base(tx: Transaction, space: str, reader: str, path: str, step: str) -> int | None:
    """The version that the model knew when it made the calls of `step`."""
    found = tx.value(
        f"SELECT CASE WHEN step = ? THEN prior ELSE version END FROM backstay_views {_VIEW}",
        *(step, space, reader, path.encode()),
    )
    return found or None


def learn(tx: Transaction, space: str, reader: str, path: str, version: int, step: str) -> None:
    """Note that the model will know `version` once `step` is over."""
    _add(tx, space, reader, path.encode(), 0)
    tx.execute(
        "UPDATE backstay_views SET prior = CASE WHEN step = ? THEN prior ELSE version END, "
        f"version = ?, step = ? {_VIEW} AND version < ?",
        *(step, version, step, space, reader, path.encode(), version),
    )
    _log(tx, space, reader, path.encode())


def know(tx: Transaction, space: str, reader: str, path: str, version: int) -> None:
    """Note that the model knows `version` already."""
    learn(tx, space, reader, path, version, step="known")


def forget(tx: Transaction, space: str, reader: str, step: str) -> None:
    """Undo the reads of `step`, whose results never reached the model."""
    of_step = "WHERE space = ? AND reader = ? AND step = ?"
    tx.execute(f"UPDATE backstay_views SET version = prior {of_step}", space, reader, step)
    for (path,) in tx.rows(f"SELECT path FROM backstay_views {of_step}", space, reader, step):
        _log(tx, space, reader, path)


def follow(tx: Transaction, space: str, reader: str, path: str) -> None:
    _add(tx, space, reader, path.encode(), 0)
    _log(tx, space, reader, path.encode())


def restore(tx: Transaction, space: str, reader: str) -> None:
    """Rebuild a new reader's views from the rows that `seen.copy` copied for it."""
    logged = "FROM backstay_seen WHERE conversation = ? AND file LIKE ?"
    for file, version in tx.rows(f"SELECT file, content {logged}", reader, f"{_LOGGED}%"):
        _add(tx, space, reader, file.removeprefix(_LOGGED).encode(), int(version))
    tx.execute(f"DELETE {logged}", reader, f"{_LOGGED}%")


def followed(tx: Transaction, space: str, reader: str) -> dict[str, int]:
    """The paths that the model has used, each with the version that it knows, or 0."""
    known = "SELECT path, version FROM backstay_views WHERE space = ? AND reader = ?"
    return {path.decode(): version for path, version in tx.rows(known, space, reader)}


def drop(tx: Transaction, reader: str) -> None:
    everywhere = "space IN (SELECT id FROM backstay_workspaces)"  # so that the key can be used
    tx.execute(f"DELETE FROM backstay_views WHERE {everywhere} AND reader = ?", reader)


def _add(tx: Transaction, space: str, reader: str, path: bytes, version: int) -> None:
    tx.execute(
        "INSERT INTO backstay_views VALUES (?, ?, ?, ?, ?, '') ON CONFLICT DO NOTHING",
        *(space, reader, path, version, version),
    )


def _log(tx: Transaction, space: str, reader: str, path: bytes) -> None:
    found = f"SELECT CAST(version AS TEXT) AS content, '' AS read_at FROM backstay_views {_VIEW}"
    seen.log(tx, reader, _LOGGED + path.decode(), found, space, reader, path)
