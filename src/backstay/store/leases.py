"""Leases: claims that lapse shortly after their process stops renewing them."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from secrets import token_hex

from backstay.core import limits
from backstay.core.errors import StoreError
from backstay.store.database import Database, Transaction

_BEATS_PER_LEASE = 5
_LEASES_PER_STATEMENT = 10_000


def grant(tx: Transaction, lease: str, subject: str) -> None:
    tx.execute(
        "INSERT INTO backstay_leases (id, subject, expires_at) VALUES (?, ?, {now} + ?)",
        *(lease, subject, limits.LEASE_SECONDS),
    )


def revoke(tx: Transaction, lease: str | None) -> None:
    tx.execute("DELETE FROM backstay_leases WHERE id = ?", lease)


def expiry(tx: Transaction, lease: str | None) -> float | None:
    """When the lease will lapse unless renewed, or None if it has."""
    until: float | None = tx.value(
        "SELECT expires_at FROM backstay_leases WHERE id = ? AND expires_at > {now}", lease
    )
    return until


def subjects(tx: Transaction) -> list[str]:
    """What the live leases are for."""
    return [
        row[0] for row in tx.rows("SELECT subject FROM backstay_leases WHERE expires_at > {now}")
    ]


def ask_to_stop(tx: Transaction, lease: str | None, by: str) -> bool:
    """Leave word for the lease's holder, if it is alive. Its next heartbeat finds it."""
    return bool(
        tx.execute(
            "UPDATE backstay_leases SET stop_by = coalesce(stop_by, ?) "
            "WHERE id = ? AND expires_at > {now}",
            *(by, lease),
        )
    )


def _renew(tx: Transaction, leases: Sequence[str]) -> dict[str, str]:
    """Says who has asked the holders of leases to stop."""
    # Each statement and each row may wait for a busy event loop to let go of the interpreter.
    for start in range(0, len(leases), _LEASES_PER_STATEMENT):
        some = leases[start : start + _LEASES_PER_STATEMENT]
        among = ", ".join("?" * len(some))
        renewal = f"UPDATE backstay_leases SET expires_at = {{now}} + ? WHERE id IN ({among})"
        tx.execute(renewal, limits.LEASE_SECONDS, *some)
    return dict(tx.rows("SELECT id, stop_by FROM backstay_leases WHERE stop_by IS NOT NULL"))


class Heartbeat:
    """Renews a process's leases from a thread, so that a blocked event loop does not lose them."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._held: dict[str, Callable[[str], object] | None] = {}
        self._lock = threading.Lock()
        self._beating = False

    @contextmanager
    def lease(self, on_stop: Callable[[str], object] | None = None) -> Iterator[str]:
        """A new lease id. Once granted, the lease is renewed until the block ends.

        `on_stop` is called once, on the heartbeat's thread, with the name of who asks for a stop.
        """
        lease = token_hex(8)
        with self._lock:
            self._held[lease] = on_stop
            if not self._beating:
                self._beating = True
                threading.Thread(target=self._beat, name="backstay-heartbeat", daemon=True).start()
        try:
            yield lease
        finally:
            with self._lock:
                del self._held[lease]

    def _beat(self) -> None:
        began = time.monotonic()
        while True:
            pause = limits.LEASE_SECONDS / _BEATS_PER_LEASE
            time.sleep(max(pause / 10, began + pause - time.monotonic()))  # less after a slow beat
            began = time.monotonic()
            with self._lock:
                held = sorted(self._held)
                if not held:
                    self._beating = False
                    return
            with suppress(StoreError):  # the run's own next write reports it
                renew = partial(_renew, leases=held)
                self._pass_on(self._database.transact(renew, write=True, wait="urgently"))

    def _pass_on(self, stops: dict[str, str]) -> None:
        with self._lock:
            for lease, by in stops.items():
                if on_stop := self._held.get(lease):
                    self._held[lease] = None
                    with suppress(RuntimeError):  # its event loop has closed; the others go on
                        on_stop(by)
