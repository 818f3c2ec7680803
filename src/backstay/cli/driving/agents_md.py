"""Giving the model a project's `AGENTS.md` files."""

import asyncio
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelResponse

from backstay.cli.exits import UsageError
from backstay.cli.inputs import read_text
from backstay.cli.terminal.output import complain
from backstay.core import limits
from backstay.core.text import well_formed, with_newlines
from backstay.runtime import notes, tokens
from backstay.runtime.history import appended, last_response
from backstay.runtime.run import Feature, Run
from backstay.workspace import repositories
from backstay.workspace.ignores import IgnoreRules

_NAMES = ("AGENTS.md", "CLAUDE.md")  # the first that a folder has
_WORD = re.compile(r"""[^\s"'`;&|<>=]+""")
_COMMAND_CHARS = 1_000  # of a command, where paths are looked for


@dataclass
class ProjectNotes(Feature):
    """Gives the model the files from the repository's top down to `folder` as instructions.

    A file further down comes as a note once a call names a path beside or below it. Sending them
    all would fill the context, and changing the instructions would spoil the prompt cache. This is
    a capability rather than the run's instructions, so that sub-agents inherit it.
    """

    folder: Path
    top: Path
    text: str

    def get_instructions(self) -> str | None:
        return self.text or None

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        paths = {path for path in _paths_in(last_response(messages)) if "\0" not in path}

        async def fetch() -> str:
            files = self._files_towards(paths)
            return await asyncio.to_thread(self._unseen_notes, files, messages) if files else ""

        news = await Run.of(ctx).journal.input(ctx, "agents_md", fetch)
        return appended(messages, notes.note(news)) if news else messages

    def _files_towards(self, paths: set[str]) -> list[Path]:
        places = (Path(os.path.realpath(self.folder / path)) for path in paths)
        folders = {
            f for place in places for f in (place, *place.parents) if self.folder in f.parents
        }
        return list(filter(None, map(_file_in, sorted(folders))))

    def _unseen_notes(self, files: list[Path], messages: list[ModelMessage]) -> str:
        """The text of the files that the context lacks: those not yet sent, or folded away."""
        parts = [part for m in messages for part in m.parts if notes.kind_of(part) == "note"]
        told = "\n".join(str(piece) for part in parts for piece in tokens.pieces(part))
        news = []
        for file in files:
            name = well_formed(str(file.relative_to(self.folder)))
            heading = f"This is the project's {name}."
            if heading in told or not self._is_own(file.parent):
                continue
            try:
                if text := read_instructions(file, self.folder, self.top):
                    news.append(f"{heading} Follow it for the files in that folder.\n\n{text}")
            except UsageError as error:
                news.append(well_formed(f"{heading} It cannot be shown: {error}"))
        return "\n\n".join(news)

    def _is_own(self, folder: Path) -> bool:
        """Whether a folder is the project's. A dependency's file must not instruct the model."""
        rules, at = IgnoreRules.above(str(self.folder)), self.folder
        for name in folder.relative_to(self.folder).parts:
            rules, at = rules.entering(str(at)), at / name
            names = [entry.name for entry in at.glob("*")]
            if rules.verdict(str(at), is_dir=True) or rules.is_dependency(str(at), names):
                return False
        return True


def notes_in(folder: str) -> ProjectNotes:
    folders = repositories.folders_down_to(Path(folder).resolve())
    top, root = folders[0], folders[-1]
    sections: dict[str, str] = {}
    for file in filter(None, map(_file_in, folders)):
        try:
            name = well_formed(os.path.relpath(file, root))
            sections.setdefault(read_instructions(file, root, top), name)
        except UsageError as error:
            if file == root / _NAMES[0]:
                raise
            complain(f"Left out of the instructions: {error}")  # it may not be theirs to mend
    texts = [
        f"This is the project's {name}. Follow it.\n\n{t}" for t, name in sections.items() if t
    ]
    texts += ["Where these files differ, follow the later one."] * (len(texts) > 1)
    return ProjectNotes(root, top, "\n\n".join(texts))


def _file_in(folder: Path) -> Path | None:
    return next((folder / name for name in _NAMES if os.path.isfile(folder / name)), None)


def read_instructions(file: Path, root: Path, top: Path) -> str:
    """The text of a file that instructs the model, which must be the project's own."""
    real = file.resolve()
    if not real.is_relative_to(top if real.suffix == ".md" else root):
        raise UsageError(f"{file} is a link to a file outside the folder. Copy that file instead.")
    if os.path.getsize(real) > limits.AGENTS_MD_BYTES:
        raise UsageError(f"{file} is over the limit of {limits.AGENTS_MD_BYTES:,} bytes.")
    return with_newlines(read_text(file)).strip()


def _paths_in(response: ModelResponse) -> Iterator[str]:
    for call in response.tool_calls:
        args = call.args_as_dict()
        for name in ("file_path", "path"):
            if isinstance(path := args.get(name), str) and len(path) <= limits.PATH_BYTES:
                yield well_formed(path)
        if isinstance(command := args.get("command"), str):
            yield from _WORD.findall(well_formed(command[:_COMMAND_CHARS]))
