"""Finding a revision that a caller has named, or saying why there is none."""

from backstay.core.names import check_number, check_path
from backstay.core.rejections import NotFound, NotText
from backstay.core.text import TextFile, as_text
from backstay.store import artifacts
from backstay.store.artifacts import Revision
from backstay.store.database import Transaction


def revision(tx: Transaction, space: str, path: str, version: int | None = None) -> Revision:
    """That version, or the latest, archived or not."""
    check_path(path)
    if version is not None:
        check_number(version, "version")
    if found := artifacts.find(tx, space, path, version):
        return found
    if head := artifacts.find(tx, space, path):
        raise NotFound(f"{path} has no version {version}. Its latest is {head.version}.")
    raise NotFound(f"There is no artifact {path}.")


def live(tx: Transaction, space: str, path: str) -> Revision:
    head = revision(tx, space, path)
    if head.archived:
        raise NotFound(f"{path} was archived by {head.actor} in version {head.version}.")
    return head


def visible(tx: Transaction, space: str, path: str, version: int | None) -> bytes | None:
    """The content, or None where there was no artifact: at version 0, or while archived."""
    if version == 0 or (found := revision(tx, space, path, version)).archived:
        return None
    return artifacts.content(tx, space, path, found.version)


def text_of(data: bytes, path: str) -> TextFile:
    if (file := as_text(data)) is None:
        raise NotText(f"{path} holds {len(data):,} bytes of binary data, not text.")
    return file
