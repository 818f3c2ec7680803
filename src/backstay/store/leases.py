"""Leases: claims that lapse shortly after their process stops renewing them."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from secrets import token_hex

from backstay.core import limits
from backstay.core.errors import StoreError
from backstay.store.database import Database, Transaction

_BEATS_PER_LEASE = 5


def grant(tx: Transaction, lease: str, subject: str) -> None:
    tx.execute(
        "INSERT INTO backstay_leases VALUES (?, ?, {now} + ?)", lease, subject, limits.LEASE_SECONDS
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


def _renew(tx: Transaction, leases: Iterable[str]) -> None:
    for lease in leases:
        tx.execute(
            "UPDATE backstay_leases SET expires_at = {now} + ? WHERE id = ?",
            limits.LEASE_SECONDS,
            lease,
        )


class Heartbeat:
    """Renews a process's leases from a thread, so that a blocked event loop does not lose them."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._held: set[str] = set()
        self._lock = threading.Lock()
        self._beating = False

    @contextmanager
    def lease(self) -> Iterator[str]:
        """A new lease id. Once granted, the lease is renewed until the block ends."""
        lease = token_hex(8)
        with self._lock:
            self._held.add(lease)
            if not self._beating:
                self._beating = True
                threading.Thread(target=self._beat, name="backstay-heartbeat", daemon=True).start()
        try:
            yield lease
        finally:
            with self._lock:
                self._held.discard(lease)

    def _beat(self) -> None:
        while True:
            time.sleep(limits.LEASE_SECONDS / _BEATS_PER_LEASE)
            with self._lock:
                held = sorted(self._held)
                if not held:
                    self._beating = False
                    return
            with suppress(StoreError):  # the run's own next write reports it
                self._database.transact(partial(_renew, leases=held), write=True, patient=False)
