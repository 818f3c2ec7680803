"""The API for runs."""

import os
from dataclasses import replace
from datetime import UTC, date, datetime, time
from typing import Annotated, Any, cast

from fastapi import Query
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

from backstay.console.access import CallerAccess
from backstay.console.api.common import Diff, Limit, Number, Saying, api_router, json_safe
from backstay.console.api.spend import Cost
from backstay.core import limits
from backstay.core.money import Spend
from backstay.core.rejections import NotFound
from backstay.core.requests import Request
from backstay.store import events, folders, ledger, overview, requests, runs, timeline
from backstay.store.database import Transaction
from backstay.store.overview import Budget, Listed, Point
from backstay.workspace import authored
from backstay.workspace.folders import accept, discard

routes = api_router("runs")

_CHART_POINTS = 200


class RunReport(BaseModel):
    """`usage` is a sample of the run's model requests, and `requests` are those that wait."""

    run: Listed
    model: str | None
    folder: str | None
    output: Any
    cost: Cost
    budget: Budget | None
    usage: list[Point]
    requests: list[Request]


class ToolCall(BaseModel):
    """`title` and `summary` are one line each. `result` is cut at 2,000 characters."""

    id: str
    tool: str
    title: str
    args: Any = None
    outcome: str
    summary: str = ""
    result: str = ""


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


class Change(Diff):
    state: folders.State


class Stopping(BaseModel):
    was_running: bool


@routes.get("/runs")
async def list_runs(
    access: CallerAccess,
    q: Annotated[
        str, Query(max_length=limits.SEARCH_CHARS, description="Words of the task or the id.")
    ] = "",
    status: runs.Status | None = None,
    since: Annotated[date | None, Query(description="A UTC day.")] = None,
    before: Annotated[str | None, Query(description="The last id of the previous page.")] = None,
    limit: Limit = 50,
) -> list[Listed]:
    """Runs, newest first. Those of sub-agents are listed only if `q` finds them."""
    return await access.store.read(
        overview.search,
        access.caller.tenant,
        words=q,
        status=status,
        since=datetime.combine(since, time(), UTC).timestamp() if since else None,
        before=(await access.run(before)).id if before else None,
        limit=limit,
    )


@routes.get("/runs/{id:path}")
async def get_run(access: CallerAccess, id: str) -> RunReport:
    """How a run stands, what it cost, and what it waits for."""
    tenant = (await access.run(id)).tenant

    def gather(tx: Transaction) -> RunReport:
        setup, launch, outcome = (
            json_safe(runs.detail(tx, id, name) or {}) for name in ("setup", "launch", "outcome")
        )
        run = overview.one(tx, tenant, id)
        assert run is not None
        usage, budget = overview.usage(tx, tenant, id, _CHART_POINTS)
        stored = runs.get(tx, id)
        return RunReport(
            run=replace(run, task=runs.task_of(tx, stored)),
            model=setup.get("model"),
            folder=launch.get("folder"),
            output=outcome.get("output"),
            cost=Cost.of(Spend.total(ledger.of_run(tx, id, stored.root, "model").values())),
            budget=budget,
            usage=usage,
            requests=json_safe(requests.pending(tx, id)),
        )

    return await access.store.read(gather)


@routes.get("/timeline/{id:path}")
async def get_timeline(
    access: CallerAccess, id: str, last: Number | None = None, limit: Limit = 50
) -> Timeline:
    """Up to `limit` steps that end with `last`, with their events and sub-agents."""
    tenant = (await access.run(id)).tenant

    def gather(tx: Transaction) -> Timeline:
        latest = runs.get(tx, id).steps
        end = latest if last is None else min(last, latest)
        shown = range(max(1, end - limit + 1), end + 1)
        steps = timeline.load(tx, id, from_step=shown.start, to_step=end)
        for call in (call for step in steps for call in step["calls"]):
            call["title"] = timeline.describe_call(call["tool"], call.get("args"))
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


@routes.get("/changes/{id:path}")
async def get_changes(access: CallerAccess, id: str) -> list[Change]:
    """What a run changed in its folder or workspace."""
    tenant = (await access.run(id)).tenant
    mask = access.turns.mask if access.turns else str
    on_disk = await access.store.read(folders.diffs, id)
    in_workspace = await access.store.read(authored.diffs, tenant, id, mask)
    return [
        *(Change(**json_safe(vars(change))) for change in on_disk),
        *(Change(path=path, state="written", diff=diff) for path, diff in in_workspace),
    ]


@routes.post("/changes/{id:path}/accept")
async def accept_changes(access: CallerAccess, id: str) -> list[str]:
    """Merge what a run staged into its folder, and name the files that changed."""
    launch = await access.store.read(runs.detail, (await access.run(id)).id, "launch")
    if not (launch and os.path.isdir(launch["folder"])):
        raise NotFound("The run's folder is not on this machine. Accept its changes where it is.")
    return json_safe(await run_in_threadpool(accept, access.store, id))


@routes.post("/changes/{id:path}/discard", status_code=204)
async def discard_changes(access: CallerAccess, id: str) -> None:
    """Drop what a run staged."""
    await run_in_threadpool(discard, access.store, (await access.run(id)).id)


@routes.post("/runs/{id:path}/messages", status_code=204)
async def steer_run(access: CallerAccess, id: str, body: Saying) -> None:
    """Leave a message, which the model gets with its next request."""
    await access.store.say((await access.run(id)).id, body.text, by=access.caller.actor)


@routes.post("/runs/{id:path}/stop")
async def stop_run(access: CallerAccess, id: str) -> Stopping:
    """Ask a run to stop, in whichever process it is. It can be resumed."""
    was_running = await access.store.stop((await access.run(id)).id, by=access.caller.actor)
    return Stopping(was_running=was_running)


@routes.post("/runs/{id:path}/dismiss", status_code=204)
async def dismiss_run(access: CallerAccess, id: str) -> None:
    """Take a run that ended early out of the inbox."""
    await access.store.write(overview.dismiss, (await access.run(id)).id, by=access.caller.actor)
