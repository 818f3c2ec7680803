"""Threads: a history, a focus and a place in the log, with one run at a time."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

from backstay.core import deltas
from backstay.core.codec import pack, parse, unpack
from backstay.core.errors import RunDeposed
from backstay.core.rejections import ThreadMovedOn
from backstay.store import events, leases
from backstay.store.database import Transaction
from backstay.store.events import Event

_THREAD = "WHERE space = ? AND name = ?"
_WITHIN = "WHERE space = ? AND thread = ?"
_TURN = f"{_WITHIN} AND run = ?"
# A thread's last turn stays, since it tells whether the thread was left unfinished.
_PRUNED = """
    EXISTS (SELECT 1 FROM backstay_pruned WHERE id = backstay_turns.run) AND NOT EXISTS (
        SELECT 1 FROM backstay_threads t WHERE (t.space, t.name, t.run)
            = (backstay_turns.space, backstay_turns.thread, backstay_turns.run))
"""


@dataclass(frozen=True)
class ThreadState:
    """A thread as it stood when the workspace's log ended at `seq`."""

    history: bytes
    seen: int
    focus: frozenset[str]
    run: str | None
    """The run that last held the thread."""
    finished: bool
    """Whether that run's turn finished. True if there was none."""
    seq: int


def state(tx: Transaction, space: str, thread: str) -> ThreadState:
    return _loaded(tx, space, thread, _packed(tx, space, thread))


def last_ending(tx: Transaction, space: str, run: str, *, after: int) -> Event | None:
    """The latest event that says how an attempt at this run ended."""
    clauses = "seq > ? AND kind IN ('run.ended', 'run.paused', 'run.failed') ORDER BY seq DESC"
    endings = events.select(tx, space, clauses, after)
    return next((event for event in endings if event.data["run"] == run), None)


def start_of(tx: Transaction, space: str, thread: str, run: str) -> ThreadState | None:
    """The thread as `run` first found it."""
    start = tx.value(f"SELECT start FROM backstay_turns {_TURN}", space, thread, run)
    return None if start is None else _loaded(tx, space, thread, start)


def turn_of(tx: Transaction, space: str, run: str) -> tuple[str, int] | None:
    """The thread in which `run` had its turn, and where the log ended when that began."""
    row = tx.row("SELECT thread, start FROM backstay_turns WHERE space = ? AND run = ?", space, run)
    return None if row is None else (row[0], unpack(row[1])[-1])


def beginnings(tx: Transaction, tenant: str, run: str) -> list[tuple[str, int]]:
    """Each workspace in which `run` had a turn, and where its log ended when that began."""
    rows = tx.rows(
        "SELECT space, start FROM backstay_turns JOIN backstay_workspaces w ON w.id = space "
        "WHERE run = ? AND w.tenant = ?",
        *(run, tenant),
    )
    return [(space, unpack(start)[-1]) for space, start in rows]


def focus(tx: Transaction, space: str, thread: str) -> frozenset[str]:
    paths = tx.value(f"SELECT focus FROM backstay_threads {_THREAD}", space, thread)
    return frozenset(parse(paths or "[]"))


def place(tx: Transaction, space: str, thread: str) -> tuple[frozenset[str], int]:
    """The thread's focus, and the last `seq` that it has seen."""
    seen = tx.value(f"SELECT seen FROM backstay_threads {_THREAD}", space, thread)
    return focus(tx, space, thread), seen or 0


def names(tx: Transaction, space: str) -> list[str]:
    rows = tx.rows(
        "SELECT name FROM backstay_threads WHERE space = ? "
        "UNION SELECT thread FROM backstay_inbox WHERE space = ?",
        *(space, space),
    )
    return sorted(name for (name,) in rows)


def messages(tx: Transaction, space: str, thread: str, *, limit: int) -> list[Event]:
    """The latest messages, newest first."""
    addressed = f"SELECT seq FROM backstay_inbox {_WITHIN}"
    clauses = f"kind = ? AND seq IN ({addressed}) ORDER BY seq DESC LIMIT ?"
    return events.select(tx, space, clauses, "thread.message", space, thread, limit)


def runs(tx: Transaction, space: str, thread: str, *, limit: int) -> list[str]:
    """The ids of the latest recorded runs in the thread, newest first."""
    rows = tx.rows(
        f"SELECT id FROM backstay_runs WHERE id IN (SELECT run FROM backstay_turns {_WITHIN} "
        f"UNION SELECT run FROM backstay_chats {_WITHIN}) ORDER BY created_at + 0 DESC LIMIT ?",
        *(space, thread, space, thread, limit),
    )
    return [run for (run,) in rows]


def set_focus(tx: Transaction, space: str, thread: str, paths: Collection[str]) -> None:
    _create(tx, space, thread)
    listed = json.dumps(sorted(paths))
    tx.execute(f"UPDATE backstay_threads SET focus = ? {_THREAD}", listed, space, thread)


