"""When each run is due, and for which driver. Workers drive what this table says is due.

A run has a row here if it can be started again from the store alone. While it is being driven it
stays due, behind its lease, so one whose process dies needs nobody to notice that.

A row's `wakes_on` says what makes it due: 'anything', only 'answers' (for a command in the
foreground), or 'nothing' (it was stopped).
"""

import json
import random
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from backstay.core import limits
from backstay.core.codec import pack, unpack
from backstay.core.errors import RunBusy, RunFinished
from backstay.core.rejections import InvalidInput
from backstay.store import leases, notifications, runs, workers
from backstay.store.database import Transaction, marks

AGENT, COMMAND = "agent:", "command:"
"""The prefixes of drivers' names: for a named agent's runs, and for the command's."""
START = "its prompt, history or context"
"""The name under which a start that holds a secret is encrypted."""

_PROGRESS = "(SELECT sum(steps) FROM backstay_runs WHERE root = backstay_schedule.run)"
_NEVER = float("inf")
_GIVEN_UP = (
    "The run was given up: its process died {} times in a row, each time within a few steps. "
    "Look for what ends the process, such as a tool that runs out of memory, and then resume it."
)


@dataclass(frozen=True)
class Due:
    """A run that is due, and that nobody drives."""

    run: str
    driver: str
    deaths: int
    """How many times in a row its process had died when it was last taken."""
    taken_at: float


@dataclass(frozen=True)
class Next:
    """What an attempt leaves for a worker to do. By default, nothing."""

    awaits: Sequence[str] = ()
    """The ids of the requests on which the run has paused."""
    retry_after: float | None = None
    """After an outage, the least number of seconds until the next try."""
    is_handed_over: bool = False


def add(
    tx: Transaction, run_id: str, driver: str, start: object = None, context: object = None
) -> None:
    """Schedule a run for `driver`. The caller has masked or encrypted `start` and `context`."""
    tx.execute(
        "INSERT INTO backstay_schedule (run, driver, wakes_on) VALUES (?, ?, ?) "
        "ON CONFLICT (run) DO UPDATE SET driver = excluded.driver",
        *(run_id, driver, "answers" if driver.startswith(COMMAND) else "anything"),
    )
    if start is not None:  # kept apart from the row above, which is written often
        keep_start(tx, run_id, start, context)


def keep_start(tx: Transaction, run_id: str, start: object, context: object) -> None:
    tx.execute(
        "INSERT INTO backstay_starts VALUES (?, ?, ?) ON CONFLICT (run) DO NOTHING",
        *(run_id, pack(context or {}), pack(start)),
    )


def context_of(tx: Transaction, run_id: str) -> Any:
    data = tx.value("SELECT context FROM backstay_starts WHERE run = ?", run_id)
    return None if data is None else unpack(data)


def driver_of(tx: Transaction, run_id: str) -> str | None:
    driver: str | None = tx.value("SELECT driver FROM backstay_schedule WHERE run = ?", run_id)
    return driver


def start_of(tx: Transaction, run_id: str) -> Any:
    data = tx.value("SELECT data FROM backstay_starts WHERE run = ?", run_id)
    return None if data is None else unpack(data)


def due(
    tx: Transaction, drivers: Collection[str], limit: int, only: str | None = None
) -> list[Due]:
    """The due runs of these drivers, longest due first. `only` narrows it to one run."""

    def select(live: str) -> list[Due]:
        rows = tx.rows(
            "SELECT run, driver, deaths, taken_at FROM backstay_schedule s "
            f"WHERE due_at <= (SELECT {{now}}) AND driver IN ({marks(drivers)}) "
            f"{'AND run = ? ' * (only is not None)}AND NOT EXISTS (SELECT 1 FROM backstay_leases "
            "WHERE id IN (s.ticket, (SELECT lease FROM backstay_runs WHERE id = s.run)) "
            f"AND {live}) ORDER BY due_at LIMIT ?",
            *drivers,
            *filter(None, [only]),
            limit,
        )
        return [Due(*row) for row in rows]

    # Mostly nothing is due, and then one query is enough.
    return select(leases.ON_TIME) and select(leases.live(tx))


def take(tx: Transaction, run_id: str, ticket: str) -> bool:
    """Reserve a due run under the lease `ticket`, or give it up if it keeps killing its process."""
    runs.hold(tx, run_id)
    row = tx.row(
        f"SELECT status, lease, ticket, deaths, {_PROGRESS} - progress FROM backstay_schedule "
        "JOIN backstay_runs ON id = run WHERE run = ? AND due_at <= {now}",
        run_id,
    )
    if not row:
        return False
    status, lease, last_ticket, deaths, progress = row
    if leases.last_seen(tx, lease) or leases.last_seen(tx, last_ticket):
        return False
    leases.revoke(tx, last_ticket)
    has_died = last_ticket is not None or (status == "running" and not _was_idle(tx, run_id, lease))
    deaths = 0 if progress >= limits.HEALTHY_STEPS else deaths + has_died
    if deaths >= limits.DEATHS:
        _end(tx, run_id, "failed", _GIVEN_UP.format(deaths), is_given_up=True)
        return False
    tx.execute(
        f"UPDATE backstay_schedule SET ticket = ?, deaths = ?, progress = {_PROGRESS}, "
        "taken_at = {now}, wakes_on = 'anything' WHERE run = ?",
        *(ticket, deaths, run_id),
    )
    leases.grant(tx, ticket, runs.stream(run_id))
    return True


