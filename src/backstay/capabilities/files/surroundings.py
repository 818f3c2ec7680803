"""Telling the model where and when it works."""

import platform
import shutil
from collections.abc import Sequence
from datetime import date
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, UserPromptPart
from pydantic_ai.workspaces import SupportsCommands

from backstay.capabilities.backends.local import LocalBackend
from backstay.capabilities.backends.staged import StagedBackend
from backstay.capabilities.files.paths import OnThisMachine, backend_of
from backstay.capabilities.shell.sandbox import level_for
from backstay.core.text import well_formed
from backstay.runtime import notes, tokens
from backstay.runtime.history import appended, newest_parts
from backstay.runtime.run import Run, RunPart

_OPENING = "Your working folder is "


class Surroundings(RunPart):
    """The note on the folder, the system, the date and the sandbox.

    It is sent again when it changes, or when the history has lost it. In the instructions, a new
    date would spoil the prompt cache and the run's checkpoints.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._found: tuple[str, ModelMessage | None] = "", None
        """The note, and the first message of a history that has it. A fold replaces that."""
        self._facts = ""

    async def added_to(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        backend = backend_of(ctx.workspace)
        if not isinstance(backend, OnThisMachine | StagedBackend):
            return messages

        async def fetch() -> str:
            self._facts = self._facts or _facts(backend, await backend.working_dir())
            text = self._run.masker.mask(f"{self._facts} Today is {date.today():%A, %Y-%m-%d}.")
            if self._found[0] != text or self._found[1] is not messages[0]:
                if list(map(_text_of, last_note(messages))) != [_text_of(notes.note(text))]:
                    return text
                self._found = text, messages[0]
            return ""

        news = await self._run.journal.input(ctx, "surroundings", fetch)
        return appended(messages, notes.note(news)) if news else messages


def _facts(backend: object, folder: str) -> str:
    said = f"{_OPENING}{folder}, on {platform.system()} {platform.machine()}."
    if isinstance(backend, SupportsCommands) and not shutil.which("bash"):
        said += " There is no bash, so commands run in sh."
    sandbox = isinstance(backend, LocalBackend) and backend.sandbox
    if sandbox and isinstance(backend, SupportsCommands) and (level := level_for(folder)) != "none":
        temp = "/tmp" if level == "bubblewrap" else "$TMPDIR (not /tmp)"
        places = ", ".join(["that folder", *map(str, sandbox.writable), temp])
        own = "only their own localhost" if level == "bubblewrap" else "not even localhost"
        said += f" Commands run in a sandbox, and write only in {places} and caches."
        said += f" They have no network, {own}." * (not sandbox.network)
    return well_formed(said)


def last_note(messages: Sequence[ModelMessage]) -> list[UserPromptPart]:
    """The latest note on the surroundings, if there is one, to keep when these are folded."""
    for part in newest_parts(messages):
        is_note = notes.kind_of(part) == "note"
        if is_note and isinstance(part, UserPromptPart) and _OPENING in _text_of(part)[:100]:
            return [part]
    return []


def _text_of(part: Any) -> str:
    return "".join(map(str, tokens.pieces(part)))
