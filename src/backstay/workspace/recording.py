"""Logging a run's changes to a folder. File tools report theirs, and scans find a command's.

The folder is scanned before and after each command. What changes while a watch is open is the
run's. What changes at other times is a person's, and only brings the scan up to date. A watch is
committed before its command starts, so whoever scans next can close one that a kill left open.
"""

import os
import socket
import stat
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from pathlib import Path
from secrets import token_hex

from backstay.core import limits
from backstay.core.codec import digest
from backstay.core.entries import FileEntry, is_same
from backstay.core.masking import NOTHING, Masker, Rules, combined
from backstay.core.text import text_in
from backstay.store import SqlStore, copies, fences, folder_log, runs, scans, sealed, secret_digests
from backstay.store.copies import Copies
from backstay.store.database import Transaction
from backstay.store.folder_log import Author, LoggedChange, State
from backstay.store.scans import Masking, Stamped, Watch
from backstay.workspace import disk, repositories, scanning
from backstay.workspace.disk import Node
from backstay.workspace.scanning import Candidate, Listing, Scan

Plan = Mapping[str, tuple[Node | None, Node | None]]
"""By full path, what is there and what is to be."""

_BYTES_A_COMMIT, _PATHS_A_COMMIT = 8_000_000, 4_000


@dataclass(frozen=True)
class _Owner:
    """The run, author and step under which a scan's changes are logged."""

    watch: Watch
    by: Author
    step: int
    masker: Masker


