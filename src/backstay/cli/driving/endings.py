"""What the error that ended an attempt means for the person."""

from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelAuthenticationError,
    ModelConnectionError,
    UsageLimitExceeded,
)

from backstay.cli.exits import FAILED, STOPPED, USAGE, WAITING, by_signal
from backstay.cli.terminal.outcome import Ending
from backstay.core import errors
from backstay.core.requests import RunPaused
from backstay.core.text import one_line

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
    return Ending("failed", _explain(error), FAILED)


def _explain(error: Exception) -> str:
    match error:
        case ModelAuthenticationError(model_name=name):
            return f"The provider of {name} rejected the API key. Check the key that is set."
        case ModelConnectionError(model_name=name):
            return f"The provider of {name} cannot be reached: {error}"
        case ModelAPIError() | errors.BackstayError():
            return one_line(str(error), 1_000)
    return f"{type(error).__name__}: {error}"
