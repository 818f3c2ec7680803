"""The command's exit codes, and its usage error."""

import signal

DONE, FAILED, USAGE, WAITING, STOPPED, UNVERIFIED = range(6)


class UsageError(ValueError):
    """The command was given something that it cannot work with."""


def of_status(status: str) -> int:
    codes = {"done": DONE, "waiting": WAITING, "stopped": STOPPED, "unverified": UNVERIFIED}
    return codes.get(status, FAILED)


def by_signal(number: int = signal.SIGINT) -> int:
    return 128 + number
