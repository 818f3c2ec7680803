"""The pages. Each is drawn from the API's own functions, and changes things through the API."""

import json
import time
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from backstay.console.access import Access, CallerAccess
from backstay.console.api import inbox, runs, spend, threads, workspaces
from backstay.console.api.common import Number
from backstay.console.middleware import SafeRoute
from backstay.console.rendering import page, query
from backstay.core import limits
from backstay.core.editor_text import editable
from backstay.core.rejections import NotFound
from backstay.core.text import text_in
from backstay.store.runs import Status
from backstay.workspace import Workspace

routes = APIRouter(route_class=SafeRoute, include_in_schema=False)

Days = Annotated[int, Query(ge=0, le=366)]
View = Literal["read", "edit", "history", "proposals"]


@routes.get("/")
async def inbox_page(access: CallerAccess) -> Response:
    return await _page(access, "inbox.html")


@routes.get("/runs")
async def runs_page(
    access: CallerAccess,
    q: Annotated[str, Query(max_length=limits.SEARCH_CHARS)] = "",
    status: Status | Literal[""] = "",
    days: Days = 0,
    before: str | None = None,
) -> Response:
    found = await runs.list_runs(
        access, q, status or None, _since(days), before, limits.PAGE_ROWS + 1
    )
    filters = {"q": q, "status": status, "days": days or None}
    has_more = len(found) > limits.PAGE_ROWS
    return await _page(
        access,
        "runs.html",
        runs=found[: limits.PAGE_ROWS],
        has_more=has_more,
        filters=filters,
        before=before,
    )


@routes.get("/runs/{id:path}")
async def run_page(
    access: CallerAccess,
    id: str,
    view: Literal["timeline", "changes"] = "timeline",
    last: Number | None = None,
) -> Response:
    report = await runs.get_run(access, id)
    if view == "changes":
        shown: dict[str, Any] = {"changes": await runs.get_changes(access, id)}
    else:
        shown = {
            "timeline": await runs.get_timeline(access, id, last, limits.PAGE_ROWS),
            "page_steps": limits.PAGE_ROWS,
        }
    return await _page(access, "run.html", report=report, view=view, **shown)


@routes.get("/spend")
async def spend_page(access: CallerAccess, days: Days = 30) -> Response:
    spending = await spend.get_spend(access, _since(days))
    calendar = [str(_since(ago)) for ago in range(days or 366, 0, -1)]
    return await _page(access, "spend.html", spending=spending, days=days, calendar=calendar)


@routes.get("/workspaces")
async def workspaces_page(access: CallerAccess, all: bool = False) -> Response:
    names = await workspaces.list_workspaces(access)
    if len(names) == 1 and not all:
        return RedirectResponse(f"{access.root}/workspace{query(name=names[0])}", 303)
    return await _page(access, "workspaces.html", names=names)


@routes.get("/workspace")
async def workspace_page(
    access: CallerAccess,
    name: str,
    path: str | None = None,
    view: View = "read",
    version: Number | None = None,
    old: Number | None = None,
    thread: str = "main",
    q: str = "",
) -> Response:
    ws = access.workspace(name)
    seq, artifacts = await ws.seq(), await ws.list(archived=True)
    live = [each.path for each in artifacts if not each.archived]
    if path is None and view == "read" and live:
        path = min(live, key=lambda path: (not path.endswith(".md"), path.count("/")))
    shown = await _artifact(ws, path, view, version, old) if path and view != "proposals" else {}
    return await _page(
        access,
        "workspace.html",
        **{"head": None, "text": None, "document": None, **shown},
        ws=ws,
        seq=seq,
        path=path,
        view=view,
        q=q,
        artifacts=[each for each in artifacts if q.lower() in each.path.lower()],
        proposals=await ws.proposals(None if view == "proposals" else "open"),
        thread=await threads.get_thread(ws, thread) if access.turns else None,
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


async def _page(access: Access, template: str, **values: Any) -> Response:
    values |= {"root": access.root, "who": access.caller, "now": time.time()}
    return await run_in_threadpool(page, template, inbox=await inbox.get_inbox(access), **values)


def _since(days: int) -> date | None:
    """The first of so many UTC days that end today."""
    return datetime.now(UTC).date() - timedelta(days - 1) if days else None