class Recorder:
    """Logs one top-level run's changes to one folder. Its methods block, and take turns."""

    def __init__(self, store: SqlStore, run_id: str, folder: str, key: bytes) -> None:
        self._store, self._run, self.folder, self._key = store, run_id, folder, key
        self._scan = _scan_id(folder, key)
        self._version = ""
        self._known: dict[str, Stamped] = {}
        self._listings: dict[str, Listing] = {}
        self._written: dict[str, bool] | None = None
        self._room = limits.COPIED_BYTES
        self._turn = threading.Lock()

    def new_watch(self, by: scans.Watcher, masker: Masker, seconds: float) -> Watch:
        """A watch for `scan` to open. Until then, its `until` is the time limit of `seconds`."""
        place = self._run, self._scan, self.folder
        return Watch(token_hex(6), *place, by, _masking_of(masker), seconds)

    def scan(
        self,
        masker: Masker | None,
        *,
        opening: Watch | None = None,
        closing: Watch | None = None,
        has_jobs: bool | None = None,
    ) -> None:
        """Log what has changed under the open watches, and close those whose runs have died.

        Args:
            masker: The run's, if this is its process.
            has_jobs: Whether the folder is still to be watched for background jobs, if known.
        """
        if has_jobs and masker:
            opening = self.new_watch("job", masker, limits.MAX_COMMAND_SECONDS)

        def is_over(watch: Watch) -> bool:
            is_job = has_jobs is not None and (watch.run, watch.by) == (self._run, "job")
            return is_job or (closing is not None and watch.id == closing.id)

        with self._turn, disk.folder_lock(self.folder, limits.LOCK_WAIT_SECONDS):
            while True:
                with suppress(scans.Outdated):
                    return self._scan_once(masker, opening, is_over)

    def log(self, plan: Plan, masker: Masker, state: State = "written") -> None:
        """Log what a file tool is about to do, with the folders that it creates on the way."""
        while True:
            is_watched = state == "written" and self._store.read_sync(scans.open_in, self._scan)
            if is_watched:
                self.scan(masker)  # what a command has done so far comes first
            with self._turn, suppress(scans.Outdated):
                batch = _Batch(self._store, self._key, _Shown(limits.FILE_BYTES * 2))
                for full_path, nodes in plan.items():
                    path = os.path.relpath(full_path, self.folder)
                    old, new = map(batch.entry, nodes)
                    batch.log(LoggedChange(self.folder, path, old, new, state=state), masker)
                    if self._written is not None:
                        self._written[path] = new is not None
                    if is_watched:
                        batch.scanned[path] = new and (scanning.UNSURE, new)
                return self._commit(batch, self._run, None, is_scan=bool(is_watched))

    def _scan_once(
        self, masker: Masker | None, opening: Watch | None, is_over: Callable[[Watch], bool]
    ) -> None:
        watches, dead, owner = self._store.read_sync(self._load, masker)
        if dead:
            for run_id in {watch.run for watch in dead}:
                self._store.write_sync(scans.note_death, run_id)
            watches, dead, owner = self._store.read_sync(self._load, masker)
        scan = Scan(self.folder, self._known, self._listings, bool(watches), self._written or {})
        run_id, step = (owner.watch.run, owner.step) if owner else (self._run, 0)
        batches = self._batches(scan, owner)
        batch = next(batches)
        with ThreadPoolExecutor(1) as writer:  # commits one batch while the next is read
            while batch.is_full:
                commit = writer.submit(copy_context().run, self._commit, batch, run_id, step)
                batch = next(batches)
                commit.result()
        heads, indexes = self._git_state(scan)
        over = [watch for watch in watches if watch in dead or is_over(watch)]

        def save_watches(tx: Transaction) -> None:
            for watch in over:
                caveats = list(_caveats(watch, scan, heads, indexes))
                moved = {top: was for top, was in watch.heads.items() if heads.get(top) != was}
                closed = replace(watch, heads=moved, indexes={}, caveats=caveats)
                scans.save_watch(tx, closed, is_open=False)
            if opening:
                run, now = runs.get(tx, self._run), time.time()
                until = now + opening.until + limits.LAST_WRITE_SECONDS
                start = replace(opening, attempt=run.attempts, step=run.steps, began=now)
                start = replace(start, until=until, heads=heads, indexes=indexes)
                scans.save_watch(tx, start, is_open=True)

        self._commit(batch, run_id, step, then=save_watches)

    def _batches(self, scan: Scan, owner: _Owner | None) -> Iterator["_Batch"]:
        """What a scan has found, ready to be committed. All but the last batch are full."""
        shown = _Shown(limits.MASKED_BYTES)
        batch = _Batch(self._store, self._key, shown)
        for path, found, node in self._read_changes(scan):
            was = self._known.get(path)
            old, new = was and was[1], batch.entry(node, known=was and was[1])
            batch.scanned[path] = (found.stamp, new) if found and new else None
            if owner and not is_same(old, new):
                is_late = owner.by == "cut off" and _is_later(found, owner.watch.until)
                by: Author = "late" if is_late else owner.by
                batch.log(LoggedChange(self.folder, path, old, new, by), owner.masker)
            if batch.is_full:
                batch.copies.pack()
                yield batch
                batch = _Batch(self._store, self._key, shown)
        yield batch

    def _load(
        self, tx: Transaction, masker: Masker | None
    ) -> tuple[list[Watch], list[Watch], _Owner | None]:
        """Load the stored scan. Returns the open watches, the dead ones, and the changes' owner."""
        if (version := scans.version(tx, self._scan)) != self._version:
            self._known, self._version = scans.load(tx, self._scan), version
        if self._written is None:
            own = (it for it in folder_log.own_changes(tx, self._run) if it.folder == self.folder)
            self._written = {it.path: it.new is not None for it in own if it.by == "tool"}
        if not (watches := scans.open_in(tx, self._scan)):
            return [], [], None
        rows = {watch.run: runs.get(tx, watch.run) for watch in watches}
        dead = [
            watch
            for watch in watches
            if (rows[watch.run].status, rows[watch.run].attempts) != ("running", watch.attempt)
        ]
        watch = min(watches, key=lambda it: (it not in dead, it.by == "job", it.run != self._run))
        if masker is None or watch.run != self._run:
            masker = combined(masker or NOTHING, _masker_from_outside(tx, watch))
        if watch in dead:
            return watches, dead, _Owner(watch, "cut off", watch.step, masker)
        by: Author = "overlap" if len(rows) > 1 else watch.by
        return watches, dead, _Owner(watch, by, rows[watch.run].steps, masker)

    def _read_changes(self, scan: Scan) -> Iterator[tuple[str, Candidate | None, Node | None]]:
        """Each path that may have changed, with what it holds. Small files get room first."""
        room = self._room
        if not scan.is_watched and scan.changed:
            kept = (it[1].size for path, it in self._known.items() if path not in scan.changed)
            room = limits.COPIED_BYTES - sum(kept)
        excess = set()
        for size, path in sorted((it.status.st_size, path) for path, it in scan.changed.items()):
            if not scan.changed[path].unkept and size > limits.ALWAYS_COPIED_BYTES:
                room -= size
                excess.update([path] * (room < 0))
        if scan.is_watched:
            self._room = max(room, 0)
        yield from ((path, None, None) for path in sorted(scan.gone))
        for path, found in scan.changed.items():
            full_path = f"{self.folder}/{path}"
            is_excess = path in excess and not stat.S_ISDIR(found.status.st_mode)
            try:
                node = disk.node_at(
                    full_path, found.status, "excess" if is_excess else found.unkept
                )
            except FileNotFoundError:
                node = None
            except OSError:
                node = disk.node_at(full_path, found.status, "unreadable")
            yield path, found, node

    def _git_state(self, scan: Scan) -> tuple[dict[str, str], dict[str, int]]:
        found = [repositories.at(Path(self.folder, path)) for path in scan.repositories]
        found.append(next(repositories.around(Path(self.folder)), None))
        heads, indexes = {}, {}
        for each in filter(None, found):
            heads[str(each.top)] = repositories.head_of(each)
            with suppress(OSError):
                indexes[str(each.top)] = (each.git_dir / "index").stat().st_mtime_ns
        return heads, indexes

    def _commit(
        self,
        batch: "_Batch",
        run_id: str,
        step: int | None,
        *,
        is_scan: bool = True,
        then: Callable[[Transaction], None] = lambda tx: None,
    ) -> None:
        version = token_hex(8)

        def write(tx: Transaction) -> None:
            if batch.changes:  # first, as the run's other writes lock its row before all else
                at = runs.lock(tx, run_id).steps if step is None else step
                folder_log.append(tx, run_id, [replace(it, step=at) for it in batch.changes])
            batch.copies.save(tx)
            if is_scan:
                scans.update(tx, self._scan, (self._version, version), batch.scanned)
            then(tx)

        batch.copies.pack()
        self._store.write_sync(fences.around(write))
        if is_scan:
            self._version = version
            for path, stamped in batch.scanned.items():
                if stamped:
                    self._known[path] = stamped
                else:
                    self._known.pop(path, None)


