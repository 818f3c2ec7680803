"""From a change to the validated content that its author wants, before any merge."""

from dataclasses import dataclass
from functools import partial

from backstay.core import limits, notebooks
from backstay.core.edits import EditRefused, apply_edit
from backstay.core.names import check_name, check_path, utf8
from backstay.core.rejections import EditFailed, InvalidDocument, InvalidInput
from backstay.core.text import Unencodable
from backstay.store import artifacts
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
from backstay.workspace.typed import Artifact, dump, parse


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


def draft(tx: Transaction, scope: Scope, change: Change, kind: str | None) -> Draft:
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
    check_size(path, data, kind)
    if kind and (model is None or kind in scope.types):
        model = scope.types.named(kind, path)
        data = dump((scope.types.load if stored else parse)(model, data, path), path)
    return Draft(path, base, data, kind, model, action)


def check_size(path: str, data: bytes, kind: str | None) -> None:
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
