"""The API for runs."""

import re
from base64 import urlsafe_b64decode
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, cast

import anyio
from fastapi import Query, Response
from pydantic import BaseModel

from backstay.console import advice
from backstay.console.access import CallerAccess
from backstay.console.api.common import (
    Key,
    Limit,
    Number,
    Saying,
    Since,
    Until,
    api_router,
    json_safe,
)
from backstay.console.api.spend import Cost
from backstay.console.api.workspaces import download
from backstay.console.rendering import shortened
from backstay.core import limits
from backstay.core.codec import digest
from backstay.core.days import Days
from backstay.core.errors import RunFinished
from backstay.core.rejections import NotFound
from backstay.core.requests import Request
from backstay.store import (
    batches,
    branching,
    events,
    folder_log,
    overview,
    requests,
    runs,
    schedule,
    timeline,
)
from backstay.store.database import Transaction
from backstay.store.overview import Budget, Listed, Point

routes = api_router("runs")

_CHART_POINTS = 200
_FAILED_COMMAND = re.compile(r"^\[(Exit code (?!0\b)|Timed out|Killed).*\]\Z", re.MULTILINE)


class RunReport(BaseModel):
    """`usage` is a sample of the run's model requests, and `requests` are those that wait.

    `waits` are those for a signal or a time. A sub-agent's `way_on` is that of its `root`.
    `source` is the run that it was forked from or follows up, and `branches` are those that come
    from it. `sandbox` says how its commands are confined.
    """

    run: Listed
    model: str | None
    folder: str | None
    awaits_review: bool
    can_go_on: bool
    root: str
    batch: str | None
    way_on: advice.WayOn | None
    sandbox: dict[str, Any] | None
    source: Listed | None
    shared_steps: int
    branches: list[Listed]
    output: Any
    cost: Cost
    budget: Budget | None
    usage: list[Point]
    requests: list[Request]
    waits: list[Request]


class ToolCall(BaseModel):
    """`title` and `summary` are one line each. A `result` that `is_cut` lacks its middle.

    `failed` marks a command that did not exit with 0. `/images` has the result's `images`.
    """

    id: str
    tool: str
    title: str
    args: Any = None
    outcome: str
    summary: str = ""
    result: str = ""
    is_cut: bool
    failed: bool
    images: int


class RunStep(BaseModel):
    step: int
    text: str
    calls: list[ToolCall]


class Happening(BaseModel):
    """An event of the run's log. It came after the response of `step`."""

    seq: int
    at: float
    step: int
    kind: str
    text: str
    data: dict[str, Any]


class Timeline(BaseModel):
    first: int
    last: int
    steps: list[RunStep]
    events: list[Happening]
    children: list[Listed]


class Stopping(BaseModel):
    was_running: bool


@routes.get("/runs")
async def list_runs(
    access: CallerAccess,
    q: Annotated[
        str, Query(max_length=limits.SEARCH_CHARS, description="Words of the task or the id.")
    ] = "",
    status: runs.Status | None = None,
    since: Since = None,
    until: Until = None,
    sort: overview.Order = "newest",
    before: Annotated[str | None, Query(description="The last id of the previous page.")] = None,
    limit: Limit = 50,
) -> list[Listed]:
    """Runs, newest or dearest first. Those of sub-agents are listed only if `q` finds them.

    The rows of batches are left out unless there is a `q`, a `status` or `sort=cost`.
    """
    return await access.store.read(
        overview.search,
        access.caller.tenant,
        words=q,
        status=status,
        days=Days.between(since, until),
        order=sort,
        before=(await access.run(before)).id if before else None,
        limit=limit,
    )


@routes.get("/runs/{id:path}")
async def get_run(access: CallerAccess, id: str) -> RunReport:
    """How a run stands, what it cost, and what it waits for."""
    tenant = (await access.run(id)).tenant

    def gather(tx: Transaction) -> RunReport:
        setup, outcome = (json_safe(runs.detail(tx, id, it) or {}) for it in ("setup", "outcome"))
        run = overview.one(tx, tenant, id)
        assert run is not None
        usage, budget = overview.usage(tx, tenant, id, _CHART_POINTS)
        stored, branch = runs.get(tx, id), branching.of(tx, id)
        can_go_on = overview.can_go_on(tx, stored)
        waiting = json_safe(requests.pending(tx, id, of_people=False))
        return RunReport(
            run=replace(run, task=runs.task_of(tx, stored)),
            model=setup.get("model"),
            folder=overview.folder(tx, stored),
            awaits_review=folder_log.awaits_review(tx, id),
            can_go_on=can_go_on,
            root=stored.root,
            batch=batches.of_run(tx, stored.root),
            way_on=advice.way_on(tx, access, stored.root) if can_go_on else None,
            sandbox=json_safe(runs.sandbox_of(tx, stored.root)),
            source=overview.one(tx, tenant, branch.source) if branch else None,
            shared_steps=branch.steps if branch else 0,
            branches=overview.branches(tx, tenant, id, limits.PAGE_ROWS),
            output=outcome.get("output"),
            cost=Cost.of(overview.cost(tx, stored)),
            budget=budget,
            usage=usage,
            requests=[each for each in waiting if each.is_for_people],
            waits=[each for each in waiting if not each.is_for_people],
        )

    return await access.store.read(gather)


