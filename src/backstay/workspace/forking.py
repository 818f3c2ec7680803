"""Forking a run at one of its steps, and following up on a finished one.

A fork is a copy of the journal up to that step, so running it is resuming it. With it come the
files as they were then, and what its conversation had kept.
"""

import json
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from secrets import token_hex
from typing import Any

from backstay.core import limits
from backstay.core.errors import NotForkable, UnknownStep
from backstay.core.names import check_message, check_name
from backstay.store import (
    SqlStore,
    branching,
    folder_log,
    journal,
    launches,
    runs,
    scans,
    schedule,
    sealed,
    secret_digests,
    seen,
    sent,
    threads,
    timeline,
    turn_queue,
    views,
    workspace_copies,
    workspaces,
)
from backstay.store.database import Transaction
from backstay.store.journal import MEMORY, WorkspacePlace
from backstay.store.schedule import AGENT
from backstay.workspace import folders, fork_folders

_BARE_START: dict[str, Any] = {"metadata": {}, "usage_limits": None, "needs": {}}
_MOVED = "This run is a fork. Its working folder is now {new}. Leave {old} alone."


@dataclass(frozen=True)
class Fork:
    """A new run that shares steps 1 to `at` with `source`. Run it under its `id`."""

    id: str
    source: str
    at: int
    conversation_id: str
    folder: str | None = None
    """Where its files are, if the source's were in a folder."""
    workspace: str | None = None
    """The name of its copy, if the source worked in a shared workspace."""
    thread: str | None = None
    """Its thread in that copy, which has the name of the source's."""
    caveats: list[str] = field(default_factory=list)
    """Sentences on what in its folder may not be as it was at that step."""


def fork(
    store: SqlStore,
    source: str,
    *,
    at: int,
    id: str | None = None,
    hint: str | None = None,
    by: str,
    folder: str | os.PathLike[str] | None = None,
) -> Fork:
    """Make a fork. `Store.fork` describes the arguments."""
    run_id = token_hex(4) if id is None else check_name(id, "run id")
    if hint is not None:
        check_message(hint, "hint")
        check_name(by, "sender's name")
    place = store.read_sync(_check, source, at, run_id)

    def create(tx: Transaction, target: str | None = None, files: Sequence[str] = ()) -> Fork:
        made = _create(tx, run := runs.lock(tx, source), at, run_id, target, files)
        goes_on = hint is not None or (at, run.status) != (run.steps, "done")
        if place and target and goes_on and _mentions(tx, run_id, place.id):
            runs.send(tx, run_id, _MOVED.format(old=place.id, new=target), by="backstay")
        if hint is not None:
            runs.send(tx, run_id, secret_digests.mask_for(tx, source, hint), by=by)
        return made

    if not (place and place.is_folder):
        if folder is not None:
            raise NotForkable(f"Run {source!r} did not work in a folder, so its fork takes none.")
        return store.write_sync(create)
    home = store.read_sync(launches.load, source).get("origin") or place.id  # not its worktree
    name = re.sub(r"[^\w.-]", "_", run_id)[:60]
    with fork_folders.new_folder(folder or f"{fork_folders.place_beside(home)}-{name}") as target:
        original = place.id if os.path.isdir(place.id) else home
        left = folders.write_as_of(store, source, at, original, target)
        later = store.read_sync(scans.after, source, at, place.id)
        left += fork_folders.detach(original, target, later)
        made = store.write_sync(create, target, fork_folders.files_in(target))
    unrecorded = store.read_sync(folder_log.caveats, source)  # those on git are about an undo
    return replace(made, caveats=[*left, *(it for it in unrecorded if not it.startswith("Git's"))])


def existing(tx: Transaction, source: str, run_id: str) -> Fork | None:
    """The fork of `source` that has this id, if there is one."""
    branch = branching.of(tx, run_id)
    if not (branch and branch.steps and branch.source == source):
        return None
    made = Fork(run_id, source, branch.steps, branch.conversation)
    place = journal.place(tx, run_id)
    if place and (named := workspaces.name_of(tx, place.id)):
        turn = threads.turn_of(tx, place.id, run_id)
        return replace(made, workspace=named[1], thread=turn[0] if turn else None)
    return replace(made, folder=place.id) if place and place.is_folder else made


