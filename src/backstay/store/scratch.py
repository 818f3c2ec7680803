"""The scratch store's folder, and the eviction that bounds its size.

A forked child goes on using its parent's, so both its lifetime and its pins hold across processes.
"""

import atexit
import fcntl
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path
from secrets import token_hex

from backstay.core import limits
from backstay.store import archive, ledger, seen
from backstay.store.database import Transaction

_PREFIX, _FILE = "backstay-scratch-", "scratch.db"
_EVICTIONS_PER_WRITE = 20
_TABLE = (
    "CREATE TABLE IF NOT EXISTS scratch_pins "
    "(id TEXT PRIMARY KEY, name TEXT NOT NULL, holder TEXT, used_at REAL NOT NULL)",
    "CREATE INDEX IF NOT EXISTS scratch_pins_by_name ON scratch_pins (name)",
    "CREATE INDEX IF NOT EXISTS scratch_pins_by_holder ON scratch_pins (holder, used_at)",
)


def new_file() -> Path:
    """A path in a private folder, which is removed when the last process that shares it exits.

    If that one is killed, the next process to need such a folder removes it.
    """
    for file in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_FILE}"):
        _remove_if_unused(file.parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    descriptor = os.open(folder, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)  # a forked child inherits this kind of lock
    atexit.register(_leave, folder, descriptor)
    return folder / _FILE


def _leave(folder: Path, descriptor: int) -> None:
    with suppress(OSError):
        os.close(descriptor)
    _remove_if_unused(folder)


def _remove_if_unused(folder: Path) -> None:
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if os.fstat(descriptor).st_uid == os.getuid():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
        finally:
            os.close(descriptor)


class Pins:
    """Which conversations and runs one process is using. The store is told with its next write."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._ids: dict[tuple[str, int], str] = {}
        self._unsaved: dict[str, tuple[str, int]] = {}
        self._released: dict[str, None] = {}
        self._has_table = False

    def add(self, name: str, owner: object) -> None:
        key, pin = (name, id(owner)), token_hex(8)
        if self._ids.setdefault(key, pin) == pin:
            self._unsaved[pin] = key
            weakref.finalize(owner, self._release, key).atexit = False

    def _release(self, key: tuple[str, int]) -> None:
        """Unpin. The garbage collector calls this, on any thread, so it takes no lock."""
        pin = self._ids.pop(key)
        if self._unsaved.pop(pin, None) is None:
            self._released[pin] = None

    def save(self, tx: Transaction) -> None:
        """Record what has changed, and evict what has no pin while the store is too large."""
        for statement in () if self._has_table else _TABLE:
            tx.execute(statement)
        tx.after_commit.append(partial(setattr, self, "_has_table", True))
        for pin, key in self._unsaved.copy().items():
            name = key[0]
            tx.execute("DELETE FROM scratch_pins WHERE name = ? AND holder IS NULL", name)
            pinning = "INSERT OR IGNORE INTO scratch_pins VALUES (?, ?, ?, {now})"
            tx.execute(pinning, pin, name, tx.database.holder(tx) or "")
            tx.after_commit.append(partial(self._note_saved, pin, key))
        for pin in self._released.copy():
            unpinning = "UPDATE scratch_pins SET holder = NULL, used_at = {now} WHERE id = ?"
            tx.execute(unpinning, pin)
            tx.after_commit.append(partial(self._released.pop, pin, None))
        if _size(tx) > limits.SCRATCH_BYTES:
            _evict(tx)

    def _note_saved(self, pin: str, key: tuple[str, int]) -> None:
        self._unsaved.pop(pin, None)
        if self._ids.get(key) != pin:  # it was released meanwhile
            self._released[pin] = None


def _evict(tx: Transaction) -> None:
    holders = tx.rows("SELECT DISTINCT holder FROM scratch_pins WHERE holder IS NOT NULL")
    for holder in tx.database.dead_among(tx, [holder for (holder,) in holders]):
        tx.execute("UPDATE scratch_pins SET holder = NULL WHERE holder = ?", holder)
    unpinned = "FROM scratch_pins WHERE holder IS NULL ORDER BY used_at"
    oldest = tx.rows(
        f"SELECT id, name {unpinned} LIMIT ?", _EVICTIONS_PER_WRITE + limits.SCRATCH_RECENT
    )
    for pin, name in oldest[: -limits.SCRATCH_RECENT]:
        tx.execute("DELETE FROM scratch_pins WHERE id = ?", pin)
        if not tx.row("SELECT 1 FROM scratch_pins WHERE name = ?", name):
            _drop(tx, name)
        if _size(tx) <= limits.SCRATCH_BYTES:
            return


def _drop(tx: Transaction, name: str) -> None:
    seen.drop(tx, name)
    archive.drop(tx, name)
    family = "SELECT run FROM backstay_charges WHERE root = ? UNION SELECT ?"
    for (run,) in tx.rows(family, name, name):
        tx.execute("DELETE FROM backstay_balances WHERE scope = ?", ledger.run_scope(run))
    tx.execute("DELETE FROM backstay_charges WHERE root = ?", name)


def _size(tx: Transaction) -> int:
    pages = tx.value("PRAGMA page_count") - tx.value("PRAGMA freelist_count")
    return int(pages * tx.value("PRAGMA page_size"))
