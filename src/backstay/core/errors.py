"""Every error that Backstay raises on purpose. `code` is stable; the message is for people."""

from typing import ClassVar


class BackstayError(Exception):
    code: ClassVar[str] = "error"


class StoreError(BackstayError):
    """The store cannot be opened, read or written."""

    code = "store"


class InvalidName(BackstayError, ValueError):
    code = "invalid_name"


class UnknownRun(BackstayError, LookupError):
    code = "unknown_run"


class RunBusy(BackstayError):
    """Another live process is driving this run."""

    code = "run_busy"


class RunDeposed(BackstayError):
    """Another process took the run over while this one was silent."""

    code = "run_deposed"


class RunMismatch(BackstayError, ValueError):
    """The run id belongs to a run that began differently."""

    code = "run_mismatch"


class NotReplayable(BackstayError, ValueError):
    """Something in the agent could not be recorded and replayed faithfully."""

    code = "not_replayable"


class RunStopped(BackstayError):
    """A safeguard ended the run. It can go on once the cause is dealt with."""

    code = "run_stopped"
