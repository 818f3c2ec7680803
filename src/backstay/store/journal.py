"""The journal: what each step of a run returned, and the in-memory files that go with it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from backstay.core.packing import compress, decompress, unpack
from backstay.store.database import Transaction

State = Literal["started", "raised", "paused", "done"]
FileState = bytes | Literal["folder", "removed"]


@dataclass(frozen=True, slots=True)
class Entry:
    number: int
    step: int
    key: str
    state: State
    data: bytes

    @property
    def kind(self) -> str:
        return self.key.partition(":")[0]

    def content(self) -> dict[str, Any]:
        return dict(unpack(self.data))


def save(tx: Transaction, run_id: str, entry: Entry) -> None:
    tx.execute(
        "INSERT INTO backstay_journal VALUES (?, ?, ?, ?, ?, ?) "
        "ON CONFLICT (run, number) DO UPDATE SET state = excluded.state, data = excluded.data",
        *(run_id, entry.number, entry.step, entry.key, entry.state, entry.data),
    )


def load(tx: Transaction, run_id: str, *, from_step: int = 0) -> list[Entry]:
    rows = tx.rows(
        "SELECT number, step, key, state, data FROM backstay_journal "
        "WHERE run = ? AND step >= ? ORDER BY number",
        run_id,
        from_step,
    )
    return [Entry(*row) for row in rows]


def save_files(tx: Transaction, run_id: str, files: Mapping[str, FileState]) -> None:
    for path, state in files.items():
        kind, data = ("file", compress(state)) if isinstance(state, bytes) else (state, None)
        tx.execute(
            "INSERT INTO backstay_run_files VALUES (?, ?, ?, ?) "
            "ON CONFLICT (run, path) DO UPDATE SET kind = excluded.kind, data = excluded.data",
            *(run_id, path.encode(errors="surrogatepass"), kind, data),
        )


def load_files(tx: Transaction, run_id: str) -> dict[str, FileState]:
    rows = tx.rows("SELECT path, kind, data FROM backstay_run_files WHERE run = ?", run_id)
    return {
        path.decode(errors="surrogatepass"): decompress(data) if kind == "file" else kind
        for path, kind, data in rows
    }
