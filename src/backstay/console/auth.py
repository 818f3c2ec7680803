"""Authentication for `backstay serve`, by Backstay's own tokens."""

from collections.abc import Collection
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from backstay.console.access import Caller
from backstay.console.middleware import HEADERS, refusal, wants_page
from backstay.console.rendering import page
from backstay.core.errors import StoreError
from backstay.core.rejections import NotFound
from backstay.store import SqlStore, tokens

LOOPBACK = ("localhost", "127.0.0.1", "::1")
_NO_TOKEN = (
    "This needs a token. Open the link that `backstay serve` printed, or send a token from "
    "`backstay token issue` as `Authorization: Bearer`."
)
_BAD_TOKEN = "This token is unknown, revoked or expired. `backstay token issue` makes a new one."


class TokenAuth:
    """Middleware that requires a known Host and a live token, before a body is read."""

    def __init__(self, app: ASGIApp, store: SqlStore, hosts: Collection[str]) -> None:
        self._app = app
        self._store = store
        self._hosts = {host.lower() for host in (*LOOPBACK, *hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = await self._authenticate(Request(scope)) if scope["type"] == "http" else None
        await (answer or self._app)(scope, receive, send)

    async def _authenticate(self, request: Request) -> Response | None:
        host = request.headers.get("host", "")
        if _name_in(host) not in self._hosts:
            # A page whose own name has been pointed at this machine would be of the same origin.
            message = "This Host is not served. Name it with `backstay serve --allow-host`."
            return refusal(request, 403, "bad_host", message)
        root = request.scope.get("root_path", "")
        path = request.scope["path"].removeprefix(root)
        if path.startswith("/static/"):
            return None
        secret = _secret_of(request)
        try:
            token = await self._store.read(tokens.find, secret) if secret else None
        except StoreError:
            return refusal(request, 503, "store", "The store cannot be used just now. Try again.")
        is_browser = not path.startswith("/api/") and wants_page(request)
        if is_browser and (token is None or "token" in request.query_params):
            # This page holds no data. Its script keeps the token, and fetches the real one with it.
            response = page("enter.html", root=root)
            response.headers.update(HEADERS)
            return response if token else _challenging(response)
        if token is None:
            message = _BAD_TOKEN if secret else _NO_TOKEN
            return _challenging(refusal(request, 401, "unauthorized", message))
        if (request.method, path) == ("DELETE", "/api/token"):  # signing out
            with suppress(NotFound):  # another tab was quicker
                await self._store.write(tokens.revoke, token.id)
            return Response(status_code=204)
        request.state.caller = Caller(token.actor, tenant=token.tenant, read_only=token.read_only)
        request.state.backstay_recheck = lambda: self._store.read(tokens.find, secret)
        return None


async def token_holder(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


def _secret_of(request: Request) -> str:
    """The request's token. Pages use their own header, as a proxy may need `Authorization`."""
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    bearer = credentials if scheme.lower() == "bearer" else ""
    given = request.headers.get("backstay-token") or bearer or request.query_params.get("token")
    return (given or "").strip()


def _challenging(response: Response) -> Response:
    response.status_code = 401
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _name_in(host: str) -> str | None:
    with suppress(ValueError):
        return None if "@" in host or "/" in host else urlsplit(f"//{host}").hostname
    return None
