"""Runs: their rows, their status, and the leases of the processes that drive them."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from decimal import Decimal
from typing import Any, Literal, get_args

from backstay.core import limits
from backstay.core.codec import pack, unpack, well_typed
from backstay.core.errors import RunFinished, RunMismatch, UnknownRun
from backstay.core.names import check_message, check_name
from backstay.core.text import one_line, printable
from backstay.store import events, fences, leases, scans, secret_digests
from backstay.store.database import Transaction

Status = Literal[
    "new", "running", "interrupted", "failed", "stopped", "unverified", "waiting", "done"
]

CHANGES_OF_STATUS = {"started", "resumed", "killed", *get_args(Status)}


@dataclass(frozen=True)
class RunRow:
    """A run's row in the store."""

    id: str
    title: str
    status: Status
    attempts: int
    steps: int
    created_at: float
    updated_at: float
    tenant: str
    root: str
    """The id of the top-level run. For a sub-agent, its ancestor's."""
    parent: str | None
    parent_step: int | None
    parent_call: str | None


@dataclass(frozen=True)
class ParentCall:
    """The tool call that a run happens inside."""

    run: str
    step: int
    call: str | None


def status_sql(live: str) -> str:
    """A run's status in SQL, given `leases.live`. One whose lease has lapsed is interrupted."""
    return f"CASE WHEN status <> 'running' OR {live} THEN status ELSE 'interrupted' END"


def _select(tx: Transaction, live: str, clauses: str, *values: object) -> list[RunRow]:
    rows = tx.rows(
        f"SELECT r.id, title, {status_sql(live)}, attempts, steps, created_at, updated_at, tenant, "
        "root, parent, parent_step, parent_call "
        f"FROM backstay_runs r LEFT JOIN backstay_leases l ON l.id = r.lease WHERE {clauses}",
        *values,
    )
    return [well_typed(RunRow(*row)) for row in rows]


def _find(tx: Transaction, clauses: str, *values: object) -> list[RunRow]:
    """Select runs. It takes a second query only if a lease may be overdue."""
    found = _select(tx, leases.ON_TIME, clauses, *values)
    if any(run.status == "interrupted" for run in found):
        return _select(tx, leases.live(tx), clauses, *values)
    return found


def recent(
    tx: Transaction,
    limit: int,
    *,
    status: Status | None = None,
    driver: str | None = None,
    tenant: str | None = None,
    before: str | None = None,
) -> list[RunRow]:
    """The newest top-level runs. With `before`, those that are older than that run."""
    live = leases.live(tx)
    filters = {
        f"{status_sql(live)} = ?": status,
        "r.id IN (SELECT run FROM backstay_schedule WHERE driver = ?)": driver,
        "tenant = ?": tenant,
    }
    where = "".join(f"AND {sql} " for sql, value in filters.items() if value is not None)
    values: list[object] = [value for value in filters.values() if value is not None]
    if before is not None:
        where += "AND (created_at, r.id) < (?, ?) "
        values += [get(tx, before).created_at, before]
    clauses = f"parent IS NULL {where}ORDER BY created_at DESC, r.id DESC LIMIT ?"
    return _select(tx, live, clauses, *values, limit)


def family(tx: Transaction, run_id: str) -> list[RunRow]:
    """The run, and then its sub-agents at any depth, oldest first."""
    top = get(tx, run_id)
    tree = {run.id: run for run in _find(tx, "root = ? ORDER BY created_at", top.root)}

    def is_inside(run: RunRow) -> bool:
        return run.parent is not None and (run.parent == run_id or is_inside(tree[run.parent]))

    return [top, *filter(is_inside, tree.values())]


def descendants(tx: Transaction, run_id: str) -> list[RunRow]:
    return family(tx, run_id)[1:]


