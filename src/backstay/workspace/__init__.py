"""Shared workspaces: versioned artifacts that people, agents and scripts all write one way."""

from backstay.store.artifacts import Revision
from backstay.store.events import Event
from backstay.store.notes import Changed, Notes
from backstay.store.proposals import Proposal
from backstay.store.threads import ThreadState
from backstay.workspace.changes import Archive, Change, Edit, Restore, Revert, Write
from backstay.workspace.handle import Workspace
from backstay.workspace.reading import Snapshot
from backstay.workspace.store import Store
from backstay.workspace.turns import Turn
from backstay.workspace.typed import Artifact

__all__ = [
    "Archive",
    "Artifact",
    "Change",
    "Changed",
    "Edit",
    "Event",
    "Notes",
    "Proposal",
    "Restore",
    "Revert",
    "Revision",
    "Snapshot",
    "Store",
    "ThreadState",
    "Turn",
    "Workspace",
    "Write",
]
