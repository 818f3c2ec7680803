"""The one write path: check the policy, draft, merge, store and log."""

import time
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap

from backstay.core import limits, notebooks
from backstay.core.diffs import unified
from backstay.core.documents import merge_values, render, repeated_field
from backstay.core.edits import EditRefused, apply_edit
from backstay.core.merging import Clash, merge
from backstay.core.names import check_name, check_path, several, utf8
from backstay.core.rejections import (
    EditFailed,
    InvalidDocument,
    InvalidInput,
    PathTaken,
    ProposeOnly,
    VersionConflict,
)
from backstay.core.text import Unencodable, one_line, text_in
from backstay.store import artifacts, workspaces
from backstay.store.artifacts import Action, Revision
from backstay.store.database import Transaction
from backstay.workspace import lookup
from backstay.workspace.changes import (
    Archive,
    Change,
    Content,
    Edit,
    Restore,
    Revert,
    ShownEdit,
    Write,
)
from backstay.workspace.scope import Scope
from backstay.workspace.slow_work import Job
from backstay.workspace.typed import Artifact, dump, parse, path_matcher


@dataclass(frozen=True)
class Draft:
    """The validated content that a change asks for, before any merge."""

    path: str
    base: int | None
    data: bytes | None
    """None archives the artifact."""
    kind: str | None
    model: type[Artifact] | None = None
    action: Action = "changed"


def type_of(scope: Scope, change: Change, head: Revision | None) -> str | None:
    """The artifact's type after `change`. Only an archived artifact can get another."""
    held = (head and head.type) or scope.types.name_at(change.path)
    if not (isinstance(change, Write) and isinstance(change.content, Artifact)):
        return held
    given = check_name(change.content.artifact_type, "name of a type")
    required = scope.types.name_at(change.path) if head and head.archived else held
    if required not in (None, given):
        raise InvalidDocument(f"{change.path} is a {required} document, not a {given}.")
    return given


def latest(tx: Transaction, scope: Scope, change: Change) -> Revision | None:
    if not isinstance(change, Change):
        raise InvalidInput(f"A change is a Write, Edit, Revert, Archive or Restore: {change!r:.80}")
    return artifacts.find(tx, scope.space, check_path(change.path))


def size_of(tx: Transaction, scope: Scope, change: Change, head: Revision | None) -> int:
    """About how many bytes a change has to work through."""
    size = head.size if head else 0
    match change:
        case Write(content=str() | bytes() as given) | Edit(new=str() as given):
            return size + len(given)
        case Revert():
            return size + lookup.revision(tx, scope.space, change.path, change.to).size
    return size


def make_draft(tx: Transaction, scope: Scope, change: Change, kind: str | None) -> Draft:
    space, path = scope.space, change.path
    if isinstance(change, Restore):
        head = lookup.revision(tx, space, path)
        kept = artifacts.content(tx, space, path, head.version)
        return Draft(path, head.version, kept, head.type, action="restored")
    base = None if change.base is None else lookup.revision(tx, space, path, change.base).version
    if isinstance(change, Write):
        return validated(scope, path, base, change.content, kind)
    base = base or lookup.live(tx, space, path).version
    if isinstance(change, Archive):
        return Draft(path, base, None, lookup.revision(tx, space, path).type, action="archived")
    if isinstance(change, Revert):
        data = artifacts.content(
            tx, space, path, lookup.revision(tx, space, path, change.to).version
        )
        return validated(scope, path, base, data, kind, stored=True, action="reverted")
    data = _edited(artifacts.content(tx, space, path, base), change)
    return validated(scope, path, base, data, kind, stored=True)


def validated(
    scope: Scope,
    path: str,
    base: int | None,
    content: Content,
    kind: str | None,
    *,
    stored: bool = False,
    action: Action = "changed",
) -> Draft:
    """Validate content as a draft. `stored` content is from the store, and may be upgraded."""
    model: type[Artifact] | None = None
    if isinstance(content, Artifact):
        model = type(content)
        data = dump(content, path)
    elif isinstance(content, str | bytes):
        data = utf8(content, "content") if isinstance(content, str) else content
    else:
        given = type(content).__name__
        raise InvalidInput(f"Content is text, bytes or an Artifact, not {given}.")
    _check_size(path, data, kind)
    if kind and (model is None or kind in scope.types):
        if model is None and (name := repeated_field((text_in(data) or "").lstrip("\ufeff"))):
            raise InvalidDocument(f"{path} has the field {one_line(name, 200)} twice. Keep one.")
        model = scope.types.named(kind, path)
        data = dump((scope.types.load if stored else parse)(model, data, path), path)
    return Draft(path, base, data, kind, model, action)


def _check_size(path: str, data: bytes, kind: str | None) -> None:
    most = limits.DOCUMENT_BYTES if kind else limits.ARTIFACT_BYTES
    if len(data) > most:
        raise InvalidInput(f"{path} would be {len(data):,} bytes, and the limit is {most:,}.")


