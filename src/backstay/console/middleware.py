"""What every route does, wherever it is mounted: bound the request, and explain a refusal."""

import logging
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException as BareHTTPException
from starlette.types import Message

from backstay.console.rendering import page
from backstay.core import limits
from backstay.core.errors import BackstayError, StoreError
from backstay.core.rejections import NotAllowed
from backstay.core.text import one_line, well_formed

logger = logging.getLogger("backstay")

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' blob:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_TOO_LARGE = f"A request holds at most {limits.REQUEST_BYTES:,} bytes."


class SafeRoute(APIRoute):
    """A route that limits the body's size, adds security headers and explains refusals."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            try:
                response = await handle(_bounded(request))
            except (BackstayError, RequestValidationError, _TooLarge) as error:
                response = refusal(request, *_explained(error), as_page=not self.include_in_schema)
            except BareHTTPException as error:
                if error.status_code != 400:  # those of an application's own authentication
                    raise
                response = refusal(request, 400, "malformed", "The body is not valid JSON.")
            for name, value in HEADERS.items():
                response.headers.setdefault(name, value)
            return response

        return guarded


def wants_page(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "")


def refusal(
    request: Request, status: int, code: str, message: str, *, as_page: bool = False
) -> Response:
    if as_page and wants_page(request):
        access = getattr(request.state, "backstay", None)
        root = access.root if access else request.scope.get("root_path", "")
        response = page("refused.html", root=root, status=status, message=message)
    else:
        response = JSONResponse({"error": well_formed(message), "code": code})
    response.status_code = status
    response.headers.update(HEADERS)
    return response


def check_origin(request: Request) -> None:
    """Refuse cross-origin requests, since a browser sends the application's cookies with them."""
    origin, site = request.headers.get("origin"), request.headers.get("sec-fetch-site")
    # Only a browser sets Sec-Fetch-Site, which stays right behind a proxy that rewrites Host.
    if origin is not None and site != "same-origin":
        if origin.partition("://")[2].lower() != request.headers.get("host", "").lower():
            raise NotAllowed(f"Requests from the origin {one_line(origin, 80)} are refused.")


class _TooLarge(HTTPException):
    """The body is over the limit. FastAPI lets only an `HTTPException` out of reading one."""


def _bounded(request: Request) -> Request:
    declared, seen = request.headers.get("content-length", ""), 0
    if declared.isdecimal() and int(declared[:20]) > limits.REQUEST_BYTES:
        raise _TooLarge(413)

    async def receive() -> Message:
        nonlocal seen
        message = await request.receive()
        seen += len(message.get("body", b""))
        if seen > limits.REQUEST_BYTES:
            raise _TooLarge(413)
        return message

    return Request(request.scope, receive)


def _explained(error: Exception) -> tuple[int, str, str]:
    if isinstance(error, RequestValidationError):
        if isinstance(error.body, bytes):
            return 422, "invalid_input", "Send the body with `Content-Type: application/json`."
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])
        return 422, "invalid_input", one_line("; ".join(faults), 500)
    if not isinstance(error, BackstayError):
        return 413, "too_large", _TOO_LARGE
    if isinstance(error, StoreError):
        logger.error("%s", error)  # it names the store, which is not for every caller
        return 503, error.code, "The store cannot be used just now. Try again."
    statuses = {NotAllowed: 403, LookupError: 404, ValueError: 422}
    status = next((status for kind, status in statuses.items() if isinstance(error, kind)), 409)
    return status, error.code, str(error)
