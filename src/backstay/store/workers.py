"""Which workers are alive, so that people can be told whether a due run will go on."""

from collections.abc import Iterable

from backstay.core import limits
from backstay.store import liveness
from backstay.store.database import Transaction, marks

_SILENCE = f"{{now}} - {3 * limits.PRESENCE_SECONDS}"


def check_in(tx: Transaction, worker: str, topics: Iterable[str]) -> None:
    """Note that a worker serves these topics: drivers or single runs. It holds for a short time."""
    tx.execute(f"DELETE FROM backstay_workers WHERE id = ? OR seen_at < {_SILENCE}", worker)
    for topic in topics:
        adding = "INSERT INTO backstay_workers VALUES (?, ?, ?, {now})"
        tx.execute(adding, worker, topic, liveness.this_process())


def is_alive(tx: Transaction, *topics: str) -> bool:
    """Whether a live worker serves any of these topics."""
    present = f"SELECT process FROM backstay_workers WHERE seen_at > {_SILENCE}"
    rows = tx.rows(f"{present} AND topic IN ({marks(topics)})", *topics)
    return any(not liveness.has_died(process) for (process,) in rows)


def served(tx: Transaction) -> list[str]:
    """The topics that live workers serve."""
    rows = tx.rows(f"SELECT topic, process FROM backstay_workers WHERE seen_at > {_SILENCE}")
    return sorted({topic for topic, process in rows if not liveness.has_died(process)})