def get(tx: Transaction, run_id: str) -> RunRow:
    check_name(run_id, "run id")
    found = _find(tx, "r.id = ?", run_id)
    if not found:
        if was_pruned(tx, run_id):
            raise UnknownRun(f"Run {run_id!r} was pruned.")
        raise UnknownRun(f"There is no run {run_id!r} in {tx.database.name}.")
    return found[0]


def detail(tx: Transaction, run_id: str, name: Literal["setup", "launch", "outcome"]) -> Any:
    data = tx.value(f"SELECT {name} FROM backstay_runs WHERE id = ?", run_id)
    return None if data is None else unpack(data)


def set_detail(
    tx: Transaction, run_id: str, name: Literal["setup", "launch"], value: object
) -> None:
    tx.execute(f"UPDATE backstay_runs SET {name} = ? WHERE id = ?", pack(value), run_id)


def task_of(tx: Transaction, run: RunRow) -> str:
    """The whole task, with its line breaks. The title is cut to one line."""
    return str(tx.value("SELECT text FROM backstay_long_tasks WHERE run = ?", run.id) or run.title)


def set_task(tx: Transaction, run_id: str, task: str) -> None:
    """Store a run's task. The caller masks it, since everyone in the tenant can read it."""
    title = printable(one_line(task, limits.TITLE_CHARS))
    text = printable(task.strip()[: limits.MESSAGE_CHARS])
    tx.execute("UPDATE backstay_runs SET title = ? WHERE id = ?", title, run_id)
    if text != title:  # kept apart from the run's row, which every step writes again
        tx.execute(
            "INSERT INTO backstay_long_tasks VALUES (?, ?) "
            "ON CONFLICT (run) DO UPDATE SET text = excluded.text",
            *(run_id, text),
        )


def create(
    tx: Transaction, run_id: str, parent: ParentCall | None = None, *, tenant: str = "default"
) -> None:
    """Create the run, unless it exists."""
    check_name(run_id, "run id")
    tx.execute(
        "INSERT INTO backstay_runs "
        "(id, tenant, title, status, created_at, updated_at, root, parent, parent_step, "
        "parent_call) VALUES (?, ?, '', 'new', {now}, {now}, ?, ?, ?, ?) "
        "ON CONFLICT (id) DO NOTHING",
        *(run_id, tenant),
        get(tx, parent.run).root if parent else run_id,
        *(astuple(parent) if parent else (None, None, None)),
    )
    tx.require(  # only now, as the insert may have waited for a pruning
        RunMismatch(f"Run {run_id!r} was pruned, so it cannot run again. Use a new run id."),
        "NOT EXISTS (SELECT 1 FROM backstay_pruned WHERE id = ?)",
        run_id,
    )


def submit(tx: Transaction, run_id: str, origin: str, task: str, tenant: str) -> bool:
    """Create a run for a worker to begin. False if it exists, with the same prompt and history."""
    create(tx, run_id, tenant=tenant)
    run = lock(tx, run_id)
    known = tx.value("SELECT origin FROM backstay_runs WHERE id = ?", run_id)
    if known not in (None, origin) or run.tenant != tenant or detail(tx, run_id, "launch"):
        raise mismatch(run_id)
    if known is None:
        tx.execute("UPDATE backstay_runs SET origin = ? WHERE id = ?", origin, run_id)
        set_task(tx, run_id, task)
    return known is None


