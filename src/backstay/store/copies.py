"""Copies of files' contents, each stored once under its digest.

Under `Redact` digests are keyed, and a copy is encrypted until it is known to hold no secret.
"""

import hashlib
from typing import TYPE_CHECKING, NamedTuple

from backstay.core import deltas
from backstay.core.codec import Damaged, zstd
from backstay.core.rejections import NotAllowed
from backstay.store import sealed
from backstay.store.database import Transaction, chunks, insert, marks

if TYPE_CHECKING:
    from backstay.store.store import SqlStore

_SWEPT_A_COMMIT = 5_000
_LONGEST_CHAIN = 30
_WORTH_A_DELTA_BYTES = 4_000
_QUICK: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}


class _Row(NamedTuple):
    digest: str
    base: str
    """The copy that this one is a delta against, if any. Neither is encrypted."""
    depth: int
    is_sealed: int
    data: bytes


class _Pending(NamedTuple):
    data: bytes
    is_sealed: bool
    base: str


class Copies:
    """Collects contents for one commit. `pack` compresses them before it, and `save` writes."""

    def __init__(self, store: "SqlStore", key: bytes) -> None:
        self.size = 0
        self._store, self._key = store, key
        self._hash_key = key and hashlib.sha256(b"copies:" + key).digest()
        self._pending: dict[str, _Pending] = {}
        self._packed: dict[str, _Row] = {}
        self._bases: set[str] = set()
        self._compressor = zstd.ZstdCompressor(options=_QUICK)

    def digest(self, data: bytes) -> str:
        return hashlib.sha256(self._hash_key + data).hexdigest()[:32]

    def add(self, data: bytes, digest: str = "") -> str:
        """Keep content that may hold a secret, and return its digest."""
        digest = digest or self.digest(data)
        if digest not in self._pending:
            self._pending[digest] = _Pending(data, bool(self._key), "")
            self.size += len(data)
        return digest

    def add_shown(self, data: bytes, like: str) -> str:
        """Keep content that anyone may read. It may be stored as a delta against `like`."""
        digest = self.add(data)
        # A base gets no base of its own afterwards, so that no two copies need each other.
        is_free = digest != like and digest not in self._bases
        has_base = is_free and like in self._pending and len(data) > _WORTH_A_DELTA_BYTES
        base = like if has_base else self._pending[digest].base
        self._pending[digest] = _Pending(data, False, base)
        self._bases.add(base)
        return digest

    def read(self, digest: str) -> bytes:
        known = self._pending.get(digest)
        return known.data if known else self._store.read_sync(load, digest, self._key)

    def pack(self) -> None:
        if self._pending and not self._packed:
            self._pack_missing(self._store.read_sync(self._depths))

    def save(self, tx: Transaction) -> None:
        lock(tx)
        missing = self._pack_missing(self._depths(tx))  # a pruning may have come between
        replacing = (
            "ON CONFLICT (digest) DO UPDATE SET base = excluded.base, depth = excluded.depth, "
            "sealed = 0, data = excluded.data WHERE backstay_copies.sealed > excluded.sealed"
        )
        insert(tx, "backstay_copies", sorted(missing), replacing)

    def _depths(self, tx: Transaction) -> dict[str, int]:
        """The length of the chain of deltas, for each pending copy that needs no writing."""
        query = "SELECT digest, sealed, depth FROM backstay_copies WHERE digest IN ({})"
        return {
            digest: depth
            for some in chunks(list(self._pending))
            for digest, is_sealed, depth in tx.rows(query.format(marks(some)), *some)
            if is_sealed <= self._pending[digest].is_sealed
        }

    def _pack_missing(self, depths: dict[str, int]) -> list[_Row]:
        missing = [digest for digest in self._pending if digest not in depths]
        for digest in sorted(missing, key=lambda digest: bool(self._pending[digest].base)):
            if digest not in self._packed:
                data, is_sealed, base = self._pending[digest]
                base = base if depths.get(base, _LONGEST_CHAIN) < _LONGEST_CHAIN else ""
                if base:
                    data = deltas.encode(data, self._pending[base].data)
                else:
                    data = self._compressor.compress(data, zstd.ZstdCompressor.FLUSH_FRAME)
                data = sealed.seal(self._key, digest, data) if is_sealed else data
                depth = depths[base] + 1 if base else 0
                self._packed[digest] = _Row(digest, base, depth, int(is_sealed), data)
            depths[digest] = self._packed[digest].depth
        return [self._packed[digest] for digest in missing]


def load(tx: Transaction, digest: str, key: bytes = b"") -> bytes:
    chain: list[bytes] = []
    while digest:
        row = tx.row("SELECT base, sealed, data FROM backstay_copies WHERE digest = ?", digest)
        if row is None or len(chain) > 10 * _LONGEST_CHAIN:
            raise Damaged("The copy of a file", reason="it is missing")
        base, is_sealed, data = row
        if is_sealed and (data := sealed.unseal(key or sealed.private_key(), digest, data)) is None:
            raise wrong_key()
        chain.append(data)
        digest = base
    return deltas.decode(reversed(chain))


def wrong_key() -> NotAllowed:
    return NotAllowed(
        "The copies of this run's files are encrypted under another key. "
        f"Set {sealed.KEY_VARIABLE} as it was for the run."
    )


def lock(tx: Transaction) -> None:
    """Keep `sweep` away until the commit. Take it before coming to rely on a copy."""
    tx.execute("SELECT 1 FROM backstay_format WHERE version = 1 {for_key_share}")


def sweep(tx: Transaction) -> bool:
    """Remove some of the copies that no log or scan uses, and return whether there were any."""
    tx.rows("SELECT 1 FROM backstay_format WHERE version = 1 {for_update}")
    unheld = tx.rows(
        "SELECT digest FROM backstay_copies EXCEPT SELECT digest FROM backstay_copy_holders "
        "EXCEPT SELECT digest FROM backstay_scanned"
    )
    unused = {digest for (digest,) in unheld}
    bases = dict(tx.rows("SELECT digest, base FROM backstay_copies WHERE base <> ''"))
    for digest in bases.keys() - unused:
        while (digest := bases.get(digest)) in unused:
            unused.remove(digest)
    if len(unused) > _SWEPT_A_COMMIT:  # a base goes only once its deltas have
        unused = set(list(unused - set(bases.values()))[:_SWEPT_A_COMMIT])
    for some in chunks(sorted(unused)):
        tx.execute(f"DELETE FROM backstay_copies WHERE digest IN ({marks(some)})", *some)
    return bool(unused)