def check_ticket(tx: Transaction, run_id: str, ticket: str) -> None:
    """Refuse a worker's attempt if the run was stopped or driven since the worker took it."""
    if not _has_ticket(tx, run_id, ticket):
        raise RunBusy(f"Run {run_id!r} is no longer due.")


def begin(tx: Transaction, run_id: str, ticket: str | None) -> None:
    """Note that an attempt has the run's lease. If that lapses, the run is due before others."""
    is_watched = "1 = 1" if ticket else f"substr(driver, 1, {len(COMMAND)}) <> '{COMMAND}'"
    tx.execute(
        "UPDATE backstay_schedule SET ticket = NULL, "
        f"wakes_on = CASE WHEN {is_watched} THEN 'anything' ELSE 'answers' END, "
        f"due_at = CASE WHEN {is_watched} THEN 0 END "
        "WHERE run = ? AND (SELECT status FROM backstay_runs WHERE id = run) <> 'done'",
        run_id,
    )
    if ticket:
        leases.revoke(tx, ticket)


def release(
    tx: Transaction,
    run_id: str,
    lease: str,
    status: runs.Status,
    outcome: Mapping[str, object],
    then: Next,
) -> None:
    """End an attempt at a top-level run: record how, tell people, and say when it is next due."""
    if then != Next() and (by := _stopper(tx, run_id, lease)):  # it ended before it heard of that
        status, outcome, then = "stopped", {"error": f"{by} stopped the run."}, Next()
    wait, is_given_up, is_news = None, False, status != "interrupted"
    if then.retry_after is not None and (tries := _count_outage(tx, run_id)):
        is_given_up = tries > limits.OUTAGE_TRIES
        if is_given_up:
            status, said = "failed", f"The run was given up after {tries} tries."
        else:
            wait, is_news = _backoff(tries, then.retry_after), tries == 1
            said = "A worker will try again."
        outcome = {**outcome, "error": f"{outcome['error']}\n{said}"}
    elif then.retry_after is not None:
        status = "failed"
    if not runs.release(tx, run_id, lease, status, outcome):
        return
    tx.execute(
        "UPDATE backstay_schedule SET awaits = ?, deaths = 0, ticket = NULL, "
        "tries = CASE WHEN ? = 1 THEN tries ELSE 0 END, "
        "due_at = CASE WHEN wakes_on = 'anything' THEN {now} + ? END WHERE run = ?",
        json.dumps(then.awaits) if then.awaits else None,
        int(wait is not None),
        0.0 if then.is_handed_over else wait,
        run_id,
    )
    if then.awaits:
        wake(tx, run_id)
        notifications.announce_requests(tx, run_id)
    elif is_news:
        notifications.announce(tx, run_id, "given_up" if is_given_up else status, outcome)


def wake(tx: Transaction, run_id: str) -> None:
    """Set when a paused run is due: once it, or one of its sub-agents, has all its answers."""
    runs.hold(tx, run_id)
    row = tx.row(
        "SELECT awaits, wakes_on, {now} FROM backstay_schedule JOIN backstay_runs ON id = run "
        "WHERE run = ? AND status = 'waiting' AND awaits IS NOT NULL AND wakes_on <> 'nothing'",
        run_id,
    )
    if row is None:
        return
    awaits, wakes_on, now = json.loads(row[0]), row[1], row[2]
    asked = f"FROM backstay_requests WHERE id IN ({marks(awaits)})"
    ready: dict[str, float] = defaultdict(lambda: now)
    for run, verdict, expires_at in tx.rows(f"SELECT run, verdict, expires_at {asked}", *awaits):
        until = expires_at if expires_at is not None and wakes_on == "anything" else _NEVER
        ready[run] = max(ready[run], now if verdict else until)
    at = min(ready.values(), default=_NEVER)
    setting = "UPDATE backstay_schedule SET due_at = ? WHERE run = ?"
    tx.execute(setting, None if at == _NEVER else at, run_id)


def resume(tx: Transaction, run_id: str) -> None:
    """Make a run due now, however it ended. One that is running goes on if its process dies."""
    run = runs.lock(tx, run_id)
    if run.status == "done":
        raise RunFinished(f"Run {run_id!r} is done, so there is nothing to resume.")
    if run.parent:
        raise InvalidInput(f"This is a sub-agent of run {run.root!r}. Resume that one.")
    if not tx.changed(
        "UPDATE backstay_schedule SET wakes_on = 'anything', due_at = {now}, deaths = 0, tries = 0 "
        "WHERE run = ?",
        run_id,
    ):
        raise InvalidInput(
            f"No worker can drive run {run_id!r}, as its agent has no name or its program drives "
            "it. Resume it from the program that started it."
        )


