"""What a run asks of a person, and what the person decides."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from backstay.core import limits
from backstay.core.errors import BackstayError
from backstay.core.names import check_message, check_name
from backstay.core.nesting import is_too_deep
from backstay.core.rejections import InvalidInput
from backstay.core.text import one_line

Kind = Literal["approval", "question"]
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

    @property
    def question(self) -> str:
        """What a request of the kind `question` asks, as text."""
        asked = self.args.get("question")
        return asked if isinstance(asked, str) else json.dumps(self.args, ensure_ascii=False)


class RunPaused(BackstayError):
    """The run waits for people. Answer its `requests`, and run it again under the same id."""

    code = "run_paused"

    def __init__(self, run_id: str, requests: list[Request]) -> None:
        super().__init__(run_id, requests)
        self.run_id = run_id
        self.requests = requests

    def __str__(self) -> str:
        tools = ", ".join(dict.fromkeys(request.tool for request in self.requests))
        return f"The run waits for an answer to: {tools}."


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


def checked(request: Request, decision: Decision) -> Decision:
    """Validate a decision for this request, and return it as it is stored."""
    fitting = "approved" if request.kind == "approval" else "answered"
    if decision.verdict not in (fitting, "denied"):
        raise InvalidInput(
            f"Request {request.id} ({request.tool}) can be {fitting} or denied, "
            f"not {decision.verdict}."
        )
    check_name(decision.by, "name of who decides")
    if decision.verdict == "answered":
        check_message(decision.text, "answer")
    text = decision.text.strip() and check_message(decision.text, "reason")
    if decision.args is not None and decision.verdict != "approved":
        raise InvalidInput("Only an approval can change arguments.")
    args = None if decision.args is None else _as_json(decision.args)
    is_edited = json.dumps(args, sort_keys=True) != json.dumps(request.args, sort_keys=True)
    return Decision(decision.verdict, decision.by, text, args if is_edited else None)


def refusal(request: Request, decision: Decision) -> str:
    """What the model is told of a request that was denied or has expired."""
    if decision.verdict == "expired":
        said = "Nobody answered in time."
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


def _as_json(args: object) -> dict[str, Any]:
    try:
        data = json.dumps(args, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"The arguments must be JSON data: {error}") from None
    if not isinstance(args, dict) or len(data) > limits.EVENT_BYTES:
        raise InvalidInput(
            f"The arguments must be a JSON object of at most {limits.EVENT_BYTES:,} bytes."
        )
    plain = dict(json.loads(data))
    if is_too_deep(plain):
        raise InvalidInput(f"The arguments are nested over {limits.ARGUMENT_DEPTH} levels deep.")
    return plain
