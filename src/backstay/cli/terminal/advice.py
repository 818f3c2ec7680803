"""What to do next, as commands that are ready to paste."""

import shlex
from contextlib import suppress

from backstay.cli import launches
from backstay.core.errors import StoreError
from backstay.store import SqlStore, batches, requests, run_info, runs, schedule


def command(verb: str, id: str, store: SqlStore, *flags: str) -> str:
    options = [*flags, *_store_option(store)]
    words = [*options, "--", id] if id.startswith("-") else [id, *options]
    return shlex.join(["backstay", verb, *words])


def chat_command(chat_id: str, store: SqlStore) -> str:
    return shlex.join(["backstay", "chat", "--continue", "--id", chat_id, *_store_option(store)])


def how_to_review(run_id: str, store: SqlStore) -> str:
    steps = (command(verb, run_id, store) for verb in ("diff", "accept", "discard"))
    return "\n  ".join([f"The changes of run {run_id} wait for your review:", *steps])


def how_to_follow_up(run_id: str, store: SqlStore) -> str:
    after = shlex.join([f"--after={run_id}", *_store_option(store)])
    return f'To go on from it: backstay run "your task" {after}'


def how_to_resume(run_id: str, store: SqlStore) -> str:
    if (status := store.read_sync(runs.get, run_id).status) in ("running", "done"):
        return f"Run {run_id} needs no resuming."
    if left := store.read_sync(requests.pending, run_id):
        return f"{len(left)} to answer: {command('pending', run_id, store)}"
    is_due = store.read_sync(run_info.get, run_id).due_at is not None
    if is_due and store.read_sync(schedule.has_worker, run_id):
        return f"A worker goes on with it: {command('show', run_id, store, '--follow')}"
    for wait in store.read_sync(requests.pending, run_id, of_people=False):
        if wait.key:
            return f"To wake it: {command('signal', wait.key, store)}"
    if batch := store.read_sync(batches.of_run, run_id):
        if not is_due and status in ("failed", "unverified"):
            return f"It is a row of batch {batch}. To try it again, start that with --retry-failed."
        return f"It is a row of batch {batch}. Unless that is running, start it again to go on."
    launch = store.read_sync(launches.load, run_id)
    if launch is None and is_due:
        return "No worker for its agent is alive. Start one, or make the same call again."
    if launch is None and store.read_sync(schedule.driver_of, run_id):
        resume = command("resume", run_id, store)
        return f"To go on, run it again from its program, or hand it to a worker: {resume}"
    if launch is None:
        return f"To go on, run {run_id} again from the program that started it."
    again = chat_command(launch.chat, store) if launch.chat else command("resume", run_id, store)
    return f"To go on: {again}"


def _store_option(store: SqlStore) -> list[str]:
    """The option that leads to this store, unless a command would use it anyway."""
    with suppress(StoreError):
        if SqlStore().name == store.name:
            return []
    return ["--store", store.name]
