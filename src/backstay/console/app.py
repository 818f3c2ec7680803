"""Putting the console together: as a router for an application, or as an application."""

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, nullcontext
from importlib.metadata import version
from secrets import token_hex
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from backstay.console import pages
from backstay.console.access import Access, Caller
from backstay.console.api import (
    batches,
    changes,
    driving,
    events,
    inbox,
    looking_back,
    runs,
    signals,
    spend,
    threads,
    workspaces,
)
from backstay.console.auth import TokenAuth, token_holder
from backstay.console.middleware import SafeRoute, check_origin, refusal
from backstay.console.rendering import STATIC
from backstay.core.rejections import NotAllowed, NotFound
from backstay.runner.scheduler import Scheduler
from backstay.workspace import Store
from backstay.workspace.typed import Types, TypesGiven

if TYPE_CHECKING:
    from pydantic_ai import Agent

_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


def router(
    store: Store,
    *,
    auth: Callable[..., Any],
    agent: "Agent[Any, Any] | None" = None,
    app: object = None,
    types: TypesGiven = (),
    worker: Scheduler | None = None,
) -> APIRouter:
    """The pages and the API, for `FastAPI.include_router`.

    Args:
        store: What to show.
        auth: A FastAPI dependency that returns a `Caller`, or raises.
        agent: Answers in threads. Without one there is no chat.
        app: Your own dependencies, which the agent's tools find in `ctx.deps.app`.
        types: The types of documents, as for `Store.workspace`.
        worker: A `Worker` to run for as long as the console does. Its agents take new tasks.
    """
    Types(types, {})  # so that a wrong one is refused now, and not on each page
    turns = None
    if agent is not None:
        from backstay.console.turns import TurnDriver  # only chat needs pydantic-ai

        turns = TurnDriver(store, agent, app, types)
        worker = worker or Scheduler(store)
        worker.drivers[turns.name] = turns
    anchor = f"backstay_{token_hex(4)}"  # an application may mount more than one console

    async def admit(request: Request, caller: Annotated[Caller, Depends(auth)]) -> None:
        if not isinstance(caller, Caller):
            raise NotAllowed("The application's `auth` did not return a Caller.")
        root = request.url_for(anchor, edition="_", name="_").path.removesuffix("/static/_/_")
        request.state.backstay = Access(store, caller, types, turns, worker, root)
        check_origin(request)
        if caller.read_only and request.method not in ("GET", "HEAD"):
            raise NotAllowed(f"{caller.actor} has read-only access.")

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        async with worker or nullcontext():
            yield

    console = APIRouter(route_class=SafeRoute, lifespan=lifespan)
    console.add_api_route("/static/{edition}/{name}", _static, name=anchor, include_in_schema=False)
    of_runs = inbox, runs, driving, changes, looking_back, batches
    for part in (*of_runs, workspaces, threads, spend, signals, events, pages):
        console.include_router(part.routes, dependencies=[Depends(admit)])
    return console


def create_app(store: Store, *, hosts: Collection[str] = (), **options: Any) -> FastAPI:
    """The console behind Backstay's own tokens, for loopback and `hosts`. See `router`."""
    app = FastAPI(
        title="Backstay",
        version=version("backstay"),
        openapi_url="/api/openapi.json",
        docs_url=None,  # these pages would load their scripts from a CDN
        redoc_url=None,
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # only for the schema
        exception_handlers={HTTPException: _no_such_route},
    )
    app.include_router(router(store, auth=token_holder, **options))
    app.add_middleware(TokenAuth, store=store, hosts=hosts)
    return app


async def _static(edition: str, name: str) -> Response:
    if name not in STATIC:
        raise NotFound("There is no such file.")
    kept = {"Cache-Control": "max-age=31536000, immutable"}
    return Response(STATIC[name], 200, kept, _MEDIA_TYPES[name.rpartition(".")[2]])


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    code = str(error.detail).lower().replace(" ", "_")
    response = refusal(request, error.status_code, code, f"{error.detail}.", as_page=True)
    response.headers.update(error.headers or {})
    return response