@dataclass
class _Shown:
    """Maps the digest of a content to that of its masked form. `room` is the bytes left to mask."""

    room: int
    digests: dict[str, str] = field(default_factory=dict)


class _Batch:
    """What goes into one commit."""

    def __init__(self, store: SqlStore, key: bytes, shown: _Shown) -> None:
        self.copies, self._shown = Copies(store, key), shown
        self.changes: list[LoggedChange] = []
        self.scanned: dict[str, Stamped | None] = {}

    @property
    def is_full(self) -> bool:
        return self.copies.size > _BYTES_A_COMMIT or len(self.scanned) >= _PATHS_A_COMMIT

    def entry(self, node: Node | None, known: FileEntry | None = None) -> FileEntry | None:
        if node is None or not node.has_data:
            return node and node.entry("")
        copy = self.copies.digest(node.data)
        if not (known and known.copy == copy):
            self.copies.add(node.data, copy)
        return node.entry(copy)

    def log(self, change: LoggedChange, masker: Masker) -> None:
        old = self._with_shown(change.old, masker, like=None)
        new = self._with_shown(change.new, masker, like=old)
        self.changes.append(replace(change, old=old, new=new))

    def _with_shown(
        self, entry: FileEntry | None, masker: Masker, like: FileEntry | None
    ) -> FileEntry | None:
        """Add the masked content, so that whoever shows a diff needs neither masker nor key."""
        if entry is None or not entry.copy:
            return entry
        digests = self._shown.digests
        if entry.copy not in digests:
            self._shown.room -= 0 if masker is NOTHING else entry.size
            is_shown = self._shown.room >= 0
            data = _masked(self.copies.read(entry.copy), masker) if is_shown else None
            base = like.shown if like else ""
            digests[entry.copy] = "" if data is None else self.copies.add_shown(data, base)
        return entry._replace(shown=digests[entry.copy])


