"""`Verdict`, the base class of guards, and calling a guard's function."""

import inspect
import logging
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from pydantic_ai import RunContext

from backstay.core.errors import BudgetExceeded, RunDeposed, StoreError
from backstay.runtime import callbacks
from backstay.runtime.run import Feature, Run

logger = logging.getLogger("backstay")

_NO_REASON = "The guard gave no reason."


@dataclass(frozen=True)
class Verdict:
    """What a guard may return when `True` or `False` does not say enough."""

    action: Literal["allow", "block", "rewrite", "retry"]
    reason: str = ""
    value: Any = None

    @classmethod
    def allow(cls) -> "Verdict":
        return cls("allow")

    @classmethod
    def block(cls, reason: str = _NO_REASON) -> "Verdict":
        return cls("block", reason)

    @classmethod
    def rewrite(cls, value: Any) -> "Verdict":
        """Go on with `value` in place of what was judged."""
        return cls("rewrite", value=value)

    @classmethod
    def retry(cls, reason: str) -> "Verdict":
        """Tell the model why, and let it try again. For an input, this is a block."""
        return cls("retry", reason)

    @property
    def passes(self) -> bool:
        return self.action in ("allow", "rewrite")


GuardFunction = Callable[..., bool | Verdict | Awaitable[bool | Verdict]]


@dataclass
class Guard(Feature):
    """The base of the guard capabilities, each of which calls a function of the user's."""

    guard: GuardFunction

    parameters: ClassVar[tuple[str, ...]]
    """What the function takes, after an optional `ctx`."""

    def __post_init__(self) -> None:
        if self.defer_loading:
            raise ValueError("A guard cannot be left for the model to load.")
        _takes_context(self.guard, *self.parameters)

    def copy_for_run(self, ctx: RunContext[Any]) -> Self:
        return replace(self)


def _takes_context(guard: GuardFunction, *names: str) -> bool:
    """Whether the guard wants the run's context before the values that have these names."""
    if not callable(guard):
        raise TypeError(f"A guard is a function, not {type(guard).__name__}.")
    try:
        signature = inspect.signature(guard)
    except ValueError:  # a built-in one
        return False
    for with_context in (False, True):
        if callbacks.takes(signature, len(names) + with_context):
            return with_context
    wanted = ", ".join(names)
    raise TypeError(f"This guard must take ({wanted}) or (ctx, {wanted}), not {signature}.")


async def ask(guard: GuardFunction, ctx: RunContext[Any], **values: Any) -> Verdict:
    """Call a guard. If it fails, or gives no clear answer, the verdict is a block."""
    arguments = [*[ctx] * _takes_context(guard, *values), *values.values()]
    try:
        answer = await callbacks.call(guard, *arguments)
    except (BudgetExceeded, RunDeposed, StoreError):
        raise
    except Exception as error:
        # The error's own message may quote what must not be shown.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        name = type(error).__name__
        logger.warning("A guard raised %s at %s:%d.", name, frame.filename, frame.lineno)
        return Verdict.block(f"The guard failed with {name}.")
    if isinstance(answer, bool):
        return Verdict.allow() if answer else Verdict.block()
    if not isinstance(answer, Verdict):
        kind = type(answer).__name__
        return Verdict.block(f"The guard returned {kind}, not True, False or a Verdict.")
    return Verdict(answer.action, Run.of(ctx).masker.mask(answer.reason), answer.value)


async def note_block(ctx: RunContext[Any], what: str, reason: str) -> None:
    if not (run := Run.of(ctx)).journal.is_past(ctx.run_step):
        await run.report("blocked", what=what, reason=reason)
