"""The one write path: check the policy, draft, merge, store and log."""

import time
from dataclasses import replace

from backstay.core import limits
from backstay.core.diffs import unified
from backstay.core.documents import merge_values, render
from backstay.core.merging import Clash, merge
from backstay.core.names import several
from backstay.core.rejections import InvalidDocument, PathTaken, ProposeOnly, VersionConflict
from backstay.store import artifacts, workspaces
from backstay.store.artifacts import Revision
from backstay.store.database import Transaction
from backstay.workspace import drafting, lookup
from backstay.workspace.changes import Change
from backstay.workspace.drafting import Draft
from backstay.workspace.scope import Scope
from backstay.workspace.typed import dump, parse, path_matcher


def apply(tx: Transaction, scope: Scope, change: Change) -> Revision:
    head = drafting.latest(tx, scope, change)
    kind = drafting.type_of(scope, change, head)
    if why := restriction(tx, scope, change.path, {kind, head.type if head else None}):
        raise ProposeOnly(
            f"{change.path} was not changed: {why} is propose-only. "
            "Propose the change instead, with a rationale, and a person will review it."
        )
    return land(tx, scope, drafting.draft(tx, scope, change, kind), head)


def restriction(tx: Transaction, scope: Scope, path: str, kinds: set[str | None]) -> str | None:
    """What keeps this actor from writing `path` directly."""
    for about, target in workspaces.policies(tx, scope.space) if scope.agent else []:
        if (
            (about == "type" and target in kinds)
            or (about == "thread" and target == scope.thread)
            or (about == "path" and path_matcher(target)(path))
        ):
            return f"the {about} {target}"
    return None


def land(
    tx: Transaction, scope: Scope, draft: Draft, head: Revision | None, proposal: int | None = None
) -> Revision:
    current = artifacts.content(tx, scope.space, draft.path, head.version) if head else b""
    data = reconcile(tx, scope, draft, head, current)
    merged = draft.data is not None and data != draft.data
    if head and (data, draft.kind, draft.data is None) == (current, head.type, head.archived):
        return replace(head, action="unchanged", merged=merged)
    action = (
        "created" if draft.action == "changed" and (not head or head.archived) else draft.action
    )
    version = head.version + 1 if head else 1
    facts = {"path": draft.path, "version": version, "base": draft.base, "size": len(data)}
    seq = scope.log(
        tx,
        f"artifact.{action}",
        {**facts, "type": draft.kind, "merged": merged, "proposal": proposal},
    )
    new = Revision(
        draft.path,
        version,
        action,
        scope.actor,
        len(data),
        draft.kind,
        merged,
        proposal,
        seq,
        time.time(),
    )
    artifacts.add(tx, scope.space, new, data, scope.thread)
    return new


def reconcile(
    tx: Transaction, scope: Scope, draft: Draft, head: Revision | None, current: bytes
) -> bytes:
    """The content that `draft` comes to on top of `head`, whose content is `current`."""
    if head is None or head.archived:
        if draft.data is None:
            return current
        if head and draft.base not in (None, head.version):
            raise _conflict(tx, scope, draft, head, "It is now archived.")
        if other := artifacts.in_the_way(tx, scope.space, draft.path):
            raise PathTaken(
                f"{draft.path} cannot be created, because {other.path} exists. "
                "A path cannot be both an artifact and a folder."
            )
        return draft.data
    if draft.base == head.version:
        return current if draft.data is None else draft.data
    if draft.base is None:
        raise _conflict(tx, scope, draft, head, "Your write names no version as its base.")
    base = artifacts.content(tx, scope.space, draft.path, draft.base)
    if draft.data is None:
        if base != current:
            raise _conflict(tx, scope, draft, head, "Archiving it would hide that change.")
        return current
    if head.type not in (None, draft.kind):
        raise _conflict(tx, scope, draft, head, f"It is now a {head.type} document.")
    try:
        data = _merged(scope, draft, base, draft.data, current)
    except Clash as clash:
        raise _conflict(tx, scope, draft, head, f"You both changed {clash}.") from None
    except InvalidDocument as invalid:
        raise _conflict(tx, scope, draft, head, f"With both changes, {invalid}\n") from None
    drafting.check_size(draft.path, data, draft.kind)
    return data


def _merged(scope: Scope, draft: Draft, base: bytes, ours: bytes, theirs: bytes) -> bytes:
    if draft.kind is None:
        return merge(base, ours, theirs)
    model, path = draft.model or scope.types.named(draft.kind, draft.path), draft.path
    value = merge_values(*(scope.types.current_form(model, d, path) for d in (base, ours, theirs)))
    return dump(parse(model, render(value), path), path)


def _conflict(
    tx: Transaction, scope: Scope, draft: Draft, head: Revision, why: str
) -> VersionConflict:
    space, path, base = scope.space, draft.path, draft.base
    actors = artifacts.actors_since(tx, space, path, base or 0)
    before, now = lookup.visible(tx, space, path, base or 0), lookup.visible(tx, space, path, None)
    diff = unified(before, now, path, limit=limits.CONFLICT_DIFF_CHARS, mask=scope.mask)
    who = several(actors)
    what = f"changed {path} after version {base}" if base else f"already wrote {path}"
    message = (
        f"{who} {what}, and it is at version {head.version}. {why} Your change was not made. "
        f"Read the latest version and make it from there. Their change:\n{diff}"
    )
    return VersionConflict(message, path, base, head.version, actors, diff)
