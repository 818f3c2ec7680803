"""The pages. Each is drawn from the API's own functions, and changes things through the API."""

import json
import time
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from fastapi import Request as HTTPRequest
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from backstay.console import advice
from backstay.console.access import Access, CallerAccess, InWorkspace
from backstay.console.api import (
    batches,
    changes,
    driving,
    inbox,
    looking_back,
    runs,
    spend,
    threads,
    workspaces,
)
from backstay.console.api.common import Limit, Number, OrBlank, Skip
from backstay.console.middleware import SafeRoute
from backstay.console.rendering import page, query
from backstay.core import limits
from backstay.core.editor_text import editable
from backstay.core.rejections import InvalidInput, NotFound
from backstay.core.requests import Request
from backstay.core.text import text_in
from backstay.store import overview, requests
from backstay.store.batches import FAILED
from backstay.store.batches import Status as RowStatus
from backstay.store.database import Transaction
from backstay.store.runs import Status
from backstay.workspace import Proposal, Workspace

routes = APIRouter(route_class=SafeRoute, include_in_schema=False)

Days = Annotated[int, Query(ge=0, le=366)]
Day = Annotated[date | None, OrBlank]
Search = Annotated[str, Query(max_length=limits.SEARCH_CHARS)]
View = Literal["read", "edit", "history", "proposals"]

_ROWS: dict[str, tuple[RowStatus, ...]] = {"failed": FAILED, "waiting": ("waiting",), "all": ()}


@routes.get("/")
async def inbox_page(access: CallerAccess, skip: Skip = 0) -> Response:
    found = await inbox.get_inbox(access, skip)
    decided = await access.store.read(lambda tx: {r.id: _decided(tx, r) for r in found.ready})
    expired = {id for id, asked in decided.items() for r in asked if str(r.decision) == "expired"}
    ways = await access.store.read(
        lambda tx: {
            r.id: advice.way_on(tx, access, r.id)
            for r in (*found.ready, *found.stranded, *found.stalled)
        }
    )
    shown = {"skip": skip, "decided": decided, "expired": expired, "ways": ways}
    return await _page(access, "inbox.html", inbox=found, **shown)


@routes.get("/requests/{id}")
async def request_page(access: CallerAccess, id: str, whole: bool = False) -> Response:
    asking = await access.store.read(inbox.Asking.of, await inbox.get_request(access, id))
    return await _page(access, "request.html", asking=asking, whole=whole)


@routes.get("/proposals/{id}")
async def proposal_page(
    access: CallerAccess, ws: InWorkspace, id: Number, whole: bool = False, edit: bool = False
) -> Response:
    text = None
    if edit and not access.caller.read_only:
        data = await ws.proposed(id)
        if data is None or len(data) > limits.SHOWN_BYTES or (text := text_in(data)) is None:
            raise InvalidInput(f"Proposal {id} is not text, or is too large to edit here.")
    proposal = await _as_saved(ws, await ws.proposal(id))
    return await _page(
        access, "proposal.html", ws=ws, proposal=proposal, whole=whole, text=text and editable(text)
    )


@routes.get("/runs")
async def runs_page(
    access: CallerAccess,
    q: Search = "",
    status: Status | Literal[""] = "",
    days: Days = 0,
    sort: Literal["cost", ""] = "",
    before: str | None = None,
) -> Response:
    since, order, most = _since(days), sort or "newest", limits.PAGE_ROWS + 1
    found = await runs.list_runs(access, q, status or None, since, None, order, before, most)
    filters = {"q": q, "status": status, "days": days or None, "sort": sort}
    has_more = len(found) > limits.PAGE_ROWS
    return await _page(
        access,
        "runs.html",
        runs=found[: limits.PAGE_ROWS],
        has_more=has_more,
        filters=filters,
        before=before,
        agents=await driving.list_agents(access),
    )


