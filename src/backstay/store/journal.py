"""The journal: what each step of a run returned, and the in-memory files that go with it."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from types import EllipsisType
from typing import Any, Literal

from backstay.core import deltas
from backstay.core.codec import Damaged, compress, decompress, unpack, well_typed
from backstay.core.errors import NotForkable
from backstay.core.masking import NOTHING, Masker
from backstay.core.text import TextFile
from backstay.store import sealed
from backstay.store.database import Transaction

State = Literal["started", "raised", "paused", "done"]
FileState = bytes | Literal["folder", "removed"]
_Stored = tuple[str, bytes | None]
"""A file's kind and data, as its row has them."""
_Shown = bytes | EllipsisType | None
"""A file's content, `...` if that is encrypted, or None if there is no such file."""

OPAQUE = "backstay:bytes"
"""The key of encoded or encrypted bytes in a record, which masking passes over."""
ENVELOPE = "a step"
LAST_STEP = 2**31 - 1
_HARMLESS = ("read", "ls", "glob", "grep", "todo", "ask_user")
_FILE_LOG = "FROM backstay_run_file_log WHERE run = ? AND path = ?"


class _Record(dict[str, Any]):
    """An entry's content. A missing key raises `Damaged`."""

    def __missing__(self, key: str) -> Any:
        raise Damaged("The record of a step", reason=f"it has no {key!r}")


@dataclass(frozen=True, slots=True)
class Entry:
    """A row of the journal: one recorded piece of a step's work."""

    number: int
    step: int
    key: str
    state: State
    data: bytes

    @property
    def kind(self) -> str:
        return self.key.partition(":")[0]

    def content(self) -> dict[str, Any]:
        try:
            return _Record(unpack(self.data))
        except (Damaged, TypeError, ValueError) as error:
            reason = getattr(error, "reason", error)
            raise Damaged(f"The record of step {self.step}", reason=reason) from error


@dataclass(frozen=True)
class WorkspacePlace:
    """Where a run has its files: pydantic-ai's reference to its workspace."""

    provider: str
    id: str

    @property
    def is_folder(self) -> bool:
        return self.provider == "local"

    def as_recorded(self) -> dict[str, Any]:
        """The record of the operation with which a run opens this workspace."""
        return {"text": self.id if self.is_folder else "/", "ref": asdict(self)}


MEMORY = WorkspacePlace("backstay", "memory")


def first_of_workspace(entries: Iterable[Entry]) -> Entry | None:
    return next((entry for entry in entries if entry.kind == "workspace"), None)


def place_of(entries: Iterable[Entry], masker: Masker = sealed.FORMATS) -> WorkspacePlace | None:
    first = first_of_workspace(entries)
    return WorkspacePlace(**opened(first, masker)["value"]["ref"]) if first else None


def place(tx: Transaction, run_id: str) -> WorkspacePlace | None:
    """Where a run has its files, if it has opened a workspace."""
    return place_of(at(tx, run_id, 0))


def delivered(entries: Iterable[Entry]) -> set[int]:
    """The `seq` of each message that was sent to the model with these entries' requests."""
    inputs = (entry.content()["inputs"] for entry in entries if entry.kind == "model")
    return {seq for given in inputs for seq, _ in given.get("messages", ())}


def opened(entry: Entry, masker: Masker) -> dict[str, Any]:
    """The record in an entry that may be encrypted."""

    def plain(data: Any) -> Any:
        if not (isinstance(data, dict) and OPAQUE in data):
            return data
        return json.loads(sealed.from_envelope(data[OPAQUE], ENVELOPE, masker))

    # Formats 1 and 2 encrypted only the value of a workspace's operation.
    return {name: plain(value) for name, value in plain(entry.content()).items()}


def save(tx: Transaction, run_id: str, entry: Entry) -> None:
    tx.execute(
        "INSERT INTO backstay_journal VALUES (?, ?, ?, ?, ?, ?) "
        "ON CONFLICT (run, number) DO UPDATE SET state = excluded.state, data = excluded.data",
        *(run_id, entry.number, entry.step, entry.key, entry.state, entry.data),
    )


def load(
    tx: Transaction, run_id: str, *, from_step: int = 0, to_step: int = LAST_STEP
) -> list[Entry]:
    rows = tx.rows(
        "SELECT number, step, key, state, data FROM backstay_journal "
        "WHERE run = ? AND step BETWEEN ? AND ? ORDER BY number",
        *(run_id, from_step, to_step),
    )
    return [well_typed(Entry(*row)) for row in rows]


def at(tx: Transaction, run_id: str, step: int) -> list[Entry]:
    return load(tx, run_id, from_step=step, to_step=step)


def finished(tx: Transaction, run_id: str | None, steps: range) -> list[int]:
    """The numbers of the entries at these steps that will never change."""
    rows = tx.rows(
        "SELECT number FROM backstay_journal "
        "WHERE run = ? AND state = 'done' AND step BETWEEN ? AND ? ORDER BY number",
        *(run_id, steps.start, steps.stop - 1),
    )
    return [number for (number,) in rows]


def text(tx: Transaction, run_id: str | None, numbers: list[int]) -> bytes:
    """The joined content of these entries, which other values are compressed against."""
    if not numbers:
        return b""
    between = "SELECT number, data FROM backstay_journal WHERE run = ? AND number BETWEEN ? AND ?"
    found = dict(tx.rows(between, run_id, numbers[0], numbers[-1]))
    if missing := set(numbers) - found.keys():
        raise Damaged(f"The journal of run {run_id!r}", reason=f"entry {min(missing)} is missing")
    return b"".join(decompress(found[number]) for number in numbers)


