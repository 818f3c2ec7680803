"""The API for artifacts and proposals. Each route is one call on a workspace's handle."""

import json
from base64 import b64decode
from contextlib import suppress
from typing import Annotated, Literal, Self
from urllib.parse import quote

from fastapi import Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from pydantic import BaseModel, model_validator

from backstay.console.access import CallerAccess, InWorkspace
from backstay.console.api.common import Body, Diff, Key, Number, Problem, api_router
from backstay.console.middleware import HEADERS
from backstay.console.rendering import image_type
from backstay.core.clashes import Passage, in_document, in_text
from backstay.core.editor_text import editable, retyped
from backstay.core.rejections import InvalidInput, NotFound, VersionConflict
from backstay.core.text import text_in
from backstay.store.proposals import Status
from backstay.workspace import Proposal, Revision, Workspace

routes = api_router("workspaces")


class Content(BaseModel):
    """`text` is null for binary data, which `/raw` gives."""

    revision: Revision
    text: str | None


class Based(Body):
    base: Number | None = None


class Writing(Based):
    """`text` is stored in the encoding and line endings of version `base`; `base64` as it is."""

    text: str | None = None
    base64: str | None = None

    @model_validator(mode="after")
    def _has_one_content(self) -> Self:
        if (self.text is None) == (self.base64 is None):
            raise ValueError("give either text or base64")
        return self


class Reverting(Based):
    to: Number


class Accepting(Based):
    """`text` is accepted in place of what was proposed."""

    text: str | None = None


class Rejecting(Body):
    reason: str


class ClashProblem(Problem):
    """Join one side of each of `passages`, and write that with `current` as its base.

    If the artifact is `archived` there are none: restore it, and repeat the request.
    """

    current: int
    actors: list[str]
    diff: str
    passages: list[Passage]
    archived: bool


@routes.get("/workspaces")
async def list_workspaces(access: CallerAccess) -> list[str]:
    """The names of the workspaces."""
    return await access.store.workspaces(tenant=access.caller.tenant)


@routes.get("/artifacts")
async def list_artifacts(
    ws: InWorkspace, prefix: str = "", archived: bool = False
) -> list[Revision]:
    """The latest revision of each artifact."""
    return await ws.list(prefix, archived=archived)


@routes.get("/artifacts/{path:path}")
async def read_artifact(ws: InWorkspace, path: str, version: Number | None = None) -> Content:
    """A version, by default the latest."""
    found = await ws.read(path, version=version)
    fields = {name: getattr(found, name) for name in Revision.__dataclass_fields__}
    return Content(revision=Revision(**fields), text=await run_in_threadpool(text_in, found.data))


@routes.get("/raw/{path:path}", response_class=Response)
async def download_artifact(ws: InWorkspace, path: str, version: Number | None = None) -> Response:
    """A version's exact bytes."""
    return download(path, (await ws.read(path, version=version)).data)


@routes.put(
    "/artifacts/{path:path}", response_model=Revision, responses={409: {"model": ClashProblem}}
)
async def write_artifact(
    ws: InWorkspace, path: str, body: Writing, key: Key
) -> Revision | Response:
    """Create an artifact, or change version `base`, merging with what has changed since."""
    if body.text is None:
        data = _decoded(body.base64 or "")
    else:
        data = await _stored_form(ws, path, body.base, body.text)
    try:
        return await ws.write(path, data, base=body.base, key=key)
    except VersionConflict as conflict:
        return await _clash(ws, conflict, body.text)


@routes.post("/artifacts/{path:path}/revert")
async def revert_artifact(ws: InWorkspace, path: str, body: Reverting, key: Key) -> Revision:
    """Write version `to` again. Changes after `base` are kept."""
    return await ws.revert(path, to=body.to, base=body.base, key=key)


@routes.post("/artifacts/{path:path}/archive")
async def archive_artifact(ws: InWorkspace, path: str, body: Based, key: Key) -> Revision:
    """Hide an artifact, unless it changed after `base`."""
    return await ws.archive(path, base=body.base, key=key)


@routes.post("/artifacts/{path:path}/restore")
async def restore_artifact(ws: InWorkspace, path: str, key: Key) -> Revision:
    """Bring an archived artifact back."""
    return await ws.restore(path, key=key)


