"""The requests that runs have submitted to providers' batch APIs, and the jobs that hold them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from backstay.core import limits
from backstay.store.database import Transaction

Job = tuple[str, float, int]
"""A provider's job: its id, when it was created, and its size, or 0 if that is not known yet."""


@dataclass(frozen=True)
class Submission:
    """One request's part in the creation of a job."""

    id: str
    custom_id: str
    at: float
    size: int
    job: str | None
    """The provider's id for the job. None until its answer is recorded."""


def begin(tx: Transaction, id_: str, places: Iterable[tuple[str, str, str]], size: int) -> None:
    """Note requests that are about to be submitted: the run, the step and the id of each."""
    for place in places:
        tx.execute(
            "INSERT INTO backstay_submissions VALUES (?, ?, ?, ?, {now}, ?, NULL) "
            "ON CONFLICT DO NOTHING",
            *(*place, id_, size),
        )


def confirm(tx: Transaction, id_: str, job: str) -> None:
    tx.execute("UPDATE backstay_submissions SET job = ? WHERE id = ? AND job IS NULL", job, id_)


def drop(tx: Transaction, id_: str) -> None:
    """Forget a submission that made no job."""
    tx.execute("DELETE FROM backstay_submissions WHERE id = ? AND job IS NULL", id_)


def get(tx: Transaction, run_id: str, step: str) -> Submission | None:
    row = tx.row(
        "SELECT id, custom_id, at, size, job FROM backstay_submissions WHERE run = ? AND step = ?",
        *(run_id, step),
    )
    return Submission(*row) if row else None


def adopt(tx: Transaction, lost: Submission, jobs: Sequence[Job]) -> bool:
    """Give a submission the job of its size and time that no other has, if there is one.

    A wrong guess gives no wrong result: a request's id is a digest of its content, and one that
    its job turns out to lack is submitted again.
    """
    alike = [
        (abs(at - lost.at), job)
        for job, at, size in jobs
        if size in (lost.size, 0) and abs(at - lost.at) < limits.JOB_SKEW_SECONDS
    ]
    for _, job in sorted(alike):
        if not tx.row("SELECT 1 FROM backstay_submissions WHERE job = ? LIMIT 1", job):
            confirm(tx, lost.id, job)
            return True
    return False
