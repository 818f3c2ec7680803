"""Running one check: a command, or a function."""

import asyncio
import inspect
import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelRetry
from pydantic_ai.workspaces import SupportsCommands

from backstay.capabilities.backends.local import LocalBackend
from backstay.capabilities.files import commands
from backstay.capabilities.files.paths import backend_of
from backstay.core import limits
from backstay.core.durations import format_duration
from backstay.core.errors import InvalidConfig
from backstay.core.text import well_formed
from backstay.runtime import callbacks, endings
from backstay.runtime.run import Run

Folder = str | os.PathLike[str] | LocalBackend

_PIPEFAIL = "(set -o pipefail) 2>/dev/null && set -o pipefail; "  # or `pytest | tail` would pass
_ONLY_THE_END = "set -o pipefail; ({}\n) 2>&1 | tail -c 200000"
_CANNOT_RUN = (126, 127)  # the shell's exit codes
_NOT_RUN = re.compile(
    r"([^\s:]+): (?:(?:command )?not found|No such file|Permission denied|Is a directory)"
)


class CheckOutcome(NamedTuple):
    """How one check went."""

    failure: str
    """Such as "failed with exit code 1". Empty if it passed."""
    output: str = ""
    missing: str = ""
    """The word of the command that the shell could not run."""


def validate_command(command: str) -> None:
    if not command.strip() or "\0" in command or well_formed(command) != command:
        raise ValueError(f"A check is a command or a function, not {command!a}.")


def backend_for(ctx: RunContext[Any], folder: Folder | None) -> LocalBackend | None:
    """The backend for a check's command, or None if the run's workspace can run commands."""
    if isinstance(folder, LocalBackend):
        return folder
    if folder is not None or not ctx.workspace.attached:
        return LocalBackend(folder or ".")
    if isinstance(backend := backend_of(ctx.workspace), SupportsCommands):
        return None
    if isinstance(backend, LocalBackend):
        return backend
    raise InvalidConfig(
        f"Verify cannot run a command on this run's files, which a {type(backend).__name__} "
        "keeps off the disk. Run the agent with deps=DeepAgentDeps(LocalBackend(folder)), or "
        "give Verify a function or a folder."
    )


async def by_command(
    ctx: RunContext[Any], command: str, seconds: float, backend: LocalBackend | None
) -> CheckOutcome:
    run = partial(commands.run_command, ctx, timeout=seconds, backend=backend)
    done = await run(_PIPEFAIL + command if "|" in command else command)
    output = done.output
    if done.is_flood:  # which says nothing about passing
        done = await run(_ONLY_THE_END.format(command))
        # Its start may be half of a secret, which could not be masked.
        end = Run.of(ctx).masker.mask(done.output)[-limits.CHECK_OUTPUT_CHARS // 2 :]
        output = f"[Only the end of a very long output]\n{end}"
    if done.exit_code is None:
        return CheckOutcome(_timed_out(seconds), output)
    if done.exit_code == 0:
        return CheckOutcome("", output)
    named = _NOT_RUN.findall(output[-2_000:]) if done.exit_code in _CANNOT_RUN else []
    missing = next((word for word in named if word in re.split(r"""[\s;&|()'"]+""", command)), "")
    return CheckOutcome(f"failed with exit code {done.exit_code}", output, missing)


def parameters_of(function: Callable[..., Any]) -> tuple[str, ...]:
    """What a check's function takes, out of `ctx` and `output`."""
    if not callable(function):
        raise TypeError(f"A check is a command or a function, not {type(function).__name__}.")
    signature = inspect.signature(function)
    first = next(iter(signature.parameters.values()), None)
    has_context = first and (first.name == "ctx" or "RunContext" in str(first.annotation))
    for names in ((), ("ctx" if has_context else "output",), ("ctx", "output")):
        if callbacks.takes(signature, len(names)):
            return names
    raise TypeError(f"A check takes (), (output), (ctx) or (ctx, output), not {signature}.")


async def by_function(
    ctx: RunContext[Any], function: Callable[..., Any], seconds: float, output: object
) -> CheckOutcome:
    arguments = [ctx if name == "ctx" else output for name in parameters_of(function)]
    try:
        async with asyncio.timeout(seconds) as timer:
            answer = await callbacks.call(function, *arguments)
    except (AssertionError, ModelRetry) as error:
        return CheckOutcome("failed", str(error))
    except Exception as error:
        if timer.expired():
            return CheckOutcome(_timed_out(seconds))
        if endings.of(error).is_external:  # such as the budget, or a judging model's provider
            raise
        return CheckOutcome(f"failed with {type(error).__name__}", str(error))
    if not isinstance(answer, bool | str | None):  # an exit code of 0 would read as False
        raise InvalidConfig(
            f"The check returned {type(answer).__name__}. Return True or None if it passes, and "
            "False or text that says what is wrong if it fails."
        )
    if isinstance(answer, str) and answer:
        return CheckOutcome("failed", answer)
    return CheckOutcome("failed" * (answer is False))


def _timed_out(seconds: float) -> str:
    return f"timed out after {format_duration(seconds)}"
