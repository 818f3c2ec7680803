"""`Sleep` and `WaitFor`, which a tool raises to park its run, and the waits that they become."""

import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.exceptions import CallDeferred, ToolFailed
from pydantic_ai.messages import ToolCallPart, ToolReturn
from pydantic_ai.tools import DeferredToolRequests

from backstay.core import limits
from backstay.core.codec import digest
from backstay.core.masking import Masker
from backstay.core.names import check_name
from backstay.core.rejections import InvalidInput
from backstay.core.requests import Decision, Request, refusal
from backstay.runtime import upstream
from backstay.runtime.notes import WAITED_KEY
from backstay.runtime.secret_fields import masked_data

When = float | timedelta | datetime
"""Seconds from now, a `timedelta` from now, or a time."""

_WAIT = "backstay_wait"


class Sleep(CallDeferred):
    """Raise this in a tool to park the run until `until`. The call's result is then the time."""

    def __init__(self, until: When) -> None:
        super().__init__({_WAIT: {"until": _moment(until)}})


class WaitFor(CallDeferred):
    """Raise this in a tool to park the run until a signal comes. Its payload is the result."""

    def __init__(self, key: str, timeout: When | None = None) -> None:
        super().__init__({_WAIT: _for_key(check_name(key, "signal's key"), timeout)})


def is_wait(ctx: RunContext[Any], deferred: DeferredToolRequests, call: ToolCallPart) -> bool:
    """Whether the run parks for this call. A plain `CallDeferred` may be the application's."""
    if deferred.kind(call.tool_call_id) != "external":
        return False
    is_ours = _WAIT in deferred.metadata.get(call.tool_call_id, {})
    return is_ours or not upstream.can_return_deferred(ctx)


def as_wait(request: Request, deferred: DeferredToolRequests, call: ToolCallPart) -> Request:
    plain = _for_key(f"{request.run_id}/{call.tool_call_id}", None)
    wait = deferred.metadata.get(call.tool_call_id, {}).get(_WAIT, plain)
    if "signal" not in wait:
        return replace(request, kind="sleep", expires_at=wait["until"])
    key, key_id = wait["signal"], wait["signal_id"]
    return replace(request, kind="signal", expires_at=wait["until"], key=key, key_id=key_id)


def result_of(request: Request, decision: Decision, masker: Masker) -> ToolReturn | ToolFailed:
    """What the model gets for a wait that has ended."""
    if decision.verdict == "denied":
        return ToolFailed(refusal(request, decision))
    if decision.verdict == "answered":
        value = masked_data(decision.payload, masker)
    else:
        now = f"It is now {datetime.now(UTC):%F %T} UTC."
        value = now if request.kind == "sleep" else f"{refusal(request, decision)} {now}"
    lasted = (request.expires_at or 0) - request.created_at
    is_progress = decision.verdict == "answered" or lasted >= limits.PARK_SECONDS - 1
    return ToolReturn(value, metadata={WAITED_KEY: is_progress})


def _for_key(key: str, timeout: When | None) -> dict[str, Any]:
    until = None if timeout is None else _moment(timeout)
    return {"signal": key, "signal_id": digest(key), "until": until}


def _moment(when: When) -> float:
    if isinstance(when, datetime):
        seconds = max(0, when.timestamp() - time.time())
    else:
        seconds = when.total_seconds() if isinstance(when, timedelta) else when
    if not 0 <= seconds <= limits.WAIT_DAYS * 86_400:
        raise InvalidInput(f"A wait lasts from 0 seconds to {limits.WAIT_DAYS:,} days.")
    return time.time() + seconds
