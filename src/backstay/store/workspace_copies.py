"""Copying a shared workspace as it was after a step of a run, for a fork to work in.

A run's marks say where the workspace's log ended after each of its steps.
"""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import replace

from backstay.core import deltas
from backstay.core.codec import unpack
from backstay.store import artifacts, events, proposals, threads, workspaces
from backstay.store.database import Transaction


def copy(tx: Transaction, old: str, tenant: str, name: str, seq: int) -> list[str]:
    """Create the workspace `name`, with the log and versions up to `seq`. Returns its paths."""
    new = workspaces.identify(tenant, name)
    workspaces.lock(tx, tenant, name)
    log = events.select(tx, old, "seq <= ? ORDER BY seq", seq)
    events.copy(tx, log, new, seq)
    heads = tx.rows(
        "SELECT path, max(version), max(seq) FROM backstay_revisions "
        "WHERE space = ? AND seq <= ? GROUP BY path",
        *(old, seq),
    )
    for path, version, changed_at in heads:
        tx.execute(
            "INSERT INTO backstay_revisions SELECT ?, path, version, action, actor, size, type, "
            "merged, proposal, seq, at, ?, writer, nth_by_writer, delta FROM backstay_revisions "
            "WHERE space = ? AND path = ? AND version <= ?",
            *(new, artifacts.identify(new, path.decode()), old, path, version),
        )
        tx.execute(
            "INSERT INTO backstay_artifacts VALUES (?, ?, ?, ?)", new, path, version, changed_at
        )
    # These are today's, so that a fork is no way around a rule that was added since.
    rules = "SELECT ?, scope, target FROM backstay_policies WHERE space = ?"
    tx.execute(f"INSERT INTO backstay_policies {rules}", new, old)
    messages = "SELECT ?, thread, seq FROM backstay_inbox WHERE space = ? AND seq <= ?"
    tx.execute(f"INSERT INTO backstay_inbox {messages}", new, old, seq)
    _copy_proposals(tx, old, new, log)
    return [path.decode() for path, *_ in heads]


def copy_turn(tx: Transaction, spaces: tuple[str, str], thread: str, runs: tuple[str, str]) -> None:
    """Copy a thread as the source run found it, and begin the fork's turn in the copy."""
    (old, new), (source, run_id) = spaces, runs
    of_turn = "FROM backstay_turns WHERE space = ? AND thread = ? AND run = ?"
    start = tx.value(f"SELECT start {of_turn}", old, thread, source)
    version, seen = unpack(start)[:2]
    for needed in deltas.ancestry(version):
        tx.execute(
            "INSERT INTO backstay_histories SELECT ?, thread, version, delta "
            "FROM backstay_histories WHERE space = ? AND thread = ? AND version = ?",
            *(new, old, thread, needed),
        )
    tx.execute(
        "INSERT INTO backstay_threads (space, name, run, history, seen, focus) "
        "SELECT ?, name, ?, ?, ?, focus FROM backstay_threads WHERE space = ? AND name = ?",
        *(new, run_id, version, seen, old, thread),
    )
    tx.execute(
        "INSERT INTO backstay_turns VALUES (?, ?, ?, 0, ?, ?)", new, thread, run_id, version, start
    )


def mark(tx: Transaction, run_id: str, step: int, space: str) -> None:
    """Set a step's mark to where the workspace's log ends now."""
    tx.execute(
        "INSERT INTO backstay_marks SELECT ?, ?, coalesce(max(seq), 0) FROM backstay_streams "
        "WHERE name = ? ON CONFLICT (run, step) DO UPDATE SET seq = excluded.seq",
        *(run_id, step, space),
    )


def after_step(tx: Transaction, space: str, run_id: str, step: int) -> int | None:
    """Where the log ended after a step of a run, if that is known."""
    seq = tx.value("SELECT seq FROM backstay_marks WHERE run = ? AND step = ?", run_id, step)
    if seq is None and (
        turn := threads.turn_of(tx, space, run_id)
    ):  # formats 1 and 2 have no marks
        calls = events.of_kind(tx, space, "tool.", after=turn[1])
        own = (it.seq for it in calls if it.data["run"] == run_id and it.data["step"] <= step)
        return max(own, default=turn[1])
    return None if seq is None else int(seq)


def paths_by_step(tx: Transaction, space: str, run_id: str) -> dict[int, list[str]]:
    """The artifacts that each step of a run wrote."""
    marks = tx.rows("SELECT seq, step FROM backstay_marks WHERE run = ? ORDER BY step", run_id)
    found = defaultdict(list)
    for event in events.of_kind(tx, space, "artifact.", after=marks[0][0]) if marks else ():
        at = bisect_left(marks, (event.seq, 0))
        if event.data["run"] == run_id and at < len(marks):
            found[marks[at][1]].append(event.data["path"])
    return found


def copy_marks(tx: Transaction, source: str, run_id: str, step: int) -> None:
    marks = "SELECT ?, step, seq FROM backstay_marks WHERE run = ? AND step <= ?"
    tx.execute(f"INSERT INTO backstay_marks {marks}", run_id, source, step)


def _copy_proposals(tx: Transaction, old: str, new: str, log: list[events.Event]) -> None:
    latest = {it.data["proposal"]: it.kind for it in log if it.kind.startswith("proposal.")}
    for number, kind in latest.items():
        proposal = proposals.get(tx, old, number)
        if kind == "proposal.opened":
            proposal = replace(
                proposal, status="open", decided_by=None, reason=None, amended=False, version=None
            )
        proposals.add(tx, new, proposal, proposals.content(tx, old, number))
