"""Leases: claims that a process keeps by renewing them.

A lease that has not been renewed for `LEASE_SECONDS` is overdue. It lapses then if its holder is
known to have died, and otherwise only at its `expires_at`, since the holder may just be busy.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from secrets import token_hex

from backstay.core import limits
from backstay.core.errors import StoreError
from backstay.store import outages
from backstay.store.database import Database, Transaction, chunks, marks

_BEATS_PER_LEASE = 4
_LEASES_PER_STATEMENT = 10_000
_HOLDER = re.compile(r"[\w .-]+")
_OVERDUE = f"renewed_at < {{now}} - {limits.LEASE_SECONDS}"

UNEXPIRED = "expires_at > {now}"
SUSPECT = f"CASE WHEN {_OVERDUE} THEN holder END"
"""SQL for the holder of an overdue lease. An unexpired lease is live unless that is `dead`."""

ON_TIME = f"{UNEXPIRED} AND NOT {_OVERDUE}"
"""An SQL condition for the leases that are live without a look at their holders."""


@dataclass
class _Lease:
    on_stop: Callable[[str], object] | None
    pid: int
    is_stored: bool = False


_own: dict[str, _Lease] = {}
_given_up: set[str] = set()
"""Leases of this process that ended during an outage, and are still in the store."""


def grant(tx: Transaction, lease: str, subject: str) -> None:
    if own := _own.get(lease):
        own.is_stored = True
    # Nothing will renew or end a lease that no heartbeat holds, so it expires soon.
    seconds = tx.database.lease_timeout if own else limits.LEASE_SECONDS
    tx.execute(
        "INSERT INTO backstay_leases (id, subject, holder, renewed_at, expires_at) "
        "VALUES (?, ?, ?, {now}, {now} + ?)",
        *(lease, subject, tx.database.holder(tx) if own else None, seconds),
    )


def revoke(tx: Transaction, lease: str | None) -> None:
    tx.execute("DELETE FROM backstay_leases WHERE id = ?", lease)
    if own := _own.get(lease or ""):
        tx.after_commit.append(partial(setattr, own, "is_stored", False))


def is_inherited(lease: str) -> bool:
    """Whether this process is a fork of the one that holds the lease, and so must not use it."""
    own = _own.get(lease)
    return own is not None and own.pid != os.getpid()


def live(tx: Transaction) -> str:
    """An SQL condition for the leases that are live now. It takes one query to make."""
    overdue = f"SELECT DISTINCT holder FROM backstay_leases WHERE {UNEXPIRED} AND {_OVERDUE}"
    gone = ", ".join(f"'{holder}'" for holder in dead(tx, (row[0] for row in tx.rows(overdue))))
    is_dead = f" AND NOT ({_OVERDUE} AND coalesce(holder, '') IN ({gone}))" if gone else ""
    return UNEXPIRED + is_dead


def last_seen(tx: Transaction, lease: str | None) -> float | None:
    """When the holder last counted as alive, or None if the lease has lapsed.

    The time stops advancing only while the holder may have just died. So a rival can poll it, and
    give up as soon as it advances.
    """
    if lease is None or lease in _given_up:
        return None
    found = tx.row(
        f"SELECT CASE WHEN {_OVERDUE} THEN {{now}} ELSE renewed_at END, {SUSPECT} "
        f"FROM backstay_leases WHERE {UNEXPIRED} AND id = ?",
        lease,
    )
    return float(found[0]) if found and not dead(tx, found[1:]) else None


def subjects(tx: Transaction, prefix: str) -> list[str]:
    """The subjects of the live leases that begin with `prefix`, without that prefix."""
    having = f"substr(subject, 1, {len(prefix)}) = ? AND {live(tx)}"
    rows = tx.rows(f"SELECT subject FROM backstay_leases WHERE {having}", prefix)
    return [subject.removeprefix(prefix) for (subject,) in rows]


def ask_to_stop(tx: Transaction, lease: str | None, by: str) -> bool:
    """Ask the lease's holder to stop. Its next heartbeat finds the request."""
    asking = "UPDATE backstay_leases SET stop_by = coalesce(stop_by, ?) WHERE id = ?"
    return bool(tx.changed(asking, by, lease))


