"""The interface of `Approvals`, for the modules that it imports itself."""

from backstay.core.requests import Decision, Request
from backstay.runtime.run import Feature, Run

ASKS_WITH = "backstay_asks_with"
"""In a tool's metadata, the name of an argument by which the model asks for approval itself."""


class ApprovalHandler(Feature):
    """The interface through which `Approvals` supplies a timeout and live decisions."""

    may_ask = True
    """Whether a person may be asked at all."""

    def timeout(self) -> float | None:
        """Seconds until a request expires."""
        raise NotImplementedError

    async def decide(self, request: Request) -> Decision | None:
        raise NotImplementedError


def can_ask(run: Run) -> bool:
    """Whether a request of this run can get an answer: from a handler, or after a pause."""
    everyone = run.all(ApprovalHandler)
    is_answered = run.is_durable or any(getattr(each, "handler", None) for each in everyone)
    return bool(everyone) and is_answered and all(each.may_ask for each in everyone)
