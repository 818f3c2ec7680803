"""Notices that tell the model what others have changed or said in the workspace."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from pydantic_ai import framing

from backstay.core import limits
from backstay.core.diffs import Mask, unified
from backstay.core.names import several
from backstay.core.text import one_line
from backstay.store import notes, threads, views
from backstay.store.database import Transaction
from backstay.store.events import Event
from backstay.store.notes import Changed
from backstay.workspace import lookup

_NOTE = framing.register_tag("workspace_note")
_MESSAGE = framing.register_tag("thread_message")
_LEAST_DIFF_CHARS = 200


class ChangeNotice(TypedDict):
    """A note on changes, and people's messages, up to the log position `until`."""

    until: int
    note: str
    messages: list[str]


class Recipient(NamedTuple):
    """The agent and the thread that a notice is for."""

    space: str
    thread: str
    actor: str
    reader: str
    mask: Mask


def gather(tx: Transaction, to: Recipient, after: int, since: int) -> ChangeNotice:
    """The notice of events after `after`. Changes up to `since` are left out."""
    space, thread, actor, reader, _ = to
    focus, known = threads.focus(tx, space, thread), views.followed(tx, space, reader)
    paths = focus.union(known)
    found = notes.gather(tx, space, thread, paths, after=after, until=None, exclude=actor)
    changes = found.changes
    if after < since:
        later = notes.gather(
            tx, space, thread, paths, after=since, until=found.until, exclude=actor
        )
        changes = later.changes
    changes = [c for c in changes if c.path in focus or c.last > known[c.path]]
    room = limits.NOTE_DIFF_CHARS // (len(changes) or 1)
    lines = [
        *map(_decision, found.decisions[: limits.NOTE_ITEMS]),
        *_rest(found.decisions, "of your proposals were decided"),
        *(_change(tx, to, change, room) for change in changes[: limits.NOTE_ITEMS]),
        *_rest(changes, "artifacts were changed. Read them before you rely on them"),
    ]
    return ChangeNotice(
        until=found.until,
        note=framing.wrap(_NOTE, "\n".join(lines)) if lines else "",
        messages=[
            framing.wrap(_MESSAGE, said["text"], by=said["actor"], viewing=said.get("viewing"))
            for said in (event.data for event in found.messages)
        ],
    )


def _change(tx: Transaction, to: Recipient, change: Changed, room: int) -> str:
    who, path = several(change.actors), change.path
    if change.archived:
        return f"{who} archived {path}."
    times = f" {change.count:,} times" * (change.count > 1)
    verb = "created" if change.last == 1 else "changed"
    told = f"{who} {verb} {path}{times}, to version {change.last}"
    if room < _LEAST_DIFF_CHARS:
        return f"{told}."
    before, after = (lookup.visible(tx, to.space, path, v) for v in (change.first - 1, change.last))
    diff = unified(before, after, path, limit=room, mask=to.mask).rstrip("\n")
    return f"{told}:\n{diff}" if diff else f"{told}, which left it as it was."


def _decision(event: Event) -> str:
    data, verb = event.data, event.kind.removeprefix("proposal.").replace("withdrawn", "withdrew")
    told = f"{data['actor']} {verb} your proposal {data['proposal']} for {data['path']}"
    if data["reason"]:
        return f"{told}: {one_line(data['reason'], limits.NOTE_DIFF_CHARS // 3)}"
    return f"{told}, with changes." if data["amended"] else f"{told}."


def _rest(items: Sequence[object], what: str) -> list[str]:
    more = len(items) - limits.NOTE_ITEMS
    return [f"{more:,} more {what}."] if more > 0 else []
