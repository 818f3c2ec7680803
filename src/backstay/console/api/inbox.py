"""The API for what waits for a person."""

from contextlib import suppress
from typing import Any

from pydantic import BaseModel, field_validator

from backstay.console.access import CallerAccess
from backstay.console.api.common import Body, Saying, Skip, api_router, json_safe
from backstay.console.arguments import check_edit
from backstay.core import limits
from backstay.core.diffs import unified
from backstay.core.errors import UnknownRun
from backstay.core.rejections import InvalidInput
from backstay.core.requests import Decision, Request, UnknownRequest, as_json, checked
from backstay.core.text import one_line, well_formed
from backstay.store import overview, proposals, requests, runs, workspaces
from backstay.store.database import Transaction
from backstay.store.overview import Listed
from backstay.workspace import Proposal

routes = api_router("inbox")


class Asking(BaseModel):
    """`folder` is where the run works, and `diff` what a call of `write` would change there.

    `leaves_sandbox` marks a command that, once approved, runs outside the run's sandbox.
    """

    request: Request
    task: str
    folder: str | None
    diff: str | None
    leaves_sandbox: bool

    @classmethod
    def of(cls, tx: Transaction, request: Request) -> "Asking":
        path, content, diff = request.args.get("file_path"), request.args.get("content"), None
        if request.tool == "write" and isinstance(path, str) and isinstance(content, str):
            diff = overview.preview(tx, request).get("diff")
            diff = unified(None, well_formed(content).encode(), "new") if diff is None else diff
        sandbox = request.tool == "execute" and runs.sandbox_of(tx, request.root_id)
        return cls(
            request=json_safe(request),
            task=runs.get(tx, request.root_id).title,
            folder=overview.folder(tx, runs.get(tx, request.run_id)),
            diff=json_safe(diff),
            leaves_sandbox=bool(sandbox and sandbox["level"] not in ("off", "none")),
        )


class Proposing(BaseModel):
    workspace: str
    proposal: Proposal


class Inbox(BaseModel):
    """Up to 100 of each: the oldest that wait, and the latest runs that ended early.

    `staged` are runs whose changes to a folder wait for review.
    `batches` count their rows that ended early, which `stalled` leaves out.
    `ready` are paused runs whose requests are all decided. Their `way_on` says who goes on.
    `stranded` are submitted or parked runs for which no worker is alive.
    `more` names the lists that go on. Get the rest with `skip`.
    """

    requests: list[Asking]
    proposals: list[Proposing]
    staged: list[Listed]
    stalled: list[Listed]
    batches: list[overview.StalledRows]
    ready: list[Listed]
    stranded: list[Listed]
    more: list[str]


class Approving(Body):
    """`args` replace the model's arguments in full. Leave it out to approve those."""

    args: dict[str, Any] | None = None

    @field_validator("args")
    @classmethod
    def _is_not_null(cls, args: dict[str, Any] | None) -> dict[str, Any]:
        if args is None:
            raise ValueError("the arguments must be a JSON object, not null")
        return args


class Denying(Body):
    reason: str = ""


class Signalling(Body):
    payload: Any = None


@routes.get("/inbox")
async def get_inbox(access: CallerAccess, skip: Skip = 0) -> Inbox:
    """Approvals, questions and proposals that wait, and runs that stopped."""
    tenant, rows = access.caller.tenant, limits.INBOX_ROWS

    def gather(tx: Transaction) -> Inbox:
        waits = requests.pending(tx, tenant=tenant, of_people=False)
        pending = [request for request in waits if request.is_for_people]
        blocked = {request.root_id for request in waits}
        paused = overview.paused(tx, tenant, skip + rows + 1 + len(blocked))
        lists: dict[str, list[Any]] = {
            "requests": pending[skip:],
            "proposals": _proposals(tx, tenant)[skip:],
            "staged": overview.staging(tx, tenant, rows + 1, skip),
            "stalled": overview.stalled(tx, tenant, rows + 1, skip),
            "batches": overview.stalled_rows(tx, tenant, rows + 1, skip),
            "ready": [run for run in paused if run.id not in blocked][skip:],
            "stranded": overview.stranded(tx, tenant, rows + 1, skip),
        }
        shown = {name: found[:rows] for name, found in lists.items()}
        shown["requests"] = [Asking.of(tx, request) for request in shown["requests"]]
        return Inbox(**shown, more=[name for name, found in lists.items() if len(found) > rows])

    return await access.store.read(gather)


def count(tx: Transaction, tenant: str) -> int:
    """How many things need a person. It is exact up to `INBOX_ROWS`."""
    lists = overview.staging, overview.stalled, overview.stranded
    found = (get(tx, tenant, limits.INBOX_ROWS) for get in lists)
    asking = len(requests.pending(tx, tenant=tenant)) + len(_proposals(tx, tenant))
    batches = overview.stalled_rows(tx, tenant, limits.INBOX_ROWS)
    return asking + len(batches) + len({run.id for listed in found for run in listed})


def _proposals(tx: Transaction, tenant: str) -> list[Proposing]:
    return [
        Proposing(workspace=name, proposal=proposal)
        for name in workspaces.names(tx, tenant)
        for proposal in proposals.having(tx, workspaces.identify(tenant, name), "open")
    ]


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
    """Approve a call, as it is or with other arguments that fit its tool."""
    request = await get_request(access, id)
    if body and body.args is not None and request.decision is None:
        noted = await access.store.read(overview.preview, request)
        checked(request, Decision("approved", access.caller.actor, args=body.args))
        check_edit(request, body.args, noted.get("parameters", {}))
    await access.store.approve(id, by=access.caller.actor, args=body.args if body else None)
    return await get_request(access, id)


@routes.post("/requests/{id}/deny")
async def deny(access: CallerAccess, id: str, body: Denying | None = None) -> Request:
    """Refuse a call or a question, or end a wait early. The model is told the reason."""
    await get_request(access, id)
    await access.store.deny(id, body.reason if body else "", by=access.caller.actor)
    return await get_request(access, id)


@routes.post("/requests/{id}/answer")
async def answer(access: CallerAccess, id: str, body: Saying) -> Request:
    """Answer a question."""
    await get_request(access, id)
    await access.store.answer(id, body.text, by=access.caller.actor)
    return await get_request(access, id)


@routes.post("/requests/{id}/signal")
async def signal(access: CallerAccess, id: str, body: Signalling) -> Request:
    """End just this wait with a signal. If it has ended, the signal is not kept for a later one."""
    if (request := await get_request(access, id)).kind != "signal":
        raise InvalidInput(f"Request {id} ({request.tool}) does not wait for a signal.")
    args = as_json({"payload": body.payload}, "payload")
    await access.store.write(
        requests.decide, id, Decision("answered", access.caller.actor, args=args)
    )
    return await get_request(access, id)