def stop(tx: Transaction, run_id: str, *, by: str) -> bool:
    """Stop a run that is running, or that a worker would go on with. False if it is neither."""
    is_running, was_active = runs.stop(tx, run_id, by=by), is_active(tx, run_id)
    withdraw(tx, run_id)  # also if it is running, in case its process dies before it can stop
    if was_active and runs.get(tx, run_id).status not in ("running", "stopped"):
        _end(tx, run_id, "stopped", f"{by} stopped the run.")
    return is_running or was_active


def withdraw(tx: Transaction, run_id: str) -> None:
    """Let no worker go on with the run, not even one that has just taken it."""
    tx.execute(
        "UPDATE backstay_schedule SET wakes_on = 'nothing', due_at = NULL, ticket = NULL "
        "WHERE run = ?",
        run_id,
    )


def is_active(tx: Transaction, run_id: str) -> bool:
    """Whether a worker would go on with the run: now, later, or once it has its answers."""
    return bool(
        tx.row(
            "SELECT 1 FROM backstay_schedule JOIN backstay_runs ON id = run WHERE run = ? AND "
            "(due_at IS NOT NULL OR status = 'waiting' AND awaits IS NOT NULL "
            "AND wakes_on <> 'nothing')",
            run_id,
        )
    )


def has_worker(tx: Transaction, run_id: str) -> bool:
    """Whether a worker is alive that would drive the run when it is due."""
    driver = driver_of(tx, run_id)
    return driver is not None and workers.is_alive(tx, driver, notifications.run_topic(run_id))


def refuse(tx: Transaction, run_id: str, ticket: str, reason: str) -> None:
    """Fail a run whose attempt ended before it claimed the run, and so recorded no ending."""
    if _has_ticket(tx, run_id, ticket):
        leases.revoke(tx, ticket)
        _end(tx, run_id, "failed", reason)


def _was_idle(tx: Transaction, run_id: str, lease: str | None) -> bool:
    """Whether a run was waiting for its model when its process died, and so was not the cause.

    It was if that process renewed its lease after it had sent a request that never came back.
    Code that reads a stream runs then too, so only `IDLE_DEATHS` deaths in a row are excused.
    """
    return bool(
        tx.row(
            "SELECT 1 FROM backstay_charges c, backstay_leases l, backstay_schedule s "
            "WHERE c.root = ? AND c.run = c.root AND l.id = ? AND s.run = c.run AND confirmed = 0 "
            "AND c.at BETWEEN s.taken_at AND l.renewed_at - 0.1 AND NOT EXISTS "
            "(SELECT 1 FROM backstay_charges WHERE root = c.root AND at > c.at) AND ? >= "
            "(SELECT count(*) FROM backstay_charges WHERE root = c.root AND at > (SELECT "
            "coalesce(max(at), 0) FROM backstay_charges WHERE root = c.root AND confirmed = 1))",
            *(run_id, lease, limits.IDLE_DEATHS),
        )
    )


def _has_ticket(tx: Transaction, run_id: str, ticket: str) -> bool:
    runs.hold(tx, run_id)
    return bool(
        tx.row("SELECT 1 FROM backstay_schedule WHERE run = ? AND ticket = ?", run_id, ticket)
    )


def _stopper(tx: Transaction, run_id: str, lease: str) -> str | None:
    """Who has asked the holder of this lease to stop."""
    runs.hold(tx, run_id)
    by: str | None = tx.value("SELECT stop_by FROM backstay_leases WHERE id = ?", lease)
    return by


def _end(
    tx: Transaction, run_id: str, status: runs.Status, reason: str, *, is_given_up: bool = False
) -> None:
    tx.execute("UPDATE backstay_schedule SET due_at = NULL, ticket = NULL WHERE run = ?", run_id)
    if runs.end_undriven(tx, run_id, status, {"error": reason}):
        notifications.announce(tx, run_id, "given_up" if is_given_up else status, {"error": reason})


def _count_outage(tx: Transaction, run_id: str) -> int:
    """Count an attempt that an outage ended. Returns how many in a row, or 0 without a worker."""
    tx.execute(
        f"UPDATE backstay_schedule SET progress = {_PROGRESS}, "
        f"tries = CASE WHEN {_PROGRESS} > progress THEN 1 ELSE tries + 1 END WHERE run = ?",
        run_id,
    )
    counting = "SELECT tries FROM backstay_schedule WHERE run = ? AND wakes_on = 'anything'"
    return tx.value(counting, run_id) or 0


def _backoff(tries: int, least: float) -> float:
    """Seconds until the next try, with jitter so that runs do not all come back at once."""
    longest = min(limits.FIRST_OUTAGE_SECONDS * 2.0 ** (tries - 1), limits.OUTAGE_SECONDS)
    return max(min(least, limits.MAX_TIMEOUT_SECONDS), longest * random.uniform(0.75, 1))