def _check(tx: Transaction, source: str, at: int, run_id: str) -> WorkspacePlace | None:
    """Refuse a fork that cannot be made. Returns where the source has its files."""
    run = runs.get(tx, source)
    if run.parent is not None:
        raise NotForkable(f"This is a sub-agent of run {run.root!r}. Fork that one.")
    if type(at) is not int or not 0 < at <= run.steps:
        raise UnknownStep.of(source, at, run.steps)
    if at == run.steps and run.status != "done":
        is_open = any(it.state != "done" and it.kind == "tool" for it in journal.at(tx, source, at))
        if is_open or run.status == "running" or branching.is_unanswered(tx, source, at):
            way = f"Fork at step {at - 1}" if at > 1 else "Start a new run"
            raise NotForkable(f"Step {at} of run {source!r} is not finished. {way}.")
    branching.check_free(tx, run_id)
    launch = launches.load(tx, source)
    if launch.get("chat") and schedule.start_of(tx, source) is None:
        if source != f"{launch['chat']}.1":
            raise NotForkable(f"The history that turn {source!r} began with was not recorded.")
    if any(change.diff is not None for change in folder_log.log(tx, source)):
        journal.check_unchanged(tx, source, at)
    place = journal.place(tx, source)
    if place and not (place == MEMORY or place.is_folder or workspaces.name_of(tx, place.id)):
        raise NotForkable(
            f"Run {source!r} has its files in {place.id!r} ({place.provider}), which this store "
            "has no record of. So they cannot be copied as they were."
        )
    return place


def _create(
    tx: Transaction,
    source: runs.RunRow,
    at: int,
    run_id: str,
    folder: str | None,
    files: Sequence[str],
) -> Fork:
    old = new = _check(tx, source.id, at, run_id)
    branch = branching.create(tx, source, run_id, at)
    conversations = branching.conversation_of(tx, source.id), branch.conversation
    name = thread = None
    renamed: dict[str, str] = {}
    options: dict[str, Any] = {}
    if old and folder:
        new = WorkspacePlace(old.provider, folder)
        folder_log.copy_log(tx, source.id, run_id, at, folder)
        scans.copy(tx, source.id, run_id, at, folder)
        options = _moved(launches.load(tx, source.id), old.id, folder)
        for path in files:
            renamed |= seen.renaming(os.path.join(old.id, path), os.path.join(folder, path))
    elif old == MEMORY:
        journal.copy_files(tx, source.id, run_id, at)
    elif old:
        new, name, thread, renamed = _copy_workspace(tx, source.id, at, run_id, old)
    copies = branching.copy_steps(tx, source, run_id, at, new)
    branching.copy_memory(tx, source, at, conversations, copies, renamed)
    if old and new and thread:  # a turn keeps its archive and its reads under its thread
        conversations = workspaces.hashed([old.id, thread]), workspaces.hashed([new.id, thread])
        branching.copy_memory(tx, source, at, conversations, copies, renamed)
    if new and name:
        views.restore(tx, new.id, conversations[1])
    branching.copy_secrets(tx, source, branch.conversation)
    launches.copy(tx, source.id, run_id, **options)
    if isinstance(start := schedule.start_of(tx, source.id), dict):
        start["conversation_id"] = branch.conversation
    if schedule.driver_of(tx, source.id) == turn_queue.DRIVER:  # its start is its thread
        schedule.add(tx, run_id, turn_queue.DRIVER, [source.tenant, name, thread])
    else:
        _schedule(tx, source.id, run_id, start)
    runs.log(tx, run_id, "forked", {"step": at, "run": source.id})
    return Fork(run_id, source.id, at, branch.conversation, folder, name, thread)


