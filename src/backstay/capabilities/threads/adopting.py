"""Giving a thread to an agent that was built without `ArtifactWorkspace`."""

from typing import Any

from pydantic_ai import Agent, RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.workspaces import WorkspaceBackend, WorkspaceRef

from backstay.capabilities.durable import Durable
from backstay.capabilities.durable.lifecycle import RunLifecycle
from backstay.capabilities.files.capability import Files
from backstay.capabilities.threads.capability import ArtifactWorkspace
from backstay.capabilities.threads.session import Session
from backstay.runtime import upstream
from backstay.runtime.run import capabilities_of_type


def for_threads(agent: Agent[Any, Any]) -> tuple[Agent[Any, Any], list[AbstractCapability[Any]]]:
    """The agent to drive, and what each of its turns must add. The given one is left as it is."""
    root = agent.root_capability
    if capabilities_of_type(root, ArtifactWorkspace):
        return agent, []
    if not capabilities_of_type(root, Files):
        # Its own `Durable` was bound with no workspace to record. The driver adds a new one.
        kept = [each for each in root.capabilities if not isinstance(each, Durable | RunLifecycle)]
        agent = upstream.with_root(agent, [*kept, _SessionFiles()])
    return agent, [ArtifactWorkspace()]


class _SessionFiles(AbstractCapability[Session[Any]]):
    checkpointed = ()

    def get_workspace(
        self, ctx: RunContext[Session[Any]], *, ref: WorkspaceRef | None
    ) -> WorkspaceBackend:
        return ctx.deps.backend
