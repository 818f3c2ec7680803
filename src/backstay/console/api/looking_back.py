"""The API for looking back: a step, its request, search, fork, follow-up, compare and export."""

from typing import Annotated, Any

from fastapi import Query, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

from backstay.console.access import CallerAccess
from backstay.console.api.changes import in_folder
from backstay.console.api.common import Body, Key, OrBlank, api_router, json_safe, new_run_id
from backstay.core import limits
from backstay.core.errors import NotForkable
from backstay.core.names import check_message, check_name
from backstay.runner import exports
from backstay.store import launches, overview, schedule, sealed, secret_digests, sent
from backstay.store.database import Transaction
from backstay.store.sent import Sent
from backstay.workspace import forking, looking_back
from backstay.workspace.forking import Fork
from backstay.workspace.looking_back import Comparison, Match

routes = api_router("looking back")


class WholeCall(BaseModel):
    id: str
    tool: str
    args: Any = None
    outcome: str
    result: str = ""
    subagents: list[str]


class WholeStep(BaseModel):
    """`messages` are people's, which came with its request. `changed` are paths of files."""

    step: int
    messages: list[str]
    text: str
    calls: list[WholeCall]
    changed: list[str]


class Forking(Body):
    """With `resume`, the fork is left for a worker, if one can drive it."""

    at: int
    id: str | None = None
    hint: Annotated[str | None, OrBlank] = None
    resume: bool = True


class Forked(BaseModel):
    """Unless it `is_due` for a worker, it waits until it is resumed where its source was run."""

    fork: Fork
    is_due: bool


class FollowingUp(Body):
    text: str
    id: str | None = None


class FollowUp(BaseModel):
    """Unless it `is_due` for a worker, it waits for `backstay resume`."""

    id: str
    is_due: bool


@routes.get("/steps/{id:path}")
async def get_step(access: CallerAccess, id: str, step: int) -> WholeStep:
    """One step, with its results whole."""
    found = await access.store.read(looking_back.step, (await access.run(id)).id, step)
    return WholeStep(**json_safe(found))


@routes.get("/sent/{id:path}")
async def get_sent(access: CallerAccess, id: str, step: int) -> Sent:
    """What the model was sent for a step, with the tokens that each part took."""
    return json_safe(await access.store.read(sent.request, (await access.run(id)).id, step))


@routes.get("/search/{id:path}")
async def search_steps(
    access: CallerAccess,
    id: str,
    q: Annotated[str, Query(min_length=1, max_length=limits.SEARCH_CHARS)],
) -> list[Match]:
    """The steps of a run and its sub-agents that mention `q`, or changed a file so named."""
    return json_safe(await access.store.read(looking_back.search, (await access.run(id)).id, q))


@routes.get("/compare")
async def compare_runs(access: CallerAccess, a: str, b: str) -> Comparison:
    """Where two runs part, and how each came out."""
    pair = [(await access.run(id)).id for id in (a, b)]
    return json_safe(await access.store.read(looking_back.compare, pair[0], pair[1], access.mask))


@routes.get("/export/{id:path}", response_class=Response)
async def export_run(access: CallerAccess, id: str) -> Response:
    """A run and its sub-agents, masked, as JSON Lines."""
    text = await access.store.read(exports.export, (await access.run(id)).id, sealed.FORMATS)
    saved_as = {"Content-Disposition": 'attachment; filename="run.jsonl"'}
    return Response(text, headers=saved_as, media_type="application/x-ndjson")


@routes.post("/forks/{id:path}", status_code=201)
async def fork_run(access: CallerAccess, id: str, body: Forking, key: Key) -> Forked:
    """Make a new run that shares steps 1 to `at`. A folder's copy is put beside it."""
    store, source = access.store, await access.run(id)
    run_id = new_run_id(access, key) if body.id is None else check_name(body.id, "run id")

    def fork() -> Forked:
        made = store.read_sync(forking.existing, id, run_id) if key else None
        if made and made.at == body.at:
            return Forked(fork=json_safe(made), is_due=store.read_sync(schedule.is_active, run_id))
        made = forking.fork(
            store, id, at=body.at, id=run_id, hint=body.hint, by=access.caller.actor
        )
        is_due = body.resume and store.write_sync(_leave_for_worker, run_id)
        return Forked(fork=json_safe(made), is_due=is_due)

    if await store.read(overview.folder, source):
        return await in_folder(access, id, fork, may_be_gone=True)
    return await run_in_threadpool(fork)


@routes.post("/follow-ups/{id:path}", status_code=201)
async def follow_up(access: CallerAccess, id: str, body: FollowingUp, key: Key) -> FollowUp:
    """Go on with a finished run's conversation, in a new run. The same `id` again does nothing."""
    source, text = await access.run(id), check_message(body.text, "text")
    run_id = new_run_id(access, key) if body.id is None else body.id

    def create(tx: Transaction) -> bool:
        task = secret_digests.mask_for(tx, source.id, text)
        if not forking.follow_up(tx, source.id, run_id, task):
            return schedule.is_active(tx, run_id)
        if launches.load(tx, run_id).get("origin"):
            raise NotForkable("This needs a new worktree, so use `backstay run --after`.")
        if not (schedule.driver_of(tx, run_id) or launches.load(tx, run_id)):
            raise NotForkable(
                f"Only the program that started run {id!r} has its agent, so that has to go on "
                "from it. For a worker to do so, give the agent a name."
            )
        return _leave_for_worker(tx, run_id)

    return FollowUp(id=run_id, is_due=await access.store.write(create))


def _leave_for_worker(tx: Transaction, run_id: str) -> bool:
    if has_driver := schedule.driver_of(tx, run_id) is not None:
        schedule.resume(tx, run_id)
    return has_driver
