"""What a run waits for, whether a person, a signal or a time, and how the wait ends."""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from backstay.core import limits
from backstay.core.errors import BackstayError
from backstay.core.names import check_message, check_name
from backstay.core.nesting import is_too_deep
from backstay.core.rejections import InvalidInput
from backstay.core.text import one_line

Kind = Literal["approval", "question", "signal", "sleep"]
FOR_PEOPLE = ("approval", "question")
Verdict = Literal["approved", "denied", "answered", "expired"]


@dataclass(frozen=True)
class Decision:
    """`text` is the reason for a denial or the answer to a question. `args` replace the model's."""

    verdict: Verdict
    by: str
    text: str = ""
    args: dict[str, Any] | None = None
    at: float | None = None
    """When it was recorded, in Unix seconds."""

    @property
    def payload(self) -> Any:
        """What a signal has brought, or what a person has answered in its place."""
        return self.text if self.args is None else self.args["payload"]

    def __str__(self) -> str:
        if self.verdict == "expired":
            return "expired"
        return f"{self.verdict} by {self.by}" + (" with edits" if self.args is not None else "")


@dataclass(frozen=True)
class Request:
    """One tool call that waits. `root_id` is the run to resume: `run_id`, or its top parent."""

    id: str
    run_id: str
    root_id: str
    step: int
    kind: Kind
    tool: str
    args: dict[str, Any]
    created_at: float
    expires_at: float | None = None
    decision: Decision | None = None
    defaults: dict[str, Any] = field(default_factory=dict)
    """What the tool adds to `args`. A nested argument has a name such as `lines.0.fee`."""
    key: str | None = None
    """The key of the signal that it waits for."""
    key_id: str | None = field(default=None, repr=False)
    """A digest of that key. It is what a signal is matched by, since `key` may be masked."""

    @property
    def is_for_people(self) -> bool:
        return self.kind in FOR_PEOPLE

    @property
    def question(self) -> str:
        """What a request of the kind `question` asks, as text."""
        asked = self.args.get("question")
        return asked if isinstance(asked, str) else json.dumps(self.args, ensure_ascii=False)


class RunPaused(BackstayError):
    """The run waits. Once its `requests` are settled, run it again under the same id."""

    code = "run_paused"

    def __init__(self, run_id: str, requests: list[Request]) -> None:
        super().__init__(run_id, requests)
        self.run_id = run_id
        self.requests = requests

    def __str__(self) -> str:
        tools = ", ".join(dict.fromkeys(it.tool for it in self.requests if it.is_for_people))
        waits = [describe_wait(it) for it in self.requests if not it.is_for_people]
        return " ".join([f"The run waits for an answer to: {tools}."] * bool(tools) + waits)


class AlreadyDecided(BackstayError):
    """Another answer came first, or the request has expired. `request.decision` stands."""

    code = "already_decided"

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.request = request

    def __str__(self) -> str:
        decision = self.request.decision
        how = "has expired" if str(decision) == "expired" else f"was already {decision}"
        return f"Request {self.request.id} ({self.request.tool}) {how}. Your answer was not used."


class UnknownRequest(BackstayError, LookupError):
    code = "unknown_request"


class NobodyToAsk(BackstayError, ValueError):
    """A run needs an answer, but has no handler that gives one and cannot pause."""

    code = "nobody_to_ask"


def describe_wait(request: Request) -> str:
    """A wait for a signal or a time, as a sentence."""
    at = request.expires_at and datetime.fromtimestamp(request.expires_at, UTC)
    until = f" until {at:%F %T} UTC" if at else ""
    what = "sleeps" if request.kind == "sleep" else f"waits for the signal {request.key!r}"
    return f"The run {what}{until}."


def checked(request: Request, decision: Decision) -> Decision:
    """Validate a decision for this request, and return it as it is stored."""
    fitting = {"approval": ["approved"], "sleep": []}.get(request.kind, ["answered"])
    fitting.append("denied")
    if decision.verdict not in fitting:
        raise InvalidInput(
            f"Request {request.id} ({request.tool}) can be {' or '.join(fitting)}, "
            f"not {decision.verdict}."
        )
    check_name(decision.by, "name of who decides")
    if request.kind == "signal" and decision.args is not None:
        return decision  # `signals.send` has checked it
    if decision.verdict == "answered":
        check_message(decision.text, "answer")
    text = decision.text.strip() and check_message(decision.text, "reason")
    if decision.args is not None and decision.verdict != "approved":
        raise InvalidInput("Only an approval can change arguments.")
    args = None if decision.args is None else as_json(decision.args, "arguments")
    is_edited = json.dumps(args, sort_keys=True) != json.dumps(request.args, sort_keys=True)
    return Decision(decision.verdict, decision.by, text, args if is_edited else None)


def refusal(request: Request, decision: Decision) -> str:
    """What the model is told of a request that was denied or has expired."""
    if decision.verdict == "expired":
        said = "No signal came in time." if request.key else "Nobody answered in time."
    elif not request.is_for_people:
        said = f"{decision.by} ended the wait."
    elif request.kind == "question":
        said = f"No answer: declined by {decision.by}."
    else:
        said = f"Denied by {decision.by}."
    if request.kind == "approval":
        said += " The call was not run."
    return f"{said} Reason: {decision.text}" if decision.text else said


def edit_notice(request: Request, decision: Decision) -> str:
    before, after = (json.dumps(a, ensure_ascii=False) for a in (request.args, decision.args))
    return (
        f"{decision.by} changed the arguments of your call {request.tool}({one_line(before, 200)}) "
        f"before approving it. Its result is for these arguments: {after}"
    )


def as_json(args: object, what: str) -> dict[str, Any]:
    """A copy of a JSON object from outside, within the limits of size and depth."""
    try:
        data = json.dumps(args, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"The {what} must be JSON data: {error}") from None
    if not isinstance(args, dict) or len(data) > limits.EVENT_BYTES:
        raise InvalidInput(
            f"The {what} must be a JSON object of at most {limits.EVENT_BYTES:,} bytes."
        )
    plain = dict(json.loads(data))
    if is_too_deep(plain):
        raise InvalidInput(
            f"The {what} must not be nested over {limits.ARGUMENT_DEPTH} levels deep."
        )
    return plain
