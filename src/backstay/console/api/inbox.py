"""The API for what waits for a person."""

from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from backstay.console.access import CallerAccess
from backstay.console.api.common import Body, Saying, api_router, json_safe
from backstay.core import limits
from backstay.core.errors import UnknownRun
from backstay.core.requests import Request, UnknownRequest
from backstay.core.text import one_line
from backstay.store import overview, proposals, requests, workspaces
from backstay.store.database import Transaction
from backstay.store.overview import Listed
from backstay.workspace import Proposal

routes = api_router("inbox")


class Asking(BaseModel):
    request: Request
    task: str


class Proposing(BaseModel):
    workspace: str
    proposal: Proposal


class Inbox(BaseModel):
    """Up to 100 of each: the oldest that wait, and the latest runs that ended early.

    `staged` are runs whose changes to a folder wait for review.
    `ready` are paused runs whose requests are all decided. They go on when they are run again.
    """

    requests: list[Asking]
    proposals: list[Proposing]
    staged: list[Listed]
    stalled: list[Listed]
    ready: list[Listed]


class Approving(Body):
    """`args` replace the model's arguments in full."""

    args: dict[str, Any] | None = None


class Denying(Body):
    reason: str = ""


@routes.get("/inbox")
async def get_inbox(access: CallerAccess) -> Inbox:
    """Approvals, questions and proposals that wait, and runs that stopped."""
    tenant = access.caller.tenant

    def gather(tx: Transaction) -> Inbox:
        pending = requests.pending(tx, tenant=tenant)
        blocked = {request.root_id for request in pending}
        return Inbox(
            requests=[
                Asking(request=json_safe(request), task=run.task)
                for request in pending[: limits.INBOX_ROWS]
                if (run := overview.one(tx, tenant, request.root_id))
            ],
            proposals=[
                Proposing(workspace=name, proposal=proposal)
                for name in workspaces.names(tx, tenant)
                for proposal in proposals.having(tx, workspaces.identify(tenant, name), "open")
            ][: limits.INBOX_ROWS],
            staged=overview.staging(tx, tenant, limits.INBOX_ROWS),
            stalled=overview.stalled(tx, tenant, limits.INBOX_ROWS),
            ready=[
                run
                for run in overview.paused(tx, tenant, limits.INBOX_ROWS + len(blocked))
                if run.id not in blocked
            ][: limits.INBOX_ROWS],
        )

    return await access.store.read(gather)


@routes.get("/requests/{id}")
async def get_request(access: CallerAccess, id: str) -> Request:
    """A request, with its decision if it has one."""
    with suppress(UnknownRun):
        if request := await access.store.read(requests.find, id):
            await access.run(request.run_id)
            return json_safe(request)
    raise UnknownRequest(f"There is no request {one_line(id, 60)!r}.")


@routes.post("/requests/{id}/approve")
async def approve(access: CallerAccess, id: str, body: Approving | None = None) -> Request:
    """Approve a call, as it is or with other arguments."""
    await get_request(access, id)
    await access.store.approve(id, by=access.caller.actor, args=body.args if body else None)
    return await get_request(access, id)


@routes.post("/requests/{id}/deny")
async def deny(access: CallerAccess, id: str, body: Denying | None = None) -> Request:
    """Refuse a call or a question. The model is told the reason."""
    await get_request(access, id)
    await access.store.deny(id, body.reason if body else "", by=access.caller.actor)
    return await get_request(access, id)


@routes.post("/requests/{id}/answer")
async def answer(access: CallerAccess, id: str, body: Saying) -> Request:
    """Answer a question."""
    await get_request(access, id)
    await access.store.answer(id, body.text, by=access.caller.actor)
    return await get_request(access, id)