def catch_up(store: SqlStore, run_id: str, masker: Masker | None = None) -> None:
    """Log what a command did that a kill cut off, if the folder is here."""
    run = store.read_sync(runs.get, run_id)
    for watch in store.read_sync(scans.of_run, run_id, only_open=True):
        is_live = (run.status, run.attempts) == ("running", watch.attempt)
        if is_live or not os.path.isdir(watch.folder):
            continue
        key = sealed.private_key() if watch.masking else b""
        if not watch.scan.endswith(_key_print(key)):
            raise copies.wrong_key()
        recorder = Recorder(store, run_id, watch.folder, key)
        recorder._scan = watch.scan  # the folder may now be mounted in another container
        recorder.scan(masker if masker and masker.private_key() == key else None)


def _masked(data: bytes, masker: Masker) -> bytes | None:
    """The content that may be shown. What is not text cannot be masked, and has none."""
    if masker is NOTHING:
        return data
    if (text := text_in(data)) is None:
        return None
    masked = masker.mask(text)
    return data if masked == text else masked.encode(errors="replace")


def _masking_of(masker: Masker) -> Masking:
    return "" if masker is NOTHING else "pii" if masker.spans("mail ann@corp.org") else "secrets"


def _masker_from_outside(tx: Transaction, watch: Watch) -> Masker:
    """As much of a run's masker as another process can rebuild."""
    if not watch.masking:
        return NOTHING
    formats = Rules(tuple, tokens=True, pii=watch.masking == "pii", private_key=sealed.private_key)
    return combined(formats, secret_digests.masker_for(tx, watch.run))


def _scan_id(folder: str, key: bytes) -> str:
    """The id of a folder's scan. Machines may have different folders at one path."""
    inode = os.stat(folder).st_ino if os.path.isdir(folder) else 0
    return digest([socket.gethostname(), folder, inode])[:12] + _key_print(key)


def _key_print(key: bytes) -> str:
    return digest(b"scan:" + key)[:4]


def _is_later(found: Candidate | None, moment: float) -> bool:
    """Whether a file last changed after `moment`. A folder's time follows what is in it."""
    return bool(found and not stat.S_ISDIR(found.status.st_mode) and found.status.st_ctime > moment)


def _caveats(
    watch: Watch, scan: Scan, heads: Mapping[str, str], indexes: Mapping[str, int]
) -> Iterator[str]:
    for top, was in watch.heads.items():
        if (now := heads.get(top, was)) != was:
            yield f"Git's HEAD in {top} moved from {was} to {now}. Undo leaves git's history alone."
        elif indexes.get(top) != watch.indexes.get(top):
            yield (
                f"Git's index in {top} was written, and undo leaves it alone. `git status` shows "
                "what is staged, and `git reset` unstages all of it."
            )
    closed = [f"{path}/" for path, why in scan.closed.items() if why not in ("cache", "git")]
    if closed:
        yield f"What commands did inside these is not on record: {folder_log.listed(closed)}."
