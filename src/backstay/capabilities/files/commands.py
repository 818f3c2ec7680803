"""The `execute` tool."""

from typing import Annotated, Any

from pydantic import Field
from pydantic_ai import RunContext
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.workspaces import WorkspaceOutputLimitError, WorkspaceTimeoutError

from backstay.capabilities.files.paths import explaining_errors
from backstay.core import limits
from backstay.core.text import one_line, well_formed

Seconds = Annotated[float, Field(gt=0, le=limits.MAX_COMMAND_SECONDS)]

_ARGUMENT_BYTES = 100_000  # Linux takes 128 KiB in one argument, and about 2 MB in all


async def execute(
    ctx: RunContext[Any], command: str, timeout: Seconds = limits.COMMAND_SECONDS
) -> str:
    """Run a shell command in the working folder. Each call has a new shell, and no input.

    Args:
        timeout: Seconds until the command is killed.
    """
    if "\0" in command or well_formed(command) != command:
        raise ToolFailed("A command cannot contain NUL or broken Unicode.")
    is_short = len(command.encode()) <= _ARGUMENT_BYTES
    with explaining_errors(one_line(command, 80)):
        try:
            result = await ctx.workspace.run(
                command if is_short else _in_pieces(command), shell=is_short, timeout=timeout
            )
        except WorkspaceTimeoutError as cut:
            return _report(cut.stdout, cut.stderr, f"Timed out after {timeout:g} s, and was killed")
        except WorkspaceOutputLimitError as cut:
            ending = f"Killed for printing over {cut.limit:,} bytes; send such output to a file"
            return _report(cut.stdout, cut.stderr, ending)
    return _report(result.stdout, result.stderr, f"Exit code {result.exit_code}")


def _in_pieces(command: str) -> list[str]:
    """Arguments for a shell that joins the pieces of a long command, and runs it."""
    size = _ARGUMENT_BYTES // 4  # a character takes up to four bytes
    pieces = [command[at : at + size] for at in range(0, len(command), size)]
    joined = "".join(f"${{{number}}}" for number in range(1, len(pieces) + 1))
    return ["/bin/sh", "-c", f'eval "set --; {joined}"', "/bin/sh", *pieces]


def _report(stdout: str, stderr: str, ending: str) -> str:
    parts = [stdout, stderr and f"[stderr]\n{stderr}", f"[{ending}]"]
    return "\n".join(part.removesuffix("\n") for part in parts if part)