@routes.get("/runs/{id:path}")
async def run_page(
    access: CallerAccess,
    id: str,
    view: Literal["timeline", "changes", "request"] = "timeline",
    last: Number | None = None,
    first: Number | None = None,
    step: Annotated[Number | None, OrBlank] = None,
    q: Search = "",
    whole: bool = False,
) -> Response:
    """A refresh gives `first`, to keep the steps on the screen. `step` shows one step, whole."""
    report = await runs.get_run(access, id)
    waiting = *report.requests, *report.waits
    asked = await access.store.read(lambda tx: [inbox.Asking.of(tx, r) for r in waiting])
    shown: dict[str, Any] = {"asked": asked, "whole": whole, "step": step, "q": q.strip()}
    if view == "changes":
        shown["changes"] = await changes.get_changes(access, id)
        shown["caveats"] = await changes.get_caveats(access, id)
        shown["has_folder"] = await changes.has_folder(access, await access.run(id))
    elif view == "request":
        shown["sent"] = await looking_back.get_sent(access, id, step or 1)
    elif step:
        shown["changed"] = (await looking_back.get_step(access, id, step)).changed
        shown["timeline"] = await runs.get_timeline(access, id, step, 1, whole=True)
        shown["whole"] = True
    elif shown["q"]:
        shown["matches"] = await looking_back.search_steps(access, id, shown["q"])
    else:
        last, limit = min(last or report.run.steps, report.run.steps), limits.PAGE_ROWS
        if first:
            last = min(last, first + limits.LISTED_ROWS - 1)
            limit = max(limit, last - first + 1)
        shown["timeline"] = await runs.get_timeline(access, id, last, limit)
    return await _page(access, "run.html", report=report, view=view, **shown)


@routes.get("/batches")
async def batches_page(access: CallerAccess, limit: Limit = 20) -> Response:
    found = await batches.list_batches(access, limit + 1)
    return await _page(access, "batches.html", batches=found[:limit], has_more=len(found) > limit)


@routes.get("/batches/{id:path}")
async def batch_page(
    access: CallerAccess,
    id: str,
    rows: Literal["failed", "waiting", "all"] | None = None,
    after: Skip = 0,
) -> Response:
    batch = await batches.get_batch(access, id)
    rows = rows or ("failed" if batch.failed else "all")
    found = await batches.list_rows(access, id, _ROWS[rows], after, limits.PAGE_ROWS + 1)
    shown = {"rows": found[: limits.PAGE_ROWS], "has_more": len(found) > limits.PAGE_ROWS}
    return await _page(access, "batch.html", batch=batch, view=rows, after=after, **shown)


@routes.get("/compare")
async def compare_page(access: CallerAccess, a: str, b: str, whole: bool = False) -> Response:
    found = await looking_back.compare_runs(access, a, b)
    return await _page(access, "compare.html", comparison=found, whole=whole)


@routes.get("/spend")
async def spend_page(
    access: CallerAccess, days: Days = 30, since: Day = None, until: Day = None, runs: Limit = 10
) -> Response:
    period = None if since or until else days
    since = _since(period) if period else since
    spending = await spend.get_spend(access, since, until, runs + 1)
    today = datetime.now(UTC).date()
    spent_on = [date.fromisoformat(day) for day in spending.by_day] or [today]
    chart = {"first": since or min(spent_on), "last": until or max(today, *spent_on)}
    shown = {"days": period, "since": since, "until": until, "runs": runs, **chart}
    return await _page(access, "spend.html", spending=spending, **shown)


@routes.get("/workspaces")
async def workspaces_page(access: CallerAccess, all: bool = False) -> Response:
    names = await workspaces.list_workspaces(access)
    if len(names) == 1 and not all:
        return RedirectResponse(f"{access.root}/workspace{query(name=names[0])}", 303)
    return await _page(access, "workspaces.html", names=names)


