"""The queue of replies that the console's agent owes in threads. It outlives the server."""

from collections.abc import Callable
from dataclasses import astuple, dataclass

from backstay.store import leases, runs, schedule, threads, workspaces
from backstay.store.database import Transaction

DRIVER = "threads"

_THREAD = "WHERE space = ? AND thread = ?"
_RUN = "(SELECT id FROM backstay_runs WHERE id = run)"  # none, once it has been pruned
_UNFINISHED = ("new", "interrupted", "waiting")


@dataclass(frozen=True)
class Address:
    """A thread, among those of all workspaces."""

    tenant: str
    workspace: str
    thread: str

    @property
    def key(self) -> tuple[str, str]:
        return workspaces.identify(self.tenant, self.workspace), self.thread


def ask(tx: Transaction, thread: Address, seq: int) -> None:
    """Note that the message `seq` wants an answer."""
    tx.execute(
        "INSERT INTO backstay_chats VALUES (?, ?, ?, ?, ?, {now}, NULL, 0, 1) "
        "ON CONFLICT (space, thread) DO UPDATE SET owed = 1, asked = excluded.asked, "
        "asked_at = excluded.asked_at WHERE backstay_chats.asked < excluded.asked",
        *(*thread.key, thread.tenant, thread.workspace, seq),
    )


def ready(tx: Transaction) -> list[Address]:
    """The threads that are owed a reply, unless a turn of theirs is under way."""
    rows = tx.rows(f"SELECT tenant, workspace, thread, {_RUN} FROM backstay_chats WHERE owed = 1")
    return [Address(*names) for *names, run in rows if not (run and _is_under_way(tx, run))]


def schedule_turn(tx: Transaction, thread: Address, mask: Callable[[str], str]) -> None:
    """Schedule a new turn, if the thread has messages that no turn has seen."""
    row = tx.row(
        f"SELECT asked, asked_at, {_RUN}, began FROM backstay_chats {_THREAD} {{for_update}}",
        *thread.key,
    )
    place = "SELECT seen, lease FROM backstay_threads WHERE space = ? AND name = ?"
    seen, lease = tx.row(place, *thread.key) or (0, None)
    if row is None or leases.last_seen(tx, lease):
        return
    asked, asked_at, run_id, began = row
    run = None if run_id is None else runs.get(tx, run_id)
    if run and _is_under_way(tx, run.id):
        return
    if run and run.status in _UNFINISHED and not schedule.driver_of(tx, run.id):
        _schedule(tx, thread, run.id)  # formats 1 and 2 had no schedule
        return
    # What was said before a turn was stopped must not start the next one.
    is_moot = run and run.status != "done" and asked_at < run.updated_at
    if is_moot or asked <= max(seen, began):
        tx.execute(f"UPDATE backstay_chats SET owed = 0 {_THREAD}", *thread.key)
        return
    run_id = f"turn-{workspaces.hashed([*thread.key, asked])[:12]}"
    runs.create(tx, run_id, tenant=thread.tenant)
    runs.set_task(tx, run_id, mask(threads.messages(tx, *thread.key, limit=1)[0].data["text"]))
    tx.execute(f"UPDATE backstay_chats SET run = ?, began = asked {_THREAD}", run_id, *thread.key)
    _schedule(tx, thread, run_id)


def _schedule(tx: Transaction, thread: Address, run_id: str) -> None:
    schedule.add(tx, run_id, DRIVER, astuple(thread))
    schedule.resume(tx, run_id)


def _is_under_way(tx: Transaction, run_id: str) -> bool:
    return schedule.is_active(tx, run_id) or runs.get(tx, run_id).status == "running"
