"""Shared workspaces: versioned artifacts that people, agents and scripts all write one way.

A call on the `handle` becomes one transaction in its `scope`. One of the `changes` goes through
`writing`, or waits in `reviews`. `folders` and `disk` record and undo a run's changes
to files on disk. `repositories`, `git_files` and `ignores` read git's settings and ignore rules.
"""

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
