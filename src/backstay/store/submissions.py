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
    is_unsure: bool
    """Whether the provider's answer was lost. Then `job` is a guess, or None if none was found."""


def begin(tx: Transaction, id_: str, places: Iterable[tuple[str, str, str]], size: int) -> None:
    """Note requests that are about to be submitted: the run, the step and the id of each."""
    for place in places:
        tx.execute("DELETE FROM backstay_submissions WHERE run = ? AND step = ?", *place[:2])
        tx.execute(
            "INSERT INTO backstay_submissions VALUES (?, ?, ?, ?, {now}, ?, NULL, 0)",
            *(*place, id_, size),
        )


def confirm(tx: Transaction, id_: str, job: str) -> None:
    tx.execute("UPDATE backstay_submissions SET job = ? WHERE id = ? AND job IS NULL", job, id_)


def drop(tx: Transaction, id_: str) -> None:
    """Forget a submission that made no job."""
    tx.execute("DELETE FROM backstay_submissions WHERE id = ? AND job IS NULL", id_)


def get(tx: Transaction, run_id: str, step: str) -> Submission | None:
    row = tx.row(
        "SELECT id, custom_id, at, size, job, is_unsure = 1 FROM backstay_submissions "
        "WHERE run = ? AND step = ?",
        *(run_id, step),
    )
    return Submission(*row) if row else None


def is_guess(tx: Transaction, run_id: str, job: str) -> bool:
    guessed = "SELECT 1 FROM backstay_submissions WHERE run = ? AND job = ? AND is_unsure = 1"
    return bool(tx.row(guessed, run_id, job))


def resolve(tx: Transaction, lost: Submission, jobs: Sequence[Job] | None, is_last: bool) -> None:
    """Match a submission whose answer was lost to an unclaimed job of its size and time.

    A wrong guess gives no wrong result: a request's id is a digest of its content, and one that
    its job turns out to lack is submitted again. With `is_last`, a submission is forgotten only
    if `jobs` show that it made none. They are None if the provider's jobs cannot be listed.
    """
    owned = "SELECT 1 FROM backstay_submissions WHERE job = ? LIMIT 1"
    alike = [
        (abs(at - lost.at), job)
        for job, at, size in jobs or ()
        if size in (lost.size, 0) and not tx.row(owned, job)
    ]
    guess = min(alike)[1] if alike and min(alike)[0] < limits.JOB_SKEW_SECONDS else None
    if guess or (is_last and (alike or jobs is None)):
        setting = "UPDATE backstay_submissions SET job = ?, is_unsure = 1"
        tx.execute(f"{setting} WHERE id = ? AND job IS NULL", guess, lost.id)
    elif is_last:
        drop(tx, lost.id)
