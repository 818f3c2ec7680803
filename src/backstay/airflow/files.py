"""A task's files: the folder and the skills that it is given, and what is lost when it ends."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from typing import Any

from pydantic_ai import AgentRunResult, RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.workspaces import WrapperWorkspace

from backstay.airflow.base_operator import BaseAgentOperator
from backstay.airflow.serialization import unwrap
from backstay.capabilities.backends.local import LocalBackend
from backstay.capabilities.backends.state import StateBackend
from backstay.capabilities.files import DeepAgentDeps
from backstay.capabilities.specs import HARNESS
from backstay.core import limits
from backstay.core.text import counted, one_line
from backstay.runtime.run import Feature

logger = logging.getLogger("airflow.task.backstay")


def deps_of(task: BaseAgentOperator) -> Any:
    """The task's deps, with its folder as their backend."""
    deps, commands = unwrap(task.deps), task.commands
    if task.folder is None:
        return deps
    if not isinstance(deps, DeepAgentDeps | None):
        raise ValueError("With folder=, the deps are a DeepAgentDeps, or a subclass of it.")
    os.makedirs(folder := _absolute(task.folder, "folder"), exist_ok=True)
    backend = LocalBackend(folder, commands=bool(commands), sandbox=commands or True)
    return replace(deps or DeepAgentDeps(), backend=backend)


def skills_in(folders: Sequence[str | os.PathLike[str]]) -> list[AbstractCapability[Any]]:
    """The harness's capability for each folder of skills on the worker."""
    if not folders:
        return []
    if not find_spec(HARNESS):
        raise ImportError("skills= needs the harness: pip install 'pydantic-ai-harness[skills]'")
    for folder in folders:
        if not os.path.isdir(_absolute(folder, "Each of skills")):
            raise FileNotFoundError(f"There is no folder of skills at {folder}.")
    skills = import_module(HARNESS).Skills
    # Beside a pydantic-ai that is newer than the harness, pip takes its 0.36, which reads the disk.
    if "workspace" not in signature(skills).parameters:
        return [skills(list(folders))]
    return [skills(".", workspace=LocalBackend(folder), read_files=True) for folder in folders]


def _absolute(path: object, what: str) -> str:
    """Refuse a relative path. A template that rendered empty would name the worker's own folder."""
    if not isinstance(path, str | os.PathLike) or not os.path.isabs(path):
        raise ValueError(f"{what} is an absolute path on the worker, not {path!r}.")
    return os.fspath(path)


@dataclass
class DiscardedFiles(Feature):
    """Logs the files that a run leaves in memory, where they end with the task."""

    advice: str

    backstay_stage = None
    is_inherited = False

    async def after_run(
        self, ctx: RunContext[Any], *, result: AgentRunResult[Any]
    ) -> AgentRunResult[Any]:
        workspace = ctx.workspace
        inner = workspace.wrapped if isinstance(workspace, WrapperWorkspace) else workspace
        if isinstance(backend := inner.backend, StateBackend) and backend.files:
            paths = list(backend.files)
            names = ", ".join(one_line(path, 200) for path in paths[: limits.LISTED_PATHS])
            said = "%s in memory will be discarded with the task: %s. %s"
            logger.warning(said, counted(len(paths), "file"), names, self.advice)
        return result
