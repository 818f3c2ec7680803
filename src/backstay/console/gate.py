"""The front door of `backstay serve`: a known Host and a live token, before a body is read."""

from collections.abc import Collection
from contextlib import suppress
from urllib.parse import quote, urlsplit

from fastapi import Request, Response
from fastapi.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from backstay.console.access import Caller
from backstay.console.safety import HEADERS, refusal
from backstay.core import limits
from backstay.core.errors import StoreError
from backstay.core.packing import digest
from backstay.store import Store, tokens

LOOPBACK = ("localhost", "127.0.0.1", "::1")
_NO_TOKEN = (
    "This needs a token. Open the link that `backstay serve` printed, or send a token from "
    "`backstay token issue` as `Authorization: Bearer`."
)
_BAD_TOKEN = "This token is unknown, revoked or expired. `backstay token issue` makes a new one."


class Gate:
    def __init__(self, app: ASGIApp, store: Store, hosts: Collection[str]) -> None:
        self._app = app
        self._store = store
        self._hosts = {host.lower() for host in (*LOOPBACK, *hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = await self._turn_away(Request(scope)) if scope["type"] == "http" else None
        await (answer or self._app)(scope, receive, send)

    async def _turn_away(self, request: Request) -> Response | None:
        host = request.headers.get("host", "")
        if _name_in(host) not in self._hosts:
            # A page whose own name has been pointed at this machine would be of the same origin.
            message = "This Host is not served. Name it with `backstay serve --allow-host`."
            return refusal(request, 403, "bad_host", message)
        path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
        if path.startswith("/static/"):
            return None
        is_page = not path.startswith("/api/")
        cookie = f"backstay_{digest(host)}"  # cookies do not tell ports apart
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        linked = request.query_params.get("token")
        secret = bearer if scheme.lower() == "bearer" else linked or request.cookies.get(cookie)
        secret = (secret or "").strip()
        try:
            token = await self._store.read(tokens.find, secret) if secret else None
        except StoreError:
            return refusal(request, 503, "store", "The store cannot be used just now. Try again.")
        if token is None:
            message = _BAD_TOKEN if secret else _NO_TOKEN
            response = refusal(request, 401, "unauthorized", message, as_page=is_page)
            response.headers["WWW-Authenticate"] = "Bearer"
            return response
        if secret == linked and is_page and "text/html" in request.headers.get("accept", ""):
            return _signed_in(request, cookie, secret)
        request.state.caller = Caller(token.actor, tenant=token.tenant, read_only=token.read_only)
        request.state.backstay_recheck = lambda: self._store.read(tokens.find, secret)
        return None


async def token_holder(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


def _signed_in(request: Request, cookie: str, secret: str) -> Response:
    """Trade the token in the address for a cookie, which keeps it out of history and scripts."""
    query = request.url.remove_query_params("token").query
    target = f"/{quote(request.scope['path'].lstrip('/'))}{'?' * bool(query)}{query}"
    response = RedirectResponse(target, 303, HEADERS)
    response.set_cookie(
        cookie,
        secret,
        max_age=limits.LINK_DAYS * 86_400,
        httponly=True,
        samesite="lax",
        secure=request.url.scheme == "https",
    )
    return response


def _name_in(host: str) -> str | None:
    with suppress(ValueError):
        return None if "@" in host or "/" in host else urlsplit(f"//{host}").hostname
    return None
