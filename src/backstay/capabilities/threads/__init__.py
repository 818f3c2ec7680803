"""An agent in a shared workspace: one thread, one turn at a time."""

from backstay.capabilities.threads.capability import ArtifactWorkspace
from backstay.capabilities.threads.session import Session

__all__ = ["ArtifactWorkspace", "Session"]
