"""Calling a user's function, which may be plain or async: a guard, a check or a handler."""

import inspect
from collections.abc import Callable

from anyio import to_thread


async def call(function: Callable[..., object], *arguments: object) -> object:
    """A plain function runs in a daemon thread, so one that hangs cannot keep the process alive."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    answer = await to_thread.run_sync(function, *arguments, abandon_on_cancel=True)
    return await answer if inspect.isawaitable(answer) else answer


def takes(signature: inspect.Signature, count: int) -> bool:
    """Whether a function can be called with this many positional arguments."""
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True
