"""What the error that ended an attempt means for the person."""

from pydantic_ai.exceptions import UsageLimitExceeded

from backstay.cli.exits import FAILED, STOPPED, USAGE, WAITING, by_signal
from backstay.cli.terminal.outcome import Ending
from backstay.core import errors
from backstay.core.requests import RunPaused
from backstay.runtime.model_errors import explain

CHAT_ACCOUNT = "chat "
"""How the name of a chat's account begins. `--budget` sets the cap of no other account."""


def interrupted(signals: list[int]) -> Ending:
    return Ending("interrupted", "Interrupted.", by_signal(*signals[:1]))


def of(error: Exception) -> Ending:
    match error:
        case RunPaused():
            return Ending("waiting", str(error), WAITING)
        case errors.BudgetExceeded(account=name) if not name or name.startswith(CHAT_ACCOUNT):
            return Ending("stopped", str(error), STOPPED, "--budget MORE")
        case errors.StuckLoopError() | errors.GuardBlocked(stage="output"):
            return Ending("stopped", str(error), STOPPED, '"a hint"')
        case errors.RunStopped() | UsageLimitExceeded():
            return Ending("stopped", str(error), STOPPED)
        case errors.UnpricedModel():  # whose own advice is for Python
            reason = f"{str(error).partition(' Declare')[0]} Give it in USD per million tokens."
            return Ending("failed", reason, USAGE, "--price IN,OUT")
    return Ending("failed", explain(error), FAILED)