@routes.get("/workspace")
async def workspace_page(
    request: HTTPRequest,
    access: CallerAccess,
    name: str,
    path: str | None = None,
    view: View = "read",
    version: Number | None = None,
    old: Number | None = None,
    thread: str = "main",
    q: str = "",
    whole: bool = False,
    skip: Skip = 0,
    said: Skip = 0,
    first: float | None = None,
) -> Response:
    """`skip` leaves out the latest decided proposals, and `said` the latest of the chat."""
    ws = access.workspace(name)
    seq, artifacts = await ws.seq(), await ws.list(archived=True)
    live = [each.path for each in artifacts if not each.archived]
    if path is None and view == "read" and live:
        path = min(live, key=lambda path: (not path.endswith(".md"), path.count("/")))
    shown = await _artifact(ws, path, view, version, old) if path and view != "proposals" else {}
    chosen = {"path": path, "version": shown["revision"].version if "history" in shown else version}
    proposals = await ws.proposals(None if view == "proposals" else "open")
    decided = [each for each in reversed(proposals) if each.status != "open"][skip:]
    return await _page(
        access,
        "workspace.html",
        **{"head": None, "text": None, "document": None, **shown},
        address=query(**{**request.query_params, **chosen, "token": None, "first": None}),
        ws=ws,
        seq=seq,
        path=path,
        view=view,
        q=q,
        artifacts=[each for each in artifacts if q.lower() in each.path.lower()],
        whole=whole,
        open=[each for each in proposals if each.status == "open"],
        decided=[await _as_saved(ws, each) for each in decided[: limits.DECIDED_PROPOSALS]],
        has_older=len(decided) > limits.DECIDED_PROPOSALS,
        skip=skip,
        said=said,
        thread=await threads.get_thread(ws, thread, skip=said, first=first)
        if access.turns
        else None,
        threads=await threads.list_threads(ws) if access.turns else [],
        typing=access.turns.typing(ws).get(thread, "") if access.turns else "",
    )


async def _artifact(
    ws: Workspace, path: str, view: View, version: int | None, old: int | None
) -> dict[str, Any]:
    head = await ws.head(path)
    if head is None:
        if view != "edit":
            raise NotFound(f"There is no artifact {path}.")
        return {"text": ""}
    revision = await ws.read(path, version=version or head.version)
    shown: dict[str, Any] = {"head": head, "revision": revision}
    if view == "history":
        old = revision.version - 1 if old is None else old
        diff = await ws.diff(path, old, revision.version)
        return {**shown, "history": await ws.history(path), "old": old, "diff_text": diff}
    if revision.size <= limits.SHOWN_BYTES:
        text = await run_in_threadpool(text_in, revision.data)
        shown["text"] = None if text is None else editable(text)
        if revision.type and revision.size <= limits.RENDERED_CHARS:
            with suppress(ValueError):  # then it is shown as text
                shown["document"] = json.loads(revision.data)
    return shown


async def _as_saved(ws: Workspace, proposal: Proposal) -> Proposal:
    """An accepted proposal with the diff that it really made, after any changes and merges."""
    if not proposal.version:
        return proposal
    if not proposal.amended and proposal.version == (proposal.base or 0) + 1:
        return proposal
    has_landed = (await ws.read(proposal.path, version=proposal.version)).proposal == proposal.id
    diff = await ws.diff(proposal.path, new=proposal.version) if has_landed else ""
    return replace(proposal, diff=diff)


def _decided(tx: Transaction, run: overview.Listed) -> list[Request]:
    """The requests that a run paused for."""
    asked = [each for each in requests.of_run(tx, run.id) if each.decision]
    since = [r for r in asked if r.decision and (r.decision.at or 0) >= run.updated_at]
    return since or asked[-1:]


async def _page(access: Access, template: str, **values: Any) -> Response:
    who = access.caller
    values |= {"root": access.root, "who": who, "now": time.time()}
    values["store_option"] = advice.store_option(access)
    values["is_operator"] = access.is_operator
    values["waiting"] = await access.store.read(inbox.count, who.tenant)
    return await run_in_threadpool(page, template, **values)


def _since(days: int) -> date | None:
    """The first of so many UTC days that end today."""
    return datetime.now(UTC).date() - timedelta(days - 1) if days else None
