"""What a path in a folder holds, and how the change from one such entry to another is shown."""

import re
from typing import Literal, NamedTuple

from backstay.core.diffs import unified

Kind = Literal["file", "link", "folder", "other"]
Unkept = Literal["", "ignored", "git", "cache", "large", "excess", "unreadable", "special"]

WHY_UNKEPT: dict[Unkept, str] = {
    "ignored": "it is ignored, or holds installed packages",
    "git": "it is git's own",
    "cache": "it is a cache",
    "large": "it is too large",
    "excess": "it is past the limit on a folder's copies",
    "unreadable": "it cannot be read",
    "special": "it is not a regular file",
}

_NEEDS_QUOTES = re.compile(r'[\x00-\x1f\x7f"\\\udc80-\udcff]')


class FileEntry(NamedTuple):
    """A file, link or folder, as the log has it. None stands for a path that holds nothing."""

    kind: Kind
    mode: int | None = None
    """The permissions. Those of what a file tool is about to create are not known."""
    size: int = 0
    copy: str = ""
    """The digest of a file's content, or of a link's target."""
    unkept: Unkept = ""
    """Why there is no copy of it, or of what is in it."""
    identity: int = 0
    """For what has no copy, a number that a rename keeps and a change does not."""
    shown: str = ""
    """The digest of the content with its secrets masked, if it may be shown."""


def is_same(one: FileEntry | None, other: FileEntry | None) -> bool:
    if one is None or other is None:
        return one is other
    modes_agree = one.mode == other.mode or None in (one.mode, other.mode)
    is_alike = (one.kind, one.copy, one.identity) == (other.kind, other.copy, other.identity)
    return modes_agree and is_alike


def describe(
    path: str,
    old: FileEntry | None,
    new: FileEntry | None,
    texts: tuple[bytes | None, bytes | None],
) -> tuple[str, str]:
    """Git's extended header, if a patch needs one, and a diff or a sentence for a change.

    Args:
        texts: The content to show for each side, or None if there is none.
    """
    name, sides = quoted(path), [side for side in (old, new) if side]
    verb = "created" if old is None else "deleted" if new is None else "changed"
    modes = [side.mode for side in sides if side.mode is not None]
    mode = f"The mode of {name} changed from {modes[0]:o} to {modes[-1]:o}\n" if modes else ""
    if old and new and is_same(old._replace(mode=None), new):
        return _header(path, old, new) if old.copy else "", mode
    if unkept := next((side.unkept for side in sides if side.unkept), None):
        return "", f"{name} was {verb}. No copy was kept: {WHY_UNKEPT[unkept]}\n"
    if sides[0].kind == "folder":
        return "", f"The folder {name} was {verb}\n"
    if any(side and text is None for side, text in zip((old, new), texts, strict=True)):
        sizes = " to ".join(f"{side.size:,}" for side in sides)
        return "", f"{name} was {verb}: {sizes} bytes, not shown\n"
    if not any(side.size for side in sides):
        return _header(path, old, new), f"The empty file {name} was {verb}\n"
    diff = unified(*texts, name) or f"A hidden value in {name} changed\n"
    if not diff.startswith("--- "):
        return "", diff
    source = quoted(f"a/{path}") if old else "/dev/null"
    target = quoted(f"b/{path}") if new else "/dev/null"
    return _header(path, old, new), f"--- {source}\n+++ {target}\n" + diff.split("\n", 2)[2]


def describe_rename(
    source: str, path: str, old: FileEntry, new: FileEntry, texts: tuple[bytes | None, bytes | None]
) -> tuple[str, str]:
    """Like `describe`, for a file that was renamed from `source`."""
    names = f"rename from {quoted(source)}\nrename to {quoted(path)}\n"
    header = _title(source, path) + _modes(old, new) + names
    if is_same(old, new):
        return header, f"{quoted(path)} was renamed from {quoted(source)}\n"
    was, now = (f"--- {quoted(f'a/{each}')}\n" for each in (source, path))
    return header, describe(path, old, new, texts)[1].replace(now, was, 1)


def quoted(path: str) -> str:
    """A path as git writes it: in quotes, if it has characters that would break a line."""
    if not _NEEDS_QUOTES.search(path):
        return path
    return '"' + _NEEDS_QUOTES.sub(lambda found: f"\\{ord(found[0]) & 0xFF:03o}", path) + '"'


def _header(path: str, old: FileEntry | None, new: FileEntry | None) -> str:
    """What a plain diff cannot say: a link, a changed mode, or an empty or executable file."""
    if old and new:
        modes = _modes(old, new)
        return _title(path, path) + modes if modes or old.kind != "file" else ""
    [side] = filter(None, (old, new))
    if side.size and side.kind == "file" and not (side.mode or 0) & 0o100:
        return ""
    return f"{_title(path, path)}{'new' if new else 'deleted'} file mode {_git_mode(side)}\n"


def _modes(old: FileEntry, new: FileEntry) -> str:
    has_changed = not is_same(old._replace(copy=new.copy), new)
    return f"old mode {_git_mode(old)}\nnew mode {_git_mode(new)}\n" * has_changed


def _title(old: str, new: str) -> str:
    return f"diff --git {quoted(f'a/{old}')} {quoted(f'b/{new}')}\n"


def _git_mode(entry: FileEntry) -> str:
    if entry.kind == "link":
        return "120000"
    return f"100{(0o644 if entry.mode is None else entry.mode) & 0o777:03o}"