@routes.get("/history/{path:path}")
async def get_history(ws: InWorkspace, path: str) -> list[Revision]:
    """Every revision, oldest first."""
    return await ws.history(path)


@routes.get("/diff/{path:path}")
async def get_diff(
    ws: InWorkspace, path: str, old: Number | None = None, new: Number | None = None
) -> Diff:
    """A unified diff between two versions, by default of the latest change."""
    return Diff(path=path, diff=await ws.diff(path, old, new))


@routes.get("/proposals")
async def list_proposals(
    ws: InWorkspace, status: Annotated[Status | Literal["all"], Query()] = "open"
) -> list[Proposal]:
    """Proposals with their diffs, oldest first."""
    return await ws.proposals(None if status == "all" else status)


@routes.get("/proposals/{id}/raw", response_class=Response)
async def download_proposal(ws: InWorkspace, id: Number) -> Response:
    """The exact bytes that are proposed."""
    if (data := await ws.proposed(id)) is None:
        raise NotFound(f"Proposal {id} is to archive its artifact, so it has no content.")
    return download((await ws.proposal(id)).path, data)


@routes.post(
    "/proposals/{id}/accept", response_model=Proposal, responses={409: {"model": ClashProblem}}
)
async def accept_proposal(
    ws: InWorkspace, id: Number, key: Key, body: Accepting | None = None
) -> Proposal | Response:
    """Merge a proposal, or other text in its place. On a clash it stays open."""
    body, proposal = body or Accepting(), await ws.proposal(id)
    base = proposal.base if body.base is None else body.base
    data = None if body.text is None else await _stored_form(ws, proposal.path, base, body.text)
    try:
        return await ws.accept(id, data, base=body.base, key=key)
    except VersionConflict as conflict:
        yours = text_in(await ws.proposed(id)) if body.text is None else body.text
        return await _clash(ws, conflict, yours)


@routes.post("/proposals/{id}/reject")
async def reject_proposal(ws: InWorkspace, id: Number, body: Rejecting, key: Key) -> Proposal:
    """Close a proposal. Its author is told the reason."""
    return await ws.reject(id, reason=body.reason, key=key)


def download(path: str, data: bytes) -> Response:
    """Bytes as a file to save. Only an image gets its type, so that nothing can run as a page."""
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(path.rpartition('/')[2])}",
        "Content-Security-Policy": f"{HEADERS['Content-Security-Policy']}; sandbox",
    }
    return Response(data, 200, headers, image_type(path) or "application/octet-stream")


def _decoded(base64: str) -> bytes:
    """Decode base64 strictly, apart from whitespace. A lax decoder drops unknown characters."""
    try:
        return b64decode("".join(base64.split()), validate=True)
    except ValueError as error:
        raise InvalidInput(f"base64 is not standard Base64: {error}.") from error


async def _data(ws: Workspace, path: str, version: int | None) -> bytes:
    return b"" if version is None else (await ws.read(path, version=version)).data


async def _stored_form(ws: Workspace, path: str, base: int | None, text: str) -> bytes:
    return await run_in_threadpool(retyped, await _data(ws, path, base), text)


async def _clash(ws: Workspace, conflict: VersionConflict, yours: str | None) -> Response:
    base = text_in(await _data(ws, conflict.path, conflict.base))
    head = await ws.read(conflict.path, version=conflict.current)
    theirs, passages = text_in(head.data), []
    if base is not None and yours is not None and theirs is not None and not head.archived:
        passages = await run_in_threadpool(_passages, bool(head.type), base, yours, theirs)
    archived = f"{head.actor} archived {head.path}, so nothing was saved. Restore it first."
    clash = ClashProblem(
        error=archived if head.archived else str(conflict),
        code=conflict.code,
        current=conflict.current,
        actors=conflict.actors,
        diff=conflict.diff,
        passages=passages,
        archived=head.archived,
    )
    return JSONResponse(clash.model_dump(), 409)


def _passages(is_typed: bool, *texts: str) -> list[Passage]:
    base, yours, theirs = map(editable, texts)
    if is_typed:
        with suppress(ValueError, RecursionError):  # the base may be older than its type
            return in_document(*map(json.loads, (base or "{}", yours, theirs)))
    return in_text(base, yours, theirs)
