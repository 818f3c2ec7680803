"""What each way for an attempt to end means, and what can be done next."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic_ai.capabilities import TRANSIENT_MODEL_ERRORS
from pydantic_ai.exceptions import (
    ModelAuthenticationError,
    RunCancelled,
    UsageLimitExceeded,
    UserError,
)
from pydantic_ai.tools import DeferredToolRequests

from backstay.core import errors
from backstay.core.requests import RunPaused
from backstay.store import runs

Cause = Literal[
    "done", "paused", "budget", "price", "person", "loop", "guard", "usage_limit", "window",
    "taken", "refused", "setup", "store", "key", "provider", "interrupted", "error",
    "timeout", "unverified",
]  # fmt: skip
WayOn = Literal["retry", "resume", "answer", "budget", "price", "hint", "change"]
"""What lets the run go on: a later retry; a person resuming it; an answer to its requests; a
higher budget; a declared price; a message to the model; or a change to the agent or its input."""


@dataclass(frozen=True)
class Ending:
    """Why an attempt ended, the run's status after it, and what lets the run go on."""

    cause: Cause
    status: runs.Status
    way_on: WayOn | None
    is_external: bool = False
    """Whether the cause lies outside the conversation, where no model can fix it."""


DONE = Ending("done", "done", None)
PAUSED = Ending("paused", "waiting", "answer", True)
INTERRUPTED = Ending("interrupted", "interrupted", "retry")
_ENDINGS: list[tuple[Any, Ending]] = [
    (RunPaused, PAUSED),
    (errors.BudgetExceeded, Ending("budget", "stopped", "budget", True)),
    (errors.UnpricedModel, Ending("price", "failed", "price", True)),
    (errors.StoppedByPerson, Ending("person", "stopped", "resume", True)),
    (errors.StuckLoopError, Ending("loop", "stopped", "hint")),
    (errors.TimedOut, Ending("timeout", "stopped", "resume")),
    (errors.Unverified, Ending("unverified", "unverified", "resume")),
    (errors.RunStopped, Ending("guard", "stopped", "change")),
    (UsageLimitExceeded, Ending("usage_limit", "stopped", "change", True)),
    (errors.ContextOverflow, Ending("window", "failed", "change")),
    ((errors.RunBusy, errors.RunDeposed), Ending("taken", "failed", "retry", True)),
    (
        (errors.RunMismatch, errors.NotReplayable, errors.InvalidConfig),
        Ending("refused", "failed", "change", True),
    ),
    (UserError, Ending("setup", "failed", "change", True)),
    (errors.StoreError, Ending("store", "failed", "retry", True)),
    (ModelAuthenticationError, Ending("key", "failed", "retry", True)),
    (TRANSIENT_MODEL_ERRORS, Ending("provider", "failed", "retry", True)),
    (RunCancelled, INTERRUPTED),
    (Exception, Ending("error", "failed", "retry")),
]


def of(error: BaseException) -> Ending:
    if isinstance(error, errors.GuardBlocked) and error.stage == "output":
        return Ending("guard", "stopped", "hint")
    if any(kind.__name__ == "GuardrailError" for kind in type(error).__mro__):  # a third party's
        return Ending("guard", "failed", "change")
    return next((ending for kinds, ending in _ENDINGS if isinstance(error, kinds)), INTERRUPTED)


def awaited_by(output: object) -> str | None:
    """What a run waits for, if its output is pydantic-ai's own list of open requests."""
    if not isinstance(output, DeferredToolRequests):
        return None
    tools = sorted({call.tool_name for call in (*output.approvals, *output.calls)})
    return f"The run waits for an answer to: {', '.join(tools)}."
