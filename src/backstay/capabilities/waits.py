"""`Waits`, the tools with which a model sleeps or waits for a signal."""

from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any

from pydantic import AwareDatetime
from pydantic_ai import RunContext, Tool
from pydantic_ai.exceptions import ToolFailed, UserError

from backstay.capabilities.approvals.deferrals import Sleep, WaitFor
from backstay.capabilities.builtin_tools import READ_ONLY, ToolProvider
from backstay.runtime.run import Run

_ID = "backstay_waits"


@dataclass
class Waits(ToolProvider):
    """Offers `sleep` and `wait_for_signal`. While it waits, the run is parked in the store.

    Args:
        keys: The keys that the model may wait for, with shell wildcards. A signal that it takes
            is gone for other runs.
    """

    keys: str = "*"
    id: str | None = field(default=_ID, kw_only=True)

    toolset_id = _ID

    def own_tools(self) -> list[Tool[Any]]:
        async def wait_for_signal(key: str, timeout_seconds: float) -> Any:
            """Wait for the outside event with this key, and return its payload."""
            if not fnmatchcase(key, self.keys):
                raise ToolFailed(f"The key must be like {self.keys}.")
            raise _checked(WaitFor, key, timeout_seconds)

        return [Tool(tool, annotations=READ_ONLY) for tool in (sleep, wait_for_signal)]

    async def before_run(self, ctx: RunContext[Any]) -> None:
        if not Run.of(ctx).is_durable:
            raise UserError("Waits needs a durable run to park. Add Durable to the agent.")


async def sleep(seconds: float | None = None, until: AwareDatetime | None = None) -> str:
    """Sleep for some seconds, or until a time. It costs nothing, even for days."""
    when: float | datetime | None = seconds if until is None else until
    if when is None or (seconds and until):
        raise ToolFailed("Give either `seconds` or `until`.")
    raise _checked(Sleep, when)


def _checked(kind: type[Exception], *args: object) -> Exception:
    try:
        return kind(*args)
    except ValueError as error:
        return ToolFailed(str(error))
