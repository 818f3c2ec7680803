"""The API for what a run changed: its diffs, and accepting, discarding and undoing them."""

import os
import threading
from collections.abc import Callable
from functools import partial

from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

from backstay.console.access import Access, CallerAccess
from backstay.console.api.common import Body, Diff, Key, Number, T, api_router, json_safe
from backstay.core.codec import digest
from backstay.core.rejections import NotAllowed, NotFound
from backstay.store import events, folder_log, overview, runs, scans
from backstay.store.database import Transaction
from backstay.workspace import authored
from backstay.workspace.folders import Settled, accept, discard, redo, undo
from backstay.workspace.recording import catch_up
from backstay.workspace.restoring import OnClash

routes = api_router("changes")

# A repeat of a request can come while the first is still at work.
_one_at_a_time = threading.Lock()


class Change(Diff):
    """`steps` are those that made it, if that is known."""

    state: folder_log.State
    steps: list[int]


class Merging(Body):
    """`on_clash` is for files that a person has changed too: keep those, or overwrite them."""

    on_clash: OnClash = "refuse"


class Undoing(Merging):
    """The changes of steps 1 to `to` stay."""

    to: Number = 0


class Restored(BaseModel):
    """`left` has sentences on what was not changed, or may not have been the run's."""

    changed: list[str]
    left: list[str]


@routes.get("/changes/{id:path}")
async def get_changes(access: CallerAccess, id: str) -> list[Change]:
    """What a run changed in its folder or workspace."""
    run = await access.run(id)
    cut_off = await access.store.read(scans.of_run, id, only_open=True)
    may_scan = run.status != "running" and not access.caller.read_only
    if cut_off and may_scan and await has_folder(access, run):
        await run_in_threadpool(catch_up, access.store, id)
    on_disk = json_safe(await access.store.read(folder_log.diffs, id))
    in_workspace = await access.store.read(authored.diffs, run.tenant, id, access.mask)
    return [
        *(
            Change(path=it.path, state=it.state, diff=it.diff or it.header, steps=it.steps)
            for it in on_disk
        ),
        *(Change(path=path, state="written", diff=diff, steps=[]) for path, diff in in_workspace),
    ]


@routes.get("/caveats/{id:path}")
async def get_caveats(access: CallerAccess, id: str) -> list[str]:
    """What the record of a run's changes lacks, and what its last accept, undo or redo left."""

    def gather(tx: Transaction) -> list[str]:
        last = events.of_kind(tx, runs.stream(id), "restored", after=0)[-1:]
        left = [sentence for event in last for sentence in event.data["left"]]
        return json_safe(list(dict.fromkeys([*left, *folder_log.caveats(tx, id)])))

    await access.run(id)
    return await access.store.read(gather)


@routes.post("/changes/{id:path}/accept")
async def accept_changes(
    access: CallerAccess, id: str, key: Key, body: Merging | None = None
) -> list[str]:
    """Merge what a run staged into its folder, and name the files that changed."""
    work = partial(accept, access.store, id, on_clash=(body or Merging()).on_clash)
    return (await _restore(access, id, key, work, "accepted the changes")).changed


@routes.post("/changes/{id:path}/discard", status_code=204)
async def discard_changes(access: CallerAccess, id: str) -> None:
    """Drop what a run staged."""
    await in_folder(access, id, partial(discard, access.store, id), may_be_gone=True)


@routes.post("/changes/{id:path}/undo")
async def undo_changes(
    access: CallerAccess, id: str, key: Key, body: Undoing | None = None
) -> Restored:
    """Take back what a run changed in its folder, keeping what others did."""
    body = body or Undoing()
    work = partial(undo, access.store, id, to=body.to, on_clash=body.on_clash)
    what = "undid the changes" + f" after step {body.to}" * bool(body.to)
    return await _restore(access, id, key, work, what)


@routes.post("/changes/{id:path}/redo")
async def redo_changes(
    access: CallerAccess, id: str, key: Key, body: Merging | None = None
) -> Restored:
    """Take back the last undo."""
    work = partial(redo, access.store, id, on_clash=(body or Merging()).on_clash)
    return await _restore(access, id, key, work, "took back the last undo")


async def _restore(
    access: Access, id: str, key: str | None, work: Callable[[], Settled], what: str
) -> Restored:
    store, key = access.store, key and digest(key)

    def once() -> Restored:
        if earlier := store.read_sync(runs.logged, id, "restored", key):
            return Restored(changed=[], left=earlier["left"])
        settled = work()
        done = Restored(changed=json_safe(settled), left=json_safe(settled.left))
        facts = {"by": access.caller.actor, "what": what, "key": key, "left": done.left}
        store.write_sync(
            runs.log, id, "restored", facts | {"step": store.read_sync(runs.get, id).steps}
        )
        return done

    return await in_folder(access, id, once)


async def has_folder(access: Access, run: runs.RunRow) -> bool:
    """Whether the run's folder is on this machine, and within the caller's reach."""
    folder = await access.store.read(overview.folder, run)
    return access.is_operator and folder is not None and os.path.isdir(folder)


async def in_folder(
    access: Access, id: str, work: Callable[[], T], *, may_be_gone: bool = False
) -> T:
    """Do work that touches a run's folder, if the caller may."""
    run = await access.run(id)
    if not access.is_operator:
        raise NotAllowed("Only the tenant 'default' can change folders on this server's machine.")
    if not (may_be_gone or await has_folder(access, run)):
        raise NotFound("The run has no folder on this machine. Use `backstay` where its folder is.")

    def alone() -> T:
        with _one_at_a_time:
            return work()

    return await run_in_threadpool(alone)
