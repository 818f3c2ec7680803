"""Every error that Backstay raises on purpose. `code` is stable; the message is for people."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any, ClassVar


class BackstayError(Exception):
    code: ClassVar[str] = "error"


class StoreError(BackstayError):
    """The store cannot be opened, read or written."""

    code = "store"


class UnknownRun(BackstayError, LookupError):
    code = "unknown_run"


class UnknownStep(BackstayError, LookupError):
    code = "unknown_step"

    @classmethod
    def of(cls, run_id: str, step: object, steps: int) -> "UnknownStep":
        has = f"Its steps are 1 to {steps:,}." if steps else "It has made none."
        return cls(f"Run {run_id!r} has no step {step!r}. {has}")


class NotForkable(BackstayError, ValueError):
    """A run cannot be forked at this step, or continued."""

    code = "not_forkable"


class InvalidExport(BackstayError, ValueError):
    """A file is not a run that `backstay export` wrote, or is damaged."""

    code = "invalid_export"


class RunFinished(BackstayError, ValueError):
    """The run has its answer, so nothing more can be said to it."""

    code = "run_finished"


class RunBusy(BackstayError):
    """Another live process is driving this run."""

    code = "run_busy"


class RunDeposed(BackstayError):
    """Another process took the run over while this one was silent."""

    code = "run_deposed"


class RunMismatch(BackstayError, ValueError):
    """The run id belongs to a run that began differently."""

    code = "run_mismatch"


class NotReplayable(BackstayError, ValueError):
    """Something in the agent could not be recorded and replayed faithfully."""

    code = "not_replayable"


class RunStopped(BackstayError):
    """A safeguard ended the run. It can go on once the cause is dealt with."""

    code = "run_stopped"

    messages: list[Any]
    """The history up to the stop, as pydantic-ai messages."""

    def __init__(self, message: str, messages: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.messages = list(messages)


class BudgetExceeded(RunStopped):
    """What is left of the budget cannot pay for the next request."""

    code = "budget_exceeded"

    def __init__(
        self,
        message: str,
        spent_usd: Decimal = Decimal(0),
        budget_usd: Decimal = Decimal(0),
        account: str | None = None,
        unconfirmed_usd: Decimal = Decimal(0),
    ) -> None:
        super().__init__(message)
        self.spent_usd = spent_usd
        self.budget_usd = budget_usd
        self.account = account
        self.unconfirmed_usd = unconfirmed_usd


class StuckLoopError(RunStopped):
    """The model went on repeating itself after it was told so."""

    code = "stuck_loop"


class TimedOut(RunStopped):
    """The run has used the time that `Timeout` gave it. Running it again starts a new clock."""

    code = "timed_out"


class Unverified(RunStopped):
    """The model says that it is done, but the check does not pass."""

    code = "unverified"

    output: Any = None
    """The model's last answer."""
    is_broken = False
    """Whether the check could not even start, as after a typo in its command."""


class StoppedByPerson(RunStopped):
    """Someone asked for the run to stop. Running it again resumes it."""

    code = "stopped_by_person"


class GuardBlocked(RunStopped):
    """A guard refused an input or the output. `messages` holds nothing that was refused."""

    code = "guard_blocked"

    def __init__(
        self, message: str, messages: Sequence[Any] = (), stage: str = "", reason: str = ""
    ) -> None:
        super().__init__(message, messages)
        self.stage = stage
        self.reason = reason


class UnpricedModel(BackstayError, ValueError):
    """A budget cannot be kept with a model whose price is unknown."""

    code = "unpriced_model"


class ContextOverflow(BackstayError):
    """Instructions and tool definitions leave no room in the model's window."""

    code = "context_overflow"


class ToolsetUnavailable(BackstayError):
    """A database or MCP server that the agent needs cannot be reached."""

    code = "toolset_unavailable"


class InvalidConfig(BackstayError, ValueError):
    """A configuration file cannot be read, or says something that cannot be done."""

    code = "invalid_config"
