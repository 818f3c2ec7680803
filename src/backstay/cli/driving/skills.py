"""Offering the model a project's skills, through pydantic-ai-harness if that is installed."""

import os
import warnings
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic_ai import Agent
from pydantic_ai.capabilities import AbstractCapability, Capability

from backstay.capabilities.backends.state import StateBackend
from backstay.capabilities.specs import HARNESS
from backstay.cli.driving.agents_md import read_instructions
from backstay.cli.exits import UsageError
from backstay.cli.terminal.output import complain
from backstay.core.text import well_formed
from backstay.runtime.run import capabilities_of_type
from backstay.workspace import repositories

_LIBRARIES = (".agents/skills", ".claude/skills")


def skills_in(folder: str, agent: Agent[Any, Any]) -> list[AbstractCapability[Any]]:
    """The skills from the folder up to the top of its repository, unless the agent has its own.

    The harness gets copies, read by the rules for `AGENTS.md`. By itself it would read only plain
    UTF-8, and nothing above the run's folder.
    """
    if not find_spec(HARNESS):
        return []
    folders = repositories.folders_down_to(Path(folder).resolve())
    libraries = [place / name for place in reversed(folders) for name in _LIBRARIES]
    files = [file for library in libraries for file in sorted(library.glob("*/SKILL.md"))]
    if not files:
        return []
    skills = import_module(HARNESS).Skills
    if capabilities_of_type(agent.root_capability, skills):
        return []
    texts: dict[str, str] = {}
    for file in filter(os.path.isfile, files):
        home = well_formed(os.path.relpath(file.parent, folders[-1]))
        try:
            text = read_instructions(file, folders[-1], folders[0])
        except UsageError as error:
            complain(f"Left out of the skills: {error}")
            continue
        text = text.replace("${SKILL_DIR}", home).replace("${CLAUDE_SKILL_DIR}", home)
        name = well_formed(f"skills/{file.parent.name}/SKILL.md")
        text += f"\n\nThis skill's own files are in {home}."
        texts.setdefault(name, text)  # the nearest of a name wins
    # The harness warns of the skills that it leaves out, and quotes from them.
    warnings.showwarning = lambda message, *_: complain(str(message))
    if "workspace" in signature(skills).parameters:
        return [skills("skills", workspace=StateBackend(texts))]
    own = {it.id for it in capabilities_of_type(agent.root_capability, Capability)}
    return list(
        _from_disk(skills, {n: it for n, it in texts.items() if n.split("/")[1] not in own})
    )


def _from_disk(skills: Any, texts: dict[str, str]) -> Iterator[AbstractCapability[Any]]:
    """For the harness's 0.36, which reads only the disk. pip takes it by default."""
    for name, text in texts.items():
        with TemporaryDirectory() as copy:
            (file := Path(copy, name)).parent.mkdir(parents=True)
            file.write_text(text, "utf-8")
            try:
                yield skills(Path(copy, "skills"))
            except ValueError as error:
                complain(f"Left out of the skills: {str(error).replace(f'{copy}/', '')}")
