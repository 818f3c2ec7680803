"""`--mcp`. A run keeps each file's path and digest, never its text, which may hold secrets."""

from pathlib import Path
from typing import Any

from pydantic_ai.toolsets import AbstractToolset

from backstay.cli.exits import UsageError
from backstay.cli.launch import Launch
from backstay.core.codec import digest


def load(launch: Launch) -> tuple[list[AbstractToolset[Any]], dict[str, str | None]]:
    """The launch's toolsets, and what to store of their files."""
    if not launch.mcp:
        return [], {}
    try:
        from backstay.toolsets.mcp import config
    except ImportError as error:
        raise UsageError("--mcp needs the mcp extra: pip install 'backstay[mcp]'") from error
    toolsets, digests = [], dict(launch.mcp)
    for path, known in launch.mcp.items():
        text = config.read(Path(path))
        digests[path] = digest(text)
        # The agent may be able to edit the file, and must not get a command run that way.
        if known not in (None, digests[path]):
            raise UsageError(f"{path} has changed. If you trust it, give it with --mcp again.")
        toolsets += config.parse(text, path, Path(launch.import_from))
    return toolsets, digests
