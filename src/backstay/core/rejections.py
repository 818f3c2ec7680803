"""Errors that refuse a call. Nothing has changed, and the message can be shown to a model."""

from collections.abc import Sequence

from backstay.core.errors import BackstayError


class Rejected(BackstayError):
    code = "rejected"


class InvalidInput(Rejected, ValueError):
    """A path, name, version or content that no workspace takes."""

    code = "invalid_input"


class NotFound(Rejected, LookupError):
    code = "not_found"


class PathTaken(Rejected):
    """The path would be both an artifact and a folder."""

    code = "path_taken"


class VersionConflict(Rejected):
    """A change clashes with what `actors` did to `path` between versions `base` and `current`."""

    code = "version_conflict"

    def __init__(
        self,
        message: str,
        path: str = "",
        base: int | None = None,
        current: int = 0,
        actors: Sequence[str] = (),
        diff: str = "",
    ) -> None:
        super().__init__(message)
        self.path, self.base, self.current = path, base, current
        self.actors, self.diff = list(actors), diff


class EditFailed(Rejected):
    """The edit does not name exactly one place."""

    code = "edit_failed"


class NotText(Rejected):
    code = "not_text"


class InvalidDocument(Rejected, ValueError):
    code = "invalid_document"


class UnknownType(Rejected):
    """The handle was not given the type that it needs to validate a document."""

    code = "unknown_type"


class ProposeOnly(Rejected):
    code = "propose_only"


class NotAllowed(Rejected):
    """This actor may not make the call, or may not make it now."""

    code = "not_allowed"


class ProposalClosed(Rejected):
    code = "already_decided"


class ThreadBusy(Rejected):
    """Another live run holds the thread."""

    code = "thread_busy"


class ThreadMovedOn(Rejected):
    """An unfinished run cannot go on, because a later one has added to the thread's history."""

    code = "thread_moved_on"