def claim(
    tx: Transaction,
    run_id: str,
    lease: str,
    *,
    task: str,
    origin: str,
    tenant: str = "default",
    conversation: str | None = None,
    is_from_store: bool = False,
) -> float | None:
    """Take the run's lease. If a live process has it, return its `leases.last_seen` instead.

    A prompt and history that come from the store are the run's own, though JSON may have changed
    their digest.
    """
    if conversation is not None:
        check_name(conversation, "conversation id")
    create(tx, run_id, tenant=tenant)
    [(held, status, known_origin, attempts, steps, owner, last_write)] = tx.rows(
        "SELECT lease, status, origin, attempts, steps, tenant, updated_at FROM backstay_runs "
        "WHERE id = ? {for_update}",
        run_id,
    )
    if known_origin is not None and owner != tenant:
        raise RunMismatch(f"The run id {run_id!r} is taken by another tenant. Use a new one.")
    origin = known_origin if known_origin and is_from_store else origin
    if known_origin not in (None, origin):
        raise mismatch(run_id)
    if seen := leases.last_seen(tx, held):
        return seen
    if known_origin is None and task:
        set_task(tx, run_id, task)
    if attempts:
        scans.note_death(tx, run_id)
    if held:
        _revoke_leases(tx, run_id)
    tx.execute(
        "UPDATE backstay_runs SET lease = ?, origin = ?, tenant = ?, conversation = ? WHERE id = ?",
        *(lease, origin, tenant, conversation, run_id),
    )
    if status != "done":
        if status == "running":
            log(tx, run_id, "killed", {"step": steps, "last_write": last_write}, tenant)
        log(tx, run_id, "resumed" if attempts else "started", {"step": steps}, tenant)
        tx.execute(
            "UPDATE backstay_runs SET status = 'running', attempts = attempts + 1, outcome = NULL, "
            "finishing = 0, updated_at = {now} WHERE id = ?",
            run_id,
        )
    leases.grant(tx, lease, stream(run_id))  # last, as it runs out while a lock is awaited
    return None


def _revoke_leases(tx: Transaction, run_id: str) -> None:
    """Revoke the leases of a run and its sub-agents, in case their old driver wakes again."""
    for each in (run.id for run in family(tx, run_id)):
        lease = tx.value("SELECT lease FROM backstay_runs WHERE id = ? {for_update}", each)
        tx.execute("UPDATE backstay_runs SET lease = NULL WHERE id = ?", each)
        leases.revoke(tx, lease)


def mismatch(run_id: str) -> RunMismatch:
    return RunMismatch(
        f"Run {run_id!r} began with a different prompt or message history. "
        "Give the same ones to resume it, or use a new run id."
    )


def check_lease(tx: Transaction, run_id: str, lease: str, *, steps: int = 0) -> None:
    """Fence a write: fail unless `lease` still drives the run, and keep it so until the commit."""
    if leases.is_inherited(lease):
        raise fences.deposed(run_id)
    tx.execute(
        "UPDATE backstay_runs SET "  # the replay of a finished run leaves its times alone
        "updated_at = CASE WHEN status = 'done' THEN updated_at ELSE {now} END, "
        "steps = CASE WHEN steps < ? THEN ? ELSE steps END WHERE id = ? AND lease = ?",
        *(steps, steps, run_id, lease),
    )
    tx.require(fences.deposed(run_id), fences.DRIVES, run_id, lease)


def release(
    tx: Transaction, run_id: str, lease: str, status: Status, outcome: Mapping[str, object]
) -> bool:
    """Record how the run ended, and give up its lease. False if it was done already."""
    if leases.is_inherited(lease):
        return False
    state = "SELECT status, steps, tenant FROM backstay_runs WHERE id = ?"
    [(was, steps, tenant)] = tx.rows(state, run_id)
    if was != "done":
        check_lease(tx, run_id, lease)
        tx.execute(
            "UPDATE backstay_runs SET status = ?, outcome = ? WHERE id = ?",
            *(status, pack(outcome), run_id),
        )
        log(tx, run_id, status, {"step": steps, "error": outcome.get("error")}, tenant)
    tx.execute("UPDATE backstay_runs SET lease = NULL WHERE id = ? AND lease = ?", run_id, lease)
    leases.revoke(tx, lease)
    return bool(was != "done")


def end_undriven(
    tx: Transaction, run_id: str, status: Status, outcome: Mapping[str, object]
) -> bool:
    """Like `release`, for a run that has no live driver."""
    _revoke_leases(tx, run_id)
    tx.execute("UPDATE backstay_runs SET lease = 'none' WHERE id = ?", run_id)
    return release(tx, run_id, "none", status, outcome)


