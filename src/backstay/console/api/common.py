"""What several parts of the API take and give."""

from dataclasses import is_dataclass, replace
from datetime import date
from secrets import token_hex
from typing import Annotated, Any, TypeVar, cast

from fastapi import APIRouter, Depends, Header, Query, Request
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from backstay.console.access import Access, CallerAccess
from backstay.console.middleware import SafeRoute
from backstay.core import limits
from backstay.core.codec import digest
from backstay.core.text import well_formed

T = TypeVar("T")
Number = Annotated[int, Field(ge=0, lt=2**31)]
OrBlank = BeforeValidator(lambda given: None if str(given).strip() == "" else given)
"""For a field that may be left out. A form sends it as empty text."""
Limit = Annotated[int, Query(ge=1, le=limits.LISTED_ROWS)]
Skip = Annotated[int, Query(ge=0, lt=2**31, description="How many to leave out first.")]
Since = Annotated[date | None, Query(description="The first UTC day.")]
Until = Annotated[date | None, Query(description="The last UTC day.")]


class Body(BaseModel):
    # A misspelt `args` would otherwise approve the call as it was.
    model_config = ConfigDict(extra="forbid")


class Saying(Body):
    text: str


class Diff(BaseModel):
    path: str
    diff: str


class Problem(BaseModel):
    """Why a call was refused. `code` is stable, and `error` is for people."""

    error: str
    code: str


def api_router(tag: str) -> APIRouter:
    refused: dict[int | str, dict[str, Any]] = {"4XX": {"model": Problem}}
    return APIRouter(prefix="/api", route_class=SafeRoute, tags=[tag], responses=refused)


def json_safe(value: T) -> T:
    """Escape lone surrogates at any depth. Models and tools may send them, and UTF-8 cannot."""
    if isinstance(value, str):
        return cast(T, well_formed(value))
    if isinstance(value, dict):
        return cast(T, {json_safe(key): json_safe(item) for key, item in value.items()})
    if isinstance(value, list):
        return cast(T, [json_safe(item) for item in value])
    if is_dataclass(value) and not isinstance(value, type):
        return cast(T, replace(value, **json_safe(vars(value))))
    return value


async def _key(
    request: Request, access: CallerAccess, idempotency_key: Annotated[str, Header()] = ""
) -> str | None:
    """The caller's idempotency key, bound to this path and body so that reuse drops nothing."""
    if not idempotency_key:
        return None
    asked = request.scope["path"], digest(await request.body())
    return repr(("api", access.caller.actor, idempotency_key, digest(asked)))


Key = Annotated[str | None, Depends(_key)]


def new_run_id(access: Access, key: str | None) -> str:
    """An id for a run that this request starts. A repeat of the request gets the same one."""
    return digest([access.caller.tenant, key])[:12] if key else token_hex(6)
