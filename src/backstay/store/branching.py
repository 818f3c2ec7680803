"""Copying what a run had after one of its steps, for a fork or a follow-up to start from.

A branch is a fork or a follow-up. It shares no row with its source, so either can be pruned. It
gets no charges, since its steps were paid for, and no open request, since an answer is for one run.
"""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace

from backstay.core.codec import digest, pack
from backstay.core.errors import RunMismatch
from backstay.store import archive, checkpoints, events, journal, runs, seen, vault
from backstay.store.database import Transaction
from backstay.store.journal import Entry, WorkspacePlace

# The namespace from which pydantic-ai derives the conversation id of a durable run.
_CONVERSATIONS = uuid.UUID("b4a5470b-7dc5-4744-b6d4-27f7c81a3775")
# Kinds of entry that are about the following step, or that a run records as it ends.
_LOOKING_AHEAD = ("late", "late_news", "history", "unanswered")
# Kinds of event that concern one attempt, and so are not copied.
_OF_AN_ATTEMPT = (
    "clock", "timed_out", "unread", "dismissed", "sandbox", "submitted", "resume_asked",
    "budget_raised", "restored",
)  # fmt: skip


@dataclass(frozen=True)
class Branch:
    """Where a run comes from. A fork shares `steps` steps with its source; a follow-up, none."""

    source: str
    steps: int
    conversation: str


def of(tx: Transaction, run_id: str) -> Branch | None:
    row = tx.row("SELECT source, steps, conversation FROM backstay_branches WHERE run = ?", run_id)
    return None if row is None else Branch(*row)


def conversation_of(tx: Transaction, run_id: str) -> str:
    return str(tx.value("SELECT conversation FROM backstay_runs WHERE id = ?", run_id) or "")


def check_free(tx: Transaction, run_id: str) -> None:
    if runs.is_taken(tx, run_id):
        raise RunMismatch(f"The run id {run_id!r} is taken. Use a new one.")


def is_unanswered(tx: Transaction, run_id: str, step: int) -> bool:
    """Whether a call of this step has waited for an answer, which the run has not acted on."""
    asked = tx.row("SELECT 1 FROM backstay_requests WHERE run = ? AND step = ?", run_id, step)
    return bool(asked) and all(entry.kind != "answers" for entry in journal.at(tx, run_id, step))


def create(tx: Transaction, source: runs.RunRow, run_id: str, steps: int) -> Branch:
    """Create a run that comes from `source`, in a conversation of its own."""
    branch = Branch(source.id, steps, str(uuid.uuid5(_CONVERSATIONS, run_id)))
    check_free(tx, run_id)
    tx.execute(
        "INSERT INTO backstay_runs (id, tenant, title, status, steps, conversation, root, "
        "created_at, updated_at) VALUES (?, ?, '', 'new', ?, ?, ?, {now}, {now})",
        *(run_id, source.tenant, steps, branch.conversation, run_id),
    )
    adding = "INSERT INTO backstay_branches VALUES (?, ?, ?, ?)"
    tx.execute(adding, run_id, source.id, steps, branch.conversation)
    return branch


def copy_steps(
    tx: Transaction, source: runs.RunRow, run_id: str, step: int, place: WorkspacePlace | None
) -> dict[str, str]:
    """Copy steps 1 to `step` to a fork in `place`. Returns the id of each run's copy."""
    runs.set_task(tx, run_id, runs.task_of(tx, source))
    origin = "(SELECT origin FROM backstay_runs WHERE id = ?)"
    tx.execute(f"UPDATE backstay_runs SET origin = {origin} WHERE id = ?", source.id, run_id)
    entries = journal.load(tx, source.id, to_step=step)
    _copy_journal(tx, source.id, run_id, step)
    # These are hidden and not deleted, since other values may be compressed against them.
    ahead = [entry for entry in entries if entry.step == step and entry.kind in _LOOKING_AHEAD]
    for entry in ahead:
        _set_aside(tx, run_id, entry)
    if (first := journal.first_of_workspace(entries)) and place and place != journal.MEMORY:
        _set_aside(tx, run_id, first)
        content = pack({"value": place.as_recorded()})
        journal.save(tx, run_id, replace(first, number=entries[0].number - 1, data=content))
    has_gone_on = any(entry.kind.startswith("late") for entry in ahead)
    checkpoints.copy(tx, source.id, run_id, step - has_gone_on)
    _copy_requests(tx, source.id, run_id, run_id, entries)
    _copy_events(tx, source.id, run_id, entries, step)
    copies = {source.id: run_id}
    for child in runs.descendants(tx, source.id):
        if child.parent in copies and (
            child.parent != source.id or (child.parent_step or 0) <= step
        ):
            copies[child.id] = _copy_child(tx, child, copies[str(child.parent)], run_id)
    return copies