def _edited(data: bytes, edit: Edit) -> bytes:
    file = lookup.text_of(data, edit.path)
    try:
        replace = partial(apply_edit, replace_all=edit.replace_all)
        if isinstance(edit, ShownEdit):
            replace = partial(notebooks.edited, edit.path, edit=replace)
        text, _ = replace(file.text, edit.old, edit.new)
        return file.edited(text)
    except EditRefused as error:
        raise EditFailed(f"{edit.path} was not changed: {error}") from None
    except Unencodable as error:
        raise EditFailed(f"{edit.path} {error}") from None


@dataclass(frozen=True)
class Plan:
    """The revision that a draft makes on top of one head. Planning is the slow part of a write."""

    action: Action
    base: int | None
    kind: str | None
    merged: bool
    size: int
    delta: bytes


def commit(tx: Transaction, scope: Scope, changes: list[Change]) -> list[Revision]:
    def job(number: int, head: Revision | None) -> tuple[Hashable, Job[Plan]]:
        change = changes[number]

        def work(tx: Transaction) -> Plan:
            draft = make_draft(tx, scope, change, type_of(scope, change, head))
            return plan(tx, scope, draft, head)

        return (number, head), work

    heads = [latest(tx, scope, change) for change in changes]
    size = sum(size_of(tx, scope, *each) for each in zip(changes, heads, strict=True))
    scope.slow.require(dict(starmap(job, enumerate(heads))), size)
    made: list[Revision] = []
    written: dict[str, Revision] = {}
    for number, change in enumerate(changes):
        head = written.get(change.path, heads[number])
        _check_policy(tx, scope, change, head)
        planned = scope.slow.result(tx, *job(number, head))
        made.append(add_revision(tx, scope, change.path, planned, head))
        if planned.action != "unchanged":
            written[change.path] = made[-1]
    return made


def _check_policy(tx: Transaction, scope: Scope, change: Change, head: Revision | None) -> None:
    kinds = {type_of(scope, change, head), head.type if head else None}
    if why := _restriction(tx, scope, change.path, kinds):
        raise ProposeOnly(
            f"{change.path} was not changed: {why} is propose-only. "
            "Propose the change instead, with a rationale, and a person will review it."
        )


def _restriction(tx: Transaction, scope: Scope, path: str, kinds: set[str | None]) -> str | None:
    """The policy that keeps this actor from writing `path` directly, in words, or None."""
    for about, target in workspaces.policies(tx, scope.space) if scope.agent else []:
        if (
            (about == "type" and target in kinds)
            or (about == "thread" and target == scope.thread)
            or (about == "path" and path_matcher(target)(path))
        ):
            return f"the {about} {target}"
    return None


def plan(tx: Transaction, scope: Scope, draft: Draft, head: Revision | None) -> Plan:
    current = artifacts.content(tx, scope.space, draft.path, head.version) if head else b""
    data = reconcile(tx, scope, draft, head, current)
    merged = draft.data is not None and data != draft.data
    if head and (data, draft.kind, draft.data is None) == (current, head.type, head.archived):
        return Plan("unchanged", draft.base, draft.kind, merged, len(data), b"")
    del current  # it may be large, and another version is about to be loaded
    action = (
        "created" if draft.action == "changed" and (not head or head.archived) else draft.action
    )
    delta = artifacts.delta_of(tx, scope.space, draft.path, head.version + 1 if head else 1, data)
    return Plan(action, draft.base, draft.kind, merged, len(data), delta)


def add_revision(
    tx: Transaction,
    scope: Scope,
    path: str,
    plan: Plan,
    head: Revision | None,
    proposal: int | None = None,
) -> Revision:
    if head and plan.action == "unchanged":
        return replace(head, action="unchanged", merged=plan.merged)
    check_path_free(tx, scope, path, head)
    version = head.version + 1 if head else 1
    facts = {"path": path, "version": version, "base": plan.base, "size": plan.size}
    seq = scope.log(
        tx,
        f"artifact.{plan.action}",
        {**facts, "type": plan.kind, "merged": plan.merged, "proposal": proposal},
    )
    new = Revision(
        path,
        version,
        plan.action,
        scope.actor,
        plan.size,
        plan.kind,
        plan.merged,
        proposal,
        seq,
        time.time(),
    )
    artifacts.add(tx, scope.space, new, plan.delta, scope.thread)
    return new


def check_path_free(tx: Transaction, scope: Scope, path: str, head: Revision | None) -> None:
    if (head is None or head.archived) and (
        other := artifacts.path_conflict(tx, scope.space, path)
    ):
        raise PathTaken(
            f"{path} cannot be created, because {other.path} exists. "
            "A path cannot be both an artifact and a folder."
        )


def reconcile(
    tx: Transaction, scope: Scope, draft: Draft, head: Revision | None, current: bytes
) -> bytes:
    """Merge `draft` onto `head`, whose content is `current`. Raises `VersionConflict`."""
    if head is None or head.archived:
        if draft.data is None:
            return current
        if head and draft.base not in (None, head.version):
            raise _conflict(tx, scope, draft, head, "It is now archived.")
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
    _check_size(draft.path, data, draft.kind)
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
