"""Proposals: changes that wait for a person."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from backstay.core.codec import compress, decompress, pack, unpack
from backstay.core.rejections import NotFound
from backstay.store.database import Transaction

Status = Literal["open", "accepted", "rejected", "withdrawn"]


@dataclass(frozen=True)
class Proposal:
    id: int
    path: str
    base: int | None
    """The version that it changes, or None if it creates the artifact."""
    type: str | None
    author: str
    rationale: str
    diff: str
    run: str | None
    thread: str | None
    at: float
    status: Status = "open"
    decided_by: str | None = None
    reason: str | None = None
    amended: bool = False
    """Whether it was accepted with changes."""
    version: int | None = None
    """The artifact's version once it was accepted."""


def next_id(tx: Transaction, space: str) -> int:
    return (tx.value("SELECT max(id) FROM backstay_proposals WHERE space = ?", space) or 0) + 1


def add(tx: Transaction, space: str, proposal: Proposal, data: bytes | None) -> None:
    tx.execute(
        "INSERT INTO backstay_proposals VALUES (?, ?, ?, ?, ?)",
        *(space, proposal.id, proposal.status, pack(asdict(proposal))),
        None if data is None else compress(data),
    )


def update(tx: Transaction, space: str, proposal: Proposal) -> None:
    tx.execute(
        "UPDATE backstay_proposals SET status = ?, details = ? WHERE space = ? AND id = ?",
        *(proposal.status, pack(asdict(proposal)), space, proposal.id),
    )


def get(tx: Transaction, space: str, number: int) -> Proposal:
    return Proposal(**unpack(_column(tx, space, number, "details")))


def content(tx: Transaction, space: str, number: int) -> bytes | None:
    """The proposed content, or None if the proposal is to archive."""
    data = _column(tx, space, number, "content")
    return None if data is None else decompress(data)


def having(tx: Transaction, space: str, status: Status | None) -> list[Proposal]:
    rows = tx.rows(
        "SELECT details FROM backstay_proposals "
        "WHERE space = ? AND status = coalesce(?, status) ORDER BY id",
        *(space, status),
    )
    return [Proposal(**unpack(details)) for (details,) in rows]


def _column(tx: Transaction, space: str, number: int, name: str) -> Any:
    row = tx.row(f"SELECT {name} FROM backstay_proposals WHERE space = ? AND id = ?", space, number)
    if row is None:
        raise NotFound(f"There is no proposal {number}.")
    return row[0]
