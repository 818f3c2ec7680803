"""Telling the model where and when it works, and telling the person how commands are confined."""

import logging
import platform
import shutil
from collections.abc import Sequence
from datetime import date
from typing import Any
from weakref import WeakSet

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, UserPromptPart
from pydantic_ai.workspaces import LocalWorkspaceBackend, SupportsCommands

from backstay.capabilities.backends.local import LocalBackend
from backstay.capabilities.backends.staged import StagedBackend
from backstay.capabilities.files.paths import backend_of
from backstay.capabilities.shell.sandbox import level_for, shortfall
from backstay.core.text import well_formed
from backstay.runtime import notes, tokens
from backstay.runtime.history import appended
from backstay.runtime.run import Run
from backstay.store import runs

_OPENING = "Your working folder is "
_NAMES = {"bubblewrap": "bubblewrap", "landlock": "Landlock"}

_warned: WeakSet[LocalBackend] = WeakSet()


class Surroundings:
    """The note on the folder, the system, the date and the sandbox.

    It is sent again when it changes, or when the history has lost it. In the instructions, a new
    date would spoil the prompt cache and the run's checkpoints.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._found: tuple[str, ModelMessage | None] = "", None
        """The note, and the first message of a history that has it. A fold replaces that."""
        self._facts = ""

    async def added_to(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        backend = backend_of(ctx.workspace)
        if not isinstance(backend, LocalBackend | LocalWorkspaceBackend | StagedBackend):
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


async def announce(ctx: RunContext[Any], checks_in: LocalBackend | None = None) -> None:
    """Log how the run's commands are confined, and warn if they are less so than they should be."""
    backend, run = checks_in or backend_of(ctx.workspace), Run.of(ctx)
    is_local = isinstance(backend, LocalBackend | LocalWorkspaceBackend)
    if not (is_local and (checks_in or isinstance(backend, SupportsCommands))):
        return
    if run.parent or run.journal.is_finished:
        return
    facts: dict[str, Any] = {"level": "off", "text": "Commands are not confined by Backstay."}
    if isinstance(backend, LocalBackend) and (sandbox := backend.sandbox):
        root, writable = str(backend.root), [well_formed(str(path)) for path in sandbox.writable]
        level, warning = level_for(root), well_formed(shortfall(sandbox, root) or "")
        if warning and backend not in _warned:
            _warned.add(backend)
            logging.getLogger("backstay").warning("%s", warning)
        text = (
            f"Commands are confined by {_NAMES.get(level)}, with{'out' * (not sandbox.network)} "
            f"the network{', and may write in ' * bool(writable)}{', '.join(writable)}. "
        )
        text = (text * (level != "none") + warning).strip()
        facts = {"level": level, "text": text, "network": sandbox.network, "writable": writable}
    known = await run.store.read_inline(runs.sandbox_of, run.id) if run.is_durable else None
    if not known or known["text"] != facts["text"]:
        await run.report("sandbox", **facts, step=run.journal.answered_steps)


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
    for part in (part for message in reversed(messages) for part in reversed(message.parts)):
        is_note = notes.kind_of(part) == "note"
        if is_note and isinstance(part, UserPromptPart) and _OPENING in _text_of(part)[:100]:
            return [part]
    return []


def _text_of(part: Any) -> str:
    return "".join(map(str, tokens.pieces(part)))