def claim(tx: Transaction, space: str, thread: str, run: str, lease: str) -> float | None:
    """Take the thread for `run`. If it is held, return its `leases.last_seen` instead."""
    _create(tx, space, thread)
    [(held, history)] = tx.rows(
        f"SELECT lease, history FROM backstay_threads {_THREAD} {{for_update}}", space, thread
    )
    if seen := leases.last_seen(tx, held):
        return seen
    turn = tx.row(f"SELECT finished, history FROM backstay_turns {_TURN}", space, thread, run)
    finished, left_at = turn or (False, history)
    if not finished and left_at != history:
        raise ThreadMovedOn(
            f"Run {run!r} cannot go on: a later run has added to thread {thread!r}. "
            "Start a new run."
        )
    if turn is None:
        tx.execute(
            "INSERT INTO backstay_turns VALUES (?, ?, ?, 0, ?, ?)",
            *(space, thread, run, history, _packed(tx, space, thread)),
        )
    leases.revoke(tx, held)
    leases.grant(tx, lease, f"{space}:{thread}")
    tx.execute(
        f"UPDATE backstay_threads SET lease = ?, run = coalesce(?, run) {_THREAD}",
        *(lease, None if finished else run, space, thread),  # a replay leaves no trace
    )
    return None


def save(
    tx: Transaction,
    space: str,
    thread: str,
    run: str,
    lease: str,
    *,
    history: bytes,
    seen: int,
    finished: bool,
    reopen: bool,
) -> None:
    """Save the turn's history, unless the turn has finished before."""
    version = tx.value(
        f"SELECT history FROM backstay_threads {_THREAD} AND lease = ? {{for_update}}",
        *(space, thread, lease),
    )
    if version is None or leases.is_inherited(lease):
        raise RunDeposed(f"Run {run!r} no longer holds thread {thread!r}, so it stops.")
    [(was_finished, left_at)] = tx.rows(
        f"SELECT finished, history FROM backstay_turns {_TURN}", space, thread, run
    )
    if was_finished and not (reopen and left_at == version):
        return
    if history != _history(tx, space, thread, version):
        version += 1
        delta = deltas.encode(history, _history(tx, space, thread, deltas.parent(version)))
        tx.execute(
            "INSERT INTO backstay_histories VALUES (?, ?, ?, ?)", space, thread, version, delta
        )
    tx.execute(
        f"UPDATE backstay_threads SET history = ?, seen = ? {_THREAD}", version, seen, space, thread
    )
    tx.execute(
        f"UPDATE backstay_turns SET finished = ?, history = ? {_TURN}",
        *(int(finished), version, space, thread, run),
    )


def release(tx: Transaction, space: str, thread: str, lease: str) -> None:
    if leases.is_inherited(lease):
        return
    tx.execute(
        f"UPDATE backstay_threads SET lease = NULL {_THREAD} AND lease = ?", space, thread, lease
    )
    leases.revoke(tx, lease)


def with_pruned_turns(tx: Transaction) -> list[tuple[str, str]]:
    return tx.rows(f"SELECT DISTINCT space, thread FROM backstay_turns WHERE {_PRUNED}")


def drop_pruned_turns(tx: Transaction, space: str, thread: str) -> None:
    """Remove pruned turns, and each old history that no other turn would be replayed from."""
    latest = tx.value(
        f"SELECT history FROM backstay_threads {_THREAD} {{for_update}}", space, thread
    )
    tx.execute(f"DELETE FROM backstay_turns {_WITHIN} AND {_PRUNED}", space, thread)
    starts = tx.rows(f"SELECT start FROM backstay_turns {_WITHIN}", space, thread)
    wanted = {latest, *(unpack(start)[0] for (start,) in starts)}
    needed = sorted({version for each in wanted for version in deltas.ancestry(each)})
    between = f"DELETE FROM backstay_histories {_WITHIN} AND version > ? AND version < ?"
    for low, high in pairwise(needed):
        tx.execute(between, space, thread, low, high)


def _create(tx: Transaction, space: str, thread: str) -> None:
    tx.execute(
        "INSERT INTO backstay_threads (space, name) VALUES (?, ?) ON CONFLICT DO NOTHING",
        *(space, thread),
    )


def _packed(tx: Transaction, space: str, thread: str) -> bytes:
    """The thread's state, with its history's version in place of the history."""
    row = tx.row(f"SELECT history, seen, focus, run FROM backstay_threads {_THREAD}", space, thread)
    version, seen, paths, run = row or (0, 0, "[]", None)
    finished = tx.value(f"SELECT finished FROM backstay_turns {_TURN}", space, thread, run) != 0
    return pack([version, seen, parse(paths), run, finished, events.last(tx, space)])


def _loaded(tx: Transaction, space: str, thread: str, packed: bytes) -> ThreadState:
    version, seen, paths, run, finished, seq = unpack(packed)
    history = _history(tx, space, thread, version)
    return ThreadState(history, seen, frozenset(paths), run, finished, seq)


def _history(tx: Transaction, space: str, thread: str, version: int | None) -> bytes:
    found = "SELECT delta FROM backstay_histories WHERE space = ? AND thread = ? AND version = ?"
    return deltas.decode(tx.value(found, space, thread, each) for each in deltas.ancestry(version))
