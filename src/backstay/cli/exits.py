"""The command's exit codes, and its usage error."""

import signal

DONE, FAILED, USAGE, WAITING, STOPPED, UNVERIFIED = range(6)


class UsageError(ValueError):
    """The command was given something that it cannot work with."""


def by_signal(number: int = signal.SIGINT) -> int:
    return 128 + number
