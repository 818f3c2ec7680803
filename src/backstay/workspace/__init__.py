"""Shared workspaces: versioned artifacts that people, agents and scripts all write one way.

A call on the `handle` becomes one transaction in its `scope`. One of the `changes` goes through
`writing`, or waits in `reviews`. The other modules serve runs and their folders on disk:

    Logging changes    recording, scanning, disk
    Undo and review    folders, restoring, worktrees
    Forks and steps    forking, fork_folders, looking_back
    Rules for paths    repositories, git_files, ignores, config_files
"""

from typing import TYPE_CHECKING

from backstay.core.lazy import lazy_names

if TYPE_CHECKING:
    from backstay.store.artifacts import Revision
    from backstay.store.events import Event
    from backstay.store.notes import Changed, Notes
    from backstay.store.proposals import Proposal
    from backstay.store.threads import ThreadState
    from backstay.workspace.changes import Archive, Change, Edit, Restore, Revert, Write
    from backstay.workspace.handle import Snapshot, Workspace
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

_MODULES = {
    "store.artifacts": "Revision",
    "store.events": "Event",
    "store.notes": "Changed Notes",
    "store.proposals": "Proposal",
    "store.threads": "ThreadState",
    "workspace.changes": "Archive Change Edit Restore Revert Write",
    "workspace.handle": "Snapshot Workspace",
    "workspace.store": "Store",
    "workspace.turns": "Turn",
    "workspace.typed": "Artifact",
}

if not TYPE_CHECKING:
    # These load pydantic. The command needs only the modules for folders, and must start fast.
    __getattr__ = lazy_names(__name__, _MODULES)
