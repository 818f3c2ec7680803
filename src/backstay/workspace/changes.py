"""What can be done to an artifact. `base` is the version that the change was made from."""

from dataclasses import KW_ONLY, dataclass

from backstay.workspace.typed import Artifact

Content = str | bytes | Artifact


@dataclass(frozen=True)
class Write:
    """Set the content. With no `base` this creates the artifact, and conflicts if it exists."""

    path: str
    content: Content
    _: KW_ONLY
    base: int | None = None


@dataclass(frozen=True)
class Edit:
    """Replace a passage of version `base`, or of the latest."""

    path: str
    old: str
    new: str
    _: KW_ONLY
    replace_all: bool = False
    base: int | None = None


class ShownEdit(Edit):
    """An edit of the text that a model's `read` shows, which for a notebook is its cells."""


@dataclass(frozen=True)
class Revert:
    """Write the content of version `to` again. What changed after `base` is kept."""

    path: str
    _: KW_ONLY
    to: int
    base: int | None = None


@dataclass(frozen=True)
class Archive:
    """Take the artifact out of sight, unless it changed after `base`. Its history stays."""

    path: str
    _: KW_ONLY
    base: int | None = None


@dataclass(frozen=True)
class Restore:
    path: str


Change = Write | Edit | Revert | Archive | Restore
