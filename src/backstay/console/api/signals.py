"""The API for signals."""

from typing import Any

from pydantic import BaseModel

from backstay.console.access import CallerAccess
from backstay.console.api.common import Body, Key, api_router
from backstay.core.codec import digest

routes = api_router("signals")


class Signal(Body):
    """With an `id`, or an `Idempotency-Key`, sending it again does nothing."""

    key: str
    payload: Any = None
    id: str | None = None


class Woken(BaseModel):
    runs: list[str]


@routes.post("/signals")
async def send_signal(access: CallerAccess, body: Signal, key: Key) -> Woken:
    """Wake the tenant's runs that wait for the key. If none does, the next one gets it."""
    caller, id_ = access.caller, body.id or (key and digest(key))
    sending = access.store.signal(
        body.key, body.payload, id=id_, by=caller.actor, tenant=caller.tenant
    )
    return Woken(runs=await sending)