def save_files(
    tx: Transaction,
    run_id: str,
    step: int,
    files: Mapping[str, FileState],
    given: Mapping[str, FileState],
    masker: Masker,
) -> None:
    """Save in-memory files, and log their earlier contents for forks. `given` are the originals."""
    for path, state in files.items():
        key, new = (run_id, path.encode(errors="surrogatepass")), _stored(path, state, masker)
        old = tx.row("SELECT kind, data FROM backstay_run_files WHERE run = ? AND path = ?", *key)
        kind, data = old or _stored(path, given.get(path, "removed"), masker)
        if kind == new[0] == "file" and data and isinstance(state, bytes):
            kind, data = "delta", deltas.encode(decompress(data), state)
        tx.execute(
            "INSERT INTO backstay_run_file_log "
            f"VALUES (?, ?, (SELECT coalesce(max(number), 0) + 1 {_FILE_LOG}), ?, ?, ?)",
            *(*key, *key, step, kind, data),
        )
        _put_file(tx, *key, new)


def copy_files(tx: Transaction, source: str, run_id: str, step: int | None) -> None:
    """Copy the in-memory files to a new run as they were after `step`, or with None as they are."""
    files = _files(tx, source)
    unlogged = (path for path, _ in files if not tx.row(f"SELECT 1 {_FILE_LOG}", source, path))
    if step is not None and any(unlogged) and not _is_copy(tx, source):
        check_unchanged(tx, source, step)
    for path, file in files:
        if step is not None:
            file = _taken_back(tx, source, path, file, step)
            earlier = f"SELECT ?, path, number, step, kind, data {_FILE_LOG} AND step <= ?"
            tx.execute(f"INSERT INTO backstay_run_file_log {earlier}", run_id, source, path, step)
        _put_file(tx, run_id, path, file)


def _is_copy(tx: Transaction, run_id: str) -> bool:
    """Whether the run is a fork or a follow-up, whose copied files are not in its log."""
    return tx.row("SELECT 1 FROM backstay_branches WHERE run = ?", run_id) is not None


def file_changes(tx: Transaction, run_id: str) -> Iterator[tuple[str, _Shown, _Shown]]:
    """Each in-memory file that a run has changed, with its content before and after."""

    def shown(file: _Stored) -> _Shown:
        return ... if file[0] == "sealed" else file[1] and decompress(file[1])

    for path, file in _files(tx, run_id):
        if (first := _taken_back(tx, run_id, path, file, -1)) != file:
            yield _relative(path), shown(first), shown(file)


def paths_by_step(tx: Transaction, run_id: str) -> dict[int, list[str]]:
    """The in-memory files and folders that each step changed."""
    found = defaultdict(list)
    changed = "SELECT DISTINCT step, path FROM backstay_run_file_log WHERE run = ? ORDER BY path"
    for step, path in tx.rows(changed, run_id):
        found[step].append(_relative(path))
    return found


def _relative(path: bytes) -> str:
    return path.decode(errors="surrogatepass").removeprefix("/")


def _files(tx: Transaction, run_id: str) -> list[tuple[bytes, _Stored]]:
    rows = tx.rows("SELECT path, kind, data FROM backstay_run_files WHERE run = ?", run_id)
    return [(path, (kind, data)) for path, kind, data in rows]


def _taken_back(tx: Transaction, run_id: str, path: bytes, file: _Stored, step: int) -> _Stored:
    """A file without the changes that came after a step."""
    later = f"SELECT kind, data {_FILE_LOG} AND step > ? ORDER BY number DESC"
    for kind, data in tx.rows(later, run_id, path, step):
        if kind == "delta":
            kind, data = "file", compress(deltas.decode([data], decompress(file[1] or b"")))
        file = kind, data
    return file


def check_unchanged(tx: Transaction, run_id: str, step: int) -> None:
    """Refuse a fork before the last change to a run's files: formats 1 and 2 kept no history."""
    calls = (entry for entry in load(tx, run_id, from_step=step + 1) if entry.kind == "tool")
    if later := [entry.step for entry in calls if entry.content()["name"] not in _HARMLESS]:
        raise NotForkable(
            f"An earlier version of Backstay stored run {run_id!r}, and did not keep its files by "
            f"step. It can be forked from step {max(later)} on."
        )


def _stored(path: str, state: FileState, masker: Masker) -> _Stored:
    """A file as it is stored. It must come back exact, so one with a secret is encrypted."""
    if not isinstance(state, bytes):
        return state, None
    if _holds_secret(state, masker):
        return "sealed", sealed.seal(masker.private_key(), path, compress(state))
    return "file", compress(state)


def _put_file(tx: Transaction, run_id: str, path: bytes, file: _Stored) -> None:
    tx.execute(
        "INSERT INTO backstay_run_files VALUES (?, ?, ?, ?) "
        "ON CONFLICT (run, path) DO UPDATE SET kind = excluded.kind, data = excluded.data",
        *(run_id, path, *file),
    )


def load_files(tx: Transaction, run_id: str, key: Callable[[], bytes]) -> dict[str, FileState]:
    files: dict[str, Any] = {}
    for name, (kind, data) in _files(tx, run_id):
        path = name.decode(errors="surrogatepass")
        if kind == "sealed" and data:
            data = sealed.opened(key(), path, data)
        files[path] = kind if data is None else decompress(data)
    return files


def _holds_secret(data: bytes, masker: Masker) -> bool:
    if masker is NOTHING:
        return False
    file = TextFile.decode(data)
    return bool(masker.spans(file.text if file else data.decode("latin-1")))
