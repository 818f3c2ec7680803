"""The folder's `AGENTS.md`: what its people want every agent to know."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_ai.capabilities import AbstractCapability

from backstay.cli.exits import UsageError
from backstay.cli.inputs import read_text
from backstay.core import limits
from backstay.core.text import with_newlines


@dataclass
class ProjectNotes(AbstractCapability[Any]):
    """A capability rather than the run's instructions, so that sub-agents inherit it."""

    text: str

    checkpointed = ()

    def get_instructions(self) -> str:
        return f"This is the project's AGENTS.md. Follow it.\n\n{self.text}"


def notes_in(folder: str) -> list[ProjectNotes]:
    path = Path(folder, "AGENTS.md")
    if not path.is_file():
        return []
    if not path.resolve().is_relative_to(Path(folder).resolve()):
        raise UsageError(f"{path} is a link to a file outside the folder. Copy that file instead.")
    if path.stat().st_size > limits.AGENTS_MD_BYTES:
        raise UsageError(f"{path} is over the limit of {limits.AGENTS_MD_BYTES:,} bytes.")
    text = with_newlines(read_text(path)).strip()
    return [ProjectNotes(text)] if text else []
