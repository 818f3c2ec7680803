"""The journal: what each step of a run returned, and the in-memory files that go with it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from backstay.core.codec import Damaged, compress, decompress, unpack, well_typed
from backstay.core.masking import NOTHING, Masker
from backstay.core.text import TextFile
from backstay.store import sealed
from backstay.store.database import Transaction

State = Literal["started", "raised", "paused", "done"]
FileState = bytes | Literal["folder", "removed"]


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


def save(tx: Transaction, run_id: str, entry: Entry) -> None:
    tx.execute(
        "INSERT INTO backstay_journal VALUES (?, ?, ?, ?, ?, ?) "
        "ON CONFLICT (run, number) DO UPDATE SET state = excluded.state, data = excluded.data",
        *(run_id, entry.number, entry.step, entry.key, entry.state, entry.data),
    )


def load(
    tx: Transaction, run_id: str, *, from_step: int = 0, to_step: int = 2**31 - 1
) -> list[Entry]:
    rows = tx.rows(
        "SELECT number, step, key, state, data FROM backstay_journal "
        "WHERE run = ? AND step BETWEEN ? AND ? ORDER BY number",
        *(run_id, from_step, to_step),
    )
    return [well_typed(Entry(*row)) for row in rows]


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
    tx: Transaction, run_id: str, files: Mapping[str, FileState], masker: Masker
) -> None:
    """Save in-memory files. They must come back exact, so one with a secret is encrypted."""
    for path, state in files.items():
        kind, data = ("file", compress(state)) if isinstance(state, bytes) else (state, None)
        if data and isinstance(state, bytes) and _holds_secret(state, masker):
            kind, data = "sealed", sealed.seal(masker.private_key(), path, data)
        tx.execute(
            "INSERT INTO backstay_run_files VALUES (?, ?, ?, ?) "
            "ON CONFLICT (run, path) DO UPDATE SET kind = excluded.kind, data = excluded.data",
            *(run_id, path.encode(errors="surrogatepass"), kind, data),
        )


def load_files(tx: Transaction, run_id: str, key: Callable[[], bytes]) -> dict[str, FileState]:
    rows = tx.rows("SELECT path, kind, data FROM backstay_run_files WHERE run = ?", run_id)
    files: dict[str, FileState] = {}
    for name, kind, data in rows:
        path = name.decode(errors="surrogatepass")
        if kind == "sealed":
            data = sealed.opened(key(), path, data)
        files[path] = kind if data is None else decompress(data)
    return files


def _holds_secret(data: bytes, masker: Masker) -> bool:
    if masker is NOTHING:
        return False
    file = TextFile.decode(data)
    return bool(masker.spans(file.text if file else data.decode("latin-1")))