def dead(tx: Transaction, holders: Iterable[object]) -> set[str]:
    names = {name for name in holders if isinstance(name, str) and _HOLDER.fullmatch(name)}
    return tx.database.dead_among(tx, names) if names else set()


def _renew(tx: Transaction, held: Sequence[str], ended: Sequence[str]) -> dict[str, str]:
    """Renew `held` and delete `ended`. Returns, by lease, who has asked its holder to stop."""
    # Few statements, as each may wait for a busy event loop to let go of the interpreter.
    for some in chunks(ended, _LEASES_PER_STATEMENT):
        tx.execute(f"DELETE FROM backstay_leases WHERE id IN ({marks(some)})", *some)
    for some in chunks(held, _LEASES_PER_STATEMENT):
        tx.execute(
            "UPDATE backstay_leases SET holder = ?, renewed_at = {now}, expires_at = {now} + ? "
            f"WHERE id IN ({marks(some)})",
            *(tx.database.holder(tx), tx.database.lease_timeout, *some),
        )
    return dict(tx.rows("SELECT id, stop_by FROM backstay_leases WHERE stop_by IS NOT NULL"))


class Heartbeat:
    """Renews a process's leases from a thread, so that a blocked event loop does not lose them."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._held: dict[str, _Lease] = {}
        self._ended: dict[str, float] = {}
        """The leases that ended without being revoked, and when each would lapse by itself."""
        self._lock = threading.Lock()
        self._beating = False

    @contextmanager
    def lease(self, on_stop: Callable[[str], object] | None = None) -> Iterator[str]:
        """A new lease id. Once granted, the lease is renewed until the block ends.

        `on_stop` is called once, on the heartbeat's thread, with the name of who asks for a stop.
        """
        lease = token_hex(8)
        with self._lock:
            self._held[lease] = _own[lease] = _Lease(on_stop, os.getpid())
            if not self._beating:
                self._beating = True
                threading.Thread(target=self._beat, name="backstay-heartbeat", daemon=True).start()
        try:
            with outages.patience():
                yield lease
        finally:
            if not is_inherited(lease):
                self._end(lease)

    def _end(self, lease: str) -> None:
        with self._lock:
            del _own[lease]
            if self._held.pop(lease).is_stored:
                _given_up.add(lease)
                self._ended[lease] = time.monotonic() + self._database.lease_timeout
            if not self._held:
                self._database.stop_holding()

    def _beat(self) -> None:
        began = time.monotonic()
        while True:
            pause = limits.LEASE_SECONDS / _BEATS_PER_LEASE
            time.sleep(max(pause / 10, began + pause - time.monotonic()))  # less after a slow beat
            began = time.monotonic()
            with self._lock:
                self._ended = {lease: end for lease, end in self._ended.items() if end > began}
                held, ended = sorted(self._held), sorted(self._ended)
                if not held and not ended:
                    self._beating = False
                    self._database.stop_holding()
                    return
            # In a transaction, this thread would keep its locks while a tool holds the interpreter.
            with suppress(StoreError):  # the run's own next write reports it
                renew = partial(_renew, held=held, ended=ended)
                self._apply_renewal(self._database.attempt(renew, "autocommit", "urgently"), ended)

    def _apply_renewal(self, stops: dict[str, str], revoked: Sequence[str]) -> None:
        with self._lock:
            for lease in revoked:
                del self._ended[lease]
                _given_up.discard(lease)
            for lease, by in stops.items():
                if (own := self._held.get(lease)) and (on_stop := own.on_stop):
                    own.on_stop = None
                    with suppress(RuntimeError):  # its event loop has closed; the others go on
                        on_stop(by)