def _moved(launch: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    """Point the command's options at the fork's folder, or its check would test the original."""
    named = re.compile(rf"(?<![\w./-]){re.escape(old)}(?![\w.-])")
    added = new.removeprefix(old)

    def moved(text: str) -> str:
        return named.sub(lambda _: new, text)

    verify, allow, deny = launch.get("verify"), launch.get("allow", []), launch.get("deny", [])
    if shlex.quote(added) != added and any(map(named.search, [verify or "", *allow, *deny])):
        raise NotForkable(
            f"This run's commands name {old}. Give the fork a folder whose path needs no quotes."
        )
    return {
        "folder": new,
        "origin": None,
        "verify": verify and moved(verify),
        "allow": list(map(moved, allow)),
        "deny": list(dict.fromkeys([*deny, *map(moved, deny)])),
        "writable": list(map(moved, launch.get("writable", []))),
    }


def _copy_workspace(
    tx: Transaction, source: str, at: int, run_id: str, old: WorkspacePlace
) -> tuple[WorkspacePlace, str, str | None, dict[str, str]]:
    """The copy's place, name and thread, and the new keys of what the model had read."""
    tenant, name = workspaces.name_of(tx, old.id) or ("", "")
    name = f"{name[: limits.ID_CHARS // 2]}-{run_id}"[: limits.ID_CHARS]
    new = WorkspacePlace(old.provider, workspaces.identify(tenant, name))
    if workspaces.name_of(tx, new.id):
        raise NotForkable(f"The workspace {name!r} exists already. Give the fork another id.")
    if (seq := workspace_copies.after_step(tx, old.id, source, at)) is None:
        raise NotForkable(f"How run {source!r} left its workspace at step {at} was not recorded.")
    renamed: dict[str, str] = {}
    for path in workspace_copies.copy(tx, old.id, tenant, name, seq):
        renamed[seen.pages_of(f"{old.id}/{path}")] = seen.pages_of(f"{new.id}/{path}")
    workspace_copies.copy_marks(tx, source, run_id, at)
    if turn := threads.turn_of(tx, old.id, source):
        workspace_copies.copy_turn(tx, (old.id, new.id), turn[0], (source, run_id))
    return new, name, turn[0] if turn else None, renamed


def _schedule(tx: Transaction, source: str, run_id: str, start: object) -> None:
    """Schedule the new run for the source's agent. It is not due until someone resumes it."""
    if start is not None:
        schedule.keep_start(tx, run_id, start, schedule.context_of(tx, source))
    if (driver := schedule.driver_of(tx, source)) and driver.startswith(AGENT):
        schedule.add(tx, run_id, driver)


def _mentions(tx: Transaction, run_id: str, folder: str) -> bool:
    """Whether the model has come across this path, and so might use it in a command."""
    steps, task = timeline.load(tx, run_id, whole=True), runs.task_of(tx, runs.get(tx, run_id))
    return folder in task or any(timeline.mentions(step, folder) for step in steps)


def finished(tx: Transaction, run_id: str) -> runs.RunRow:
    """Get a run that a follow-up can go on from, or raise `NotForkable`."""
    run = runs.get(tx, run_id)
    if run.parent is not None:
        raise NotForkable(f"This is a sub-agent of run {run.root!r}. Go on from that one.")
    if run.status != "done":
        raise NotForkable(
            f"Run {run_id!r} is not done ({run.status}). Resume it with a hint, or fork it."
        )
    if folder_log.awaits_review(tx, run_id):
        raise NotForkable(f"Accept or discard the changes of run {run_id!r} first.")
    place = journal.place(tx, run_id)
    if place and (turn := threads.turn_of(tx, place.id, run_id)):
        raise NotForkable(f"Run {run_id!r} is a turn in the thread {turn[0]!r}. Write to that.")
    return run


def follow_up(tx: Transaction, source: str, run_id: str, task: str) -> bool:
    """Create a run that goes on from a finished one, for its masked `task`. False if it exists."""
    known = branching.of(tx, check_name(run_id, "run id"))
    if known and (known.source, known.steps) == (source, 0):
        return False
    runs.lock(tx, source)
    run = finished(tx, source)
    conversation = branching.create(tx, run, run_id, 0).conversation
    continue_conversation(tx, run, conversation)
    journal.copy_files(tx, source, run_id, None)
    runs.set_task(tx, run_id, task)
    launches.copy(tx, source, run_id, task=task)
    _schedule(tx, source, run_id, _start(tx, run, task, conversation))
    runs.log(tx, run_id, "continues", {"step": 0, "run": source})
    return True


def continue_conversation(tx: Transaction, run: runs.RunRow, conversation: str) -> None:
    """Copy a finished run's archive, reads and secrets to a new conversation."""
    conversations = branching.conversation_of(tx, run.id), conversation
    branching.copy_memory(tx, run, run.steps, conversations, {}, {})
    branching.copy_secrets(tx, run, conversation)
    place = journal.place(tx, run.id)
    if place and workspaces.name_of(tx, place.id):
        views.restore(tx, place.id, conversation)


def _start(tx: Transaction, run: runs.RunRow, task: str, conversation: str) -> object:
    """The start of a follow-up. Its context and limits are those of the run that it follows."""
    known: Any = schedule.start_of(tx, run.id) or _BARE_START
    if is_sealed := isinstance(known, str):
        known = json.loads(sealed.from_envelope(known, schedule.START, sealed.FORMATS))
    prompt = [{"kind": "request", "parts": [{"part_kind": "user-prompt", "content": task}]}]
    start = known | {
        "prompt": prompt,
        "history": sent.history(tx, run),
        "conversation_id": conversation,
    }
    return (
        sealed.enveloped(json.dumps(start), schedule.START, sealed.FORMATS) if is_sealed else start
    )