def hold(tx: Transaction, run_id: str) -> None:
    """Lock the run's row until the commit, without reading it."""
    tx.execute("SELECT 1 FROM backstay_runs WHERE id = ? {for_update}", run_id)


def lock(tx: Transaction, run_id: str) -> RunRow:
    """Lock the run until the commit, and return it."""
    hold(tx, check_name(run_id, "run id"))
    return get(tx, run_id)


def send(tx: Transaction, run_id: str, text: str, *, by: str, key: str | None = None) -> RunRow:
    """Leave a message for the run's next model request. A repeat with the same `key` is ignored."""
    message = {"text": check_message(text, "message"), "by": check_name(by, "sender's name")}
    run = lock(tx, run_id)
    if key is not None:
        if logged(tx, run_id, "message", key):
            return run
        message["key"] = key
    # Its lease may have lapsed, but a driver that is only slow would still end the run.
    finishing = "SELECT finishing FROM backstay_runs WHERE id = ? AND status = 'running'"
    if run.status == "done" or tx.value(finishing, run_id):
        raise RunFinished(f"Run {run_id!r} is done, so it cannot take a message.")
    message["text"] = secret_digests.masker_for(tx, run.root).mask(message["text"])
    log(tx, run_id, "message", {"step": run.steps, **message})
    return run


def set_finishing(tx: Transaction, run_id: str, finishing: bool) -> None:
    """Mark a run that has its answer, so that it takes no messages before it is released."""
    tx.execute("UPDATE backstay_runs SET finishing = ? WHERE id = ?", int(finishing), run_id)


def stop(tx: Transaction, run_id: str, *, by: str) -> bool:
    """Ask the run's driver to stop, wherever it is. False if the run is not running."""
    check_name(by, "name of who stops the run")
    is_running = lock(tx, run_id).status == "running"
    lease = tx.value("SELECT lease FROM backstay_runs WHERE id = ?", run_id)
    return is_running and leases.ask_to_stop(tx, lease, by)


def stream(run_id: str) -> str:
    return f"run:{run_id}"


def tenant_stream(tenant: str) -> str:
    """The name of the stream of all status changes among a tenant's runs."""
    return f"runs:{tenant}"


def log(
    tx: Transaction, run_id: str, kind: str, data: Mapping[str, object], tenant: str | None = None
) -> None:
    """Add an event to the run's stream. Giving the run's `tenant` can save a query."""
    events.add(tx, stream(run_id), kind, data)
    if kind in CHANGES_OF_STATUS:
        tenant = tenant or tx.value("SELECT tenant FROM backstay_runs WHERE id = ?", run_id)
        events.add(tx, tenant_stream(tenant), kind, {"run": run_id})


def logged(tx: Transaction, run_id: str, kind: str, key: str | None) -> dict[str, Any] | None:
    """The event that an earlier call with this idempotency key left in the run's stream."""
    found = events.of_kind(tx, stream(run_id), kind, after=0) if key is not None else []
    return next((event.data for event in found if event.data.get("key") == key), None)


def sandbox_of(tx: Transaction, run_id: str) -> dict[str, Any] | None:
    """How the run's commands are confined: its latest `level`, and a `text` that says it."""
    return events.latest(tx, stream(run_id), "sandbox")


def raised_budget(tx: Transaction, run_id: str) -> Decimal | None:
    """The budget that a person last gave the run, in place of the one in its agent's code."""
    found = events.latest(tx, stream(run_id), "budget_raised")
    return Decimal(found["usd"]) if found else None


def is_taken(tx: Transaction, run_id: str) -> bool:
    """Whether a run has this id, or had it before it was pruned."""
    found = tx.row("SELECT 1 FROM backstay_runs WHERE id = ?", run_id)
    return found is not None or was_pruned(tx, run_id)


def was_pruned(tx: Transaction, run_id: str) -> bool:
    return tx.row("SELECT 1 FROM backstay_pruned WHERE id = ?", run_id) is not None
