"""What a turn, or a writer, changed in a workspace."""

from backstay.core.diffs import Mask, unified
from backstay.core.edits import EditRefused, apply_edit
from backstay.store import artifacts, events, threads
from backstay.store.database import Transaction
from backstay.workspace import lookup
from backstay.workspace.changes import Edit


def diffs(tx: Transaction, tenant: str, run_id: str, mask: Mask) -> list[tuple[str, str]]:
    """The path and diff of each unbroken series of versions that the run wrote."""
    return [
        (path, diff)
        for space, seq in threads.beginnings(tx, tenant, run_id)
        for path, old, new in _version_ranges(tx, space, run_id, after=seq)
        if (diff := _diff(tx, space, path, old, new, mask))
    ]


def own_ground(tx: Transaction, space: str, writer: str, edit: Edit) -> int | None:
    """The latest version, if `edit` would change only its base's or the writer's lines there."""
    path, base = edit.path, edit.base or 0

    def text(version: int) -> str:
        return lookup.text_of(lookup.visible(tx, space, path, version) or b"", path).text

    def lost(old: str, new: str) -> set[str]:
        return set(old.splitlines()) - set(new.splitlines())

    if not (own := artifacts.written_by(tx, space, path, writer, after=base)):
        return None
    known = lost(text(base), "").union(*(lost(text(v), text(v - 1)) for v in own))
    latest = lookup.revision(tx, space, path).version
    try:
        edited, _ = apply_edit(
            now := text(latest), edit.old, edit.new, replace_all=edit.replace_all
        )
    except EditRefused:
        return None
    return latest if lost(now, edited) <= known else None


def _diff(tx: Transaction, space: str, path: str, old: int, new: int, mask: Mask) -> str:
    before, after = (lookup.visible(tx, space, path, version) for version in (old, new))
    return unified(before, after, path, mask=mask)


def _version_ranges(
    tx: Transaction, space: str, run_id: str, after: int
) -> list[tuple[str, int, int]]:
    changes = (e.data for e in events.of_kind(tx, space, "artifact.", after=after))
    found: list[tuple[str, int, int]] = []
    for path, version in sorted((c["path"], c["version"]) for c in changes if c["run"] == run_id):
        follows = found and (found[-1][0], found[-1][2]) == (path, version - 1)
        found.append((path, found.pop()[1] if follows else version - 1, version))
    return found
