"""A `Store` that lives in the task state store.

It is an SQLite database in memory. The statements that changed it are copied to Airflow, and a
later attempt runs them again. So the journal, the ledger and approvals work as they do anywhere.
The statements that made the tables are among them, so a later release rebuilds the database as it
was, and then migrates it like any store.

Round trips are the cost. Commits are sent together, before a request or a tool depends on them or
else a moment later. Each send rewrites the last part until that is full, which leaves few parts
to read on a retry and to delete at the end.
"""

import json
import os
import re
import sqlite3
import threading
import time
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from backstay.airflow.state import TaskState
from backstay.core import limits
from backstay.core.errors import StoreError
from backstay.store.database import Database, Mode, T, Transaction, Wait
from backstay.store.sqlite import SQLite, SQLiteConnection
from backstay.store.store import Pool
from backstay.workspace import Store

# A lease dies with its process. Airflow fences that process out, by refusing its writes.
_NOT_COPIED = re.compile(r"\s*(SELECT\b|(INSERT INTO|UPDATE|DELETE FROM) backstay_leases\b)")


class MirroredStore(Store):
    """A store that is copied to the task's state. If `held`, only when `send` is called."""

    keeps_copies = False  # no command can undo from the task's state, and a folder would flood it

    def __init__(self, state: TaskState, prefix: str, *, held: bool = False) -> None:
        self.prefix = prefix
        self.is_held = held
        self._log = _StatementLog(state, prefix, held)
        self._pid = os.getpid()
        super().__init__(prefix)

    @property
    def part_count(self) -> int:
        return self._log.count

    def send(self) -> None:
        self._log.send()

    async def flush(self) -> None:
        if not self.is_held:
            await self._in_thread(self.send)

    def _open(self) -> Pool:
        if self._pid != os.getpid():
            raise StoreError("Only the task's own process can use its state, not a fork of it.")
        return Pool(_MemoryDatabase(self._log), *self._timeouts)


class _StatementLog:
    """Transactions as lines of JSON, compressed into numbered values of the task state store."""

    def __init__(self, state: TaskState, prefix: str, held: bool) -> None:
        self.prefix = prefix
        self.count = 0
        self.failure: StoreError | None = None
        self._state = state
        self._held = held
        self._unsent: list[bytes] = []
        self._sending = threading.Lock()
        self._timer: threading.Timer | None = None
        self._compressor = zlib.compressobj()
        self._open_part = b""

    def load(self) -> list[bytes]:
        parts = self._state.parts(self.prefix)
        self.count = len(parts)
        return [
            line
            for part in parts
            for line in zlib.decompressobj().decompress(b64decode(part)).splitlines()
        ]

    def add(self, line: bytes) -> None:
        self._unsent.append(line)
        if self._timer is None and not self._held:
            self._timer = timer = threading.Timer(limits.MIRROR_DELAY_SECONDS, self._send_quietly)
            timer.daemon = True
            timer.start()

    def send(self) -> None:
        with self._sending:
            timer, self._timer = self._timer, None
            if timer is not None:
                timer.cancel()
            while self._unsent and self.failure is None:
                self._send_part()
            if self.failure is not None:
                raise self.failure

    def _send_quietly(self) -> None:
        with suppress(StoreError):  # the next transaction reports it
            self.send()

    def _send_part(self) -> None:
        if not self._open_part:
            self.count += 1
        while self._unsent and len(self._open_part) < limits.MIRROR_PART_BYTES:
            line = self._unsent.pop(0) + b"\n"
            self._open_part += self._compressor.compress(line)
            self._open_part += self._compressor.flush(zlib.Z_SYNC_FLUSH)
        try:
            self._state.set(f"{self.prefix}/{self.count - 1}", b64encode(self._open_part).decode())
        except Exception as error:
            self.failure = StoreError(f"Airflow's task state store cannot be written: {error}")
        if len(self._open_part) >= limits.MIRROR_PART_BYTES:
            self._compressor, self._open_part = zlib.compressobj(), b""


class _MemoryDatabase(SQLite):
    """SQLite in memory. It is rebuilt from the log, and adds each commit to it."""

    def __init__(self, log: _StatementLog) -> None:
        super().__init__(Path(log.prefix))
        self._log = log
        self._turn = threading.Lock()
        self._connection = SQLiteConnection(
            ":memory:", isolation_level=None, check_same_thread=False
        )
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # stored SQL opens no file
        try:
            super().attempt(partial(_replay, lines=log.load()), "write")
        except (ValueError, TypeError, zlib.error, StoreError) as error:
            raise StoreError(
                f"The task state under {log.prefix!r} cannot be read: {error}. To start afresh, "
                "delete the task's state."
            ) from error

    @property
    def writes_at_once(self) -> bool:
        return False  # writers share the one connection, and wait for it

    def connect(self) -> SQLiteConnection:
        return self._connection

    def close(self) -> None:
        """The one connection is the database."""

    def holder(self, tx: Transaction) -> None:
        """No other process sees these leases."""

    def attempt(self, work: Callable[[Transaction], T], mode: Mode, wait: Wait = "patiently") -> T:
        if self._log.failure is not None:
            raise self._log.failure
        with self._turn:
            recording = _RecordingTransaction(self, self._connection)
            result = super().attempt(lambda _: work(recording), mode)
            for action in recording.after_commit:
                action()
            if recording.statements:
                line = json.dumps([time.time(), recording.statements], default=_from_bytes)
                self._log.add(line.encode())
        return result


class _RecordingTransaction(Transaction):
    """Collects the statements that are to be copied."""

    def __init__(self, database: Database, connection: SQLiteConnection) -> None:
        super().__init__(database, connection)
        self.statements: list[tuple[str, tuple[object, ...]]] = []

    def _cursor(self, sql: str, parameters: tuple[object, ...]) -> Any:
        cursor = super()._cursor(sql, parameters)
        if not _NOT_COPIED.match(sql):
            self.statements.append((sql, parameters))
        return cursor


def _replay(tx: Transaction, lines: list[bytes]) -> None:
    for line in lines:
        at, statements = json.loads(line, object_hook=_to_bytes)
        for sql, parameters in statements:
            tx.rows(sql.replace("{now}", repr(at)), *parameters)


def _from_bytes(value: bytes) -> dict[str, str]:
    return {"bytes": b64encode(value).decode()}


def _to_bytes(value: dict[str, str]) -> bytes:
    return b64decode(value["bytes"])
