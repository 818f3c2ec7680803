"""An agent in a shared workspace: one thread, one turn at a time."""

from backstay.agent.shared.capability import ArtifactWorkspace
from backstay.agent.shared.session import Session

__all__ = ["ArtifactWorkspace", "Session"]