@routes.get("/timeline/{id:path}")
async def get_timeline(
    access: CallerAccess,
    id: str,
    last: Number | None = None,
    limit: Limit = 50,
    whole: bool = False,
) -> Timeline:
    """Up to `limit` steps that end with `last`, with their events and sub-agents."""
    tenant = (await access.run(id)).tenant

    def gather(tx: Transaction) -> Timeline:
        latest = runs.get(tx, id).steps
        end = latest if last is None else min(last, latest)
        shown = range(max(1, end - limit + 1), end + 1)
        steps = timeline.load(tx, id, from_step=shown.start, to_step=end, whole=True)
        for step, call in ((each["step"], call) for each in steps for call in each["calls"]):
            result = call.get("result", "")
            call["title"] = timeline.describe_call(call["tool"], call.get("args"))
            call["result"] = result if whole else shortened(result, limits.SHOWN_RESULT_CHARS)
            call["is_cut"] = call["result"] != result
            call["failed"] = call["tool"] == "execute" and bool(_FAILED_COMMAND.search(result))
            has_images = "image/" in result
            call["images"] = len(overview.images(tx, id, step, call["id"])) if has_images else 0
        happenings = [
            {**vars(event), "step": step, "text": timeline.describe_event(event)}
            for event in events.read(tx, runs.stream(id))
            if (step := min(event.data["step"], latest)) in shown or (not step and shown.start == 1)
        ]
        return Timeline(
            first=shown.start,
            last=end,
            steps=json_safe(cast(Any, steps)),
            events=json_safe(cast(Any, happenings)),
            children=overview.children(tx, tenant, id, shown),
        )

    return await access.store.read(gather)


@routes.get("/images/{id:path}", response_class=Response)
async def get_image(
    access: CallerAccess, id: str, step: Number, call: str, number: Number = 0
) -> Response:
    """An image in the result of a call, counted from 0."""
    found = await access.store.read(overview.images, (await access.run(id)).id, step, call)
    for media_type, data in found[number : number + 1]:
        with suppress(ValueError):  # a tool's own JSON may only look like a file
            return download(media_type.replace("/", "."), urlsafe_b64decode(data))
    raise NotFound("The result of this call has no such image.")


@routes.post("/runs/{id:path}/messages", status_code=204)
async def steer_run(access: CallerAccess, id: str, body: Saying, key: Key) -> None:
    """Leave a message, which the model gets with its next request."""
    run = await access.run(id)
    if run.status != "done" and not await access.store.read(overview.can_go_on, run):
        raise RunFinished(
            "This sub-agent's parent went on without it, so it cannot take a message."
        )
    await access.store.write(
        runs.send, run.id, body.text, by=access.caller.actor, key=key and digest(key)
    )


@routes.post("/runs/{id:path}/stop")
async def stop_run(access: CallerAccess, id: str) -> Stopping:
    """Ask a run to stop, in whichever process it is. Its open requests are denied."""
    run, by = await access.run(id), access.caller.actor

    def stop(tx: Transaction) -> None:
        requests.stop_waiting(tx, run.id, by=by)
        schedule.stop(tx, run.id, by=by)

    await access.store.write(stop)
    if run.status == "running":
        # It may have been about to pause, and would then leave its requests open.
        with anyio.move_on_after(limits.GRACE_SECONDS):
            while (await access.run(id)).status == "running":
                await anyio.sleep(limits.POLL_SECONDS)
        await access.store.write(requests.stop_waiting, run.id, by=by)
    return Stopping(was_running=run.status == "running")


@routes.post("/runs/{id:path}/dismiss", status_code=204)
async def dismiss_run(access: CallerAccess, id: str) -> None:
    """Take a run that ended early out of the inbox."""
    await access.store.write(overview.dismiss, (await access.run(id)).id, by=access.caller.actor)