def copy_memory(
    tx: Transaction,
    source: runs.RunRow,
    step: int,
    conversations: tuple[str, str],
    copies: Mapping[str, str],
    renamed: Mapping[str, str],
) -> None:
    """Copy what a conversation kept after a step: its archive, and what the model had read."""
    began = _began_at(tx, source)
    archive.copy(tx, conversations, source.id, began, step, copies)
    ids = source.id, copies.get(source.id, source.id)
    seen.copy(tx, conversations, ids, began, step, renamed)


def copy_secrets(tx: Transaction, source: runs.RunRow, conversation: str) -> None:
    """Share the encrypted values of a run and its sub-agents with another conversation."""
    for run in runs.family(tx, source.id):
        vault.share(tx, conversation_of(tx, run.id), conversation)


def _began_at(tx: Transaction, run: runs.RunRow) -> float:
    first = events.select(tx, runs.stream(run.id), "kind = 'started' ORDER BY seq LIMIT 1")
    return first[0].at if first else run.created_at


def _copy_journal(tx: Transaction, source: str, run_id: str, step: int) -> None:
    tx.execute(
        "INSERT INTO backstay_journal SELECT ?, number, step, key, state, data "
        "FROM backstay_journal WHERE run = ? AND step <= ?",
        *(run_id, source, step),
    )


def _set_aside(tx: Transaction, run_id: str, entry: Entry) -> None:
    """Give an entry a key that no work asks for, so that it is not replayed."""
    renaming = "UPDATE backstay_journal SET key = ? WHERE run = ? AND number = ?"
    tx.execute(renaming, f"shared:{entry.number}", run_id, entry.number)


def _copy_child(tx: Transaction, child: runs.RunRow, parent: str, root: str) -> str:
    run_id = f"{parent[:150]}/{digest([parent, child.id])}"
    tx.execute(
        "INSERT INTO backstay_runs (id, tenant, title, status, attempts, steps, root, parent, "
        "parent_step, parent_call, setup, outcome, created_at, updated_at) "
        "SELECT ?, tenant, title, ?, attempts, steps, ?, ?, parent_step, parent_call, setup, "
        "outcome, created_at, updated_at FROM backstay_runs WHERE id = ?",
        *(run_id, child.status, root, parent, child.id),
    )
    runs.set_task(tx, run_id, runs.task_of(tx, child))
    entries = journal.load(tx, child.id)
    _copy_journal(tx, child.id, run_id, child.steps + 1)
    _copy_requests(tx, child.id, run_id, root, entries)
    _copy_events(tx, child.id, run_id, entries, child.steps)
    return run_id


def _copy_requests(
    tx: Transaction, source: str, run_id: str, root: str, entries: list[Entry]
) -> None:
    """Copy the shared steps' decided requests. They get new ids, so they answer no later call."""
    facts = (
        "step, place, kind, tool, args, created_at, expires_at, verdict, decided_by, decided_at, "
        "details, exact, key, key_id"
    )
    decided = "FROM backstay_requests WHERE run = ? AND step <= ? AND verdict IS NOT NULL"
    # A wait that is no tool call's is looked up again on replay, by the place of its entry.
    waits = {
        digest([source, entry.step, entry.key]): digest([run_id, entry.step, entry.key])
        for entry in entries
        if entry.kind in ("sleep", "event")
    }
    last = max((entry.step for entry in entries), default=0)
    for (old,) in tx.rows(f"SELECT id {decided}", source, last):
        tx.execute(
            f"INSERT INTO backstay_requests (id, run, root, {facts}) "
            f"SELECT ?, ?, ?, {facts} FROM backstay_requests WHERE id = ?",
            *(waits.get(old) or digest([run_id, old]), run_id, root, old),
        )


def _copy_events(
    tx: Transaction, source: str, run_id: str, entries: list[Entry], step: int
) -> None:
    """Copy the events of the shared steps. They keep their numbers, which the journal names."""
    delivered = journal.delivered(entries)

    def is_shared(event: events.Event) -> bool:
        if event.kind == "message":
            return event.seq in delivered
        if event.kind in runs.CHANGES_OF_STATUS or event.kind in _OF_AN_ATTEMPT:
            return False
        # The other events of a step, such as a fold, are about the request that follows it.
        is_of_calls = "request" in event.data or event.kind in ("checking", "checked")
        return bool(event.data.get("step", 0) < step + is_of_calls)

    old = runs.stream(source)
    events.copy(
        tx, filter(is_shared, events.read(tx, old)), runs.stream(run_id), events.last(tx, old)
    )
