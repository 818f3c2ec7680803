"""The command on a terminal."""

import os
import pty
from contextlib import contextmanager, suppress

from tests.support.helpers import python


@contextmanager
def terminal(*arguments, env=None):
    """The process, and a function that returns the screen up to some text, or else to the end."""
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with python(
        "-m", "backstay", *arguments, env={**(env or {}), "TERM": "xterm"}, **streams
    ) as process:
        os.close(theirs)

        def at(text, typed=""):
            screen = b""
            if text is None:
                with suppress(OSError):
                    while chunk := os.read(ours, 65536):
                        screen += chunk
                return screen.decode()
            while not screen.endswith(text.encode()):
                screen += os.read(ours, 1)
            os.write(ours, typed.encode())
            return screen.decode()

        try:
            yield process, at
        finally:
            process.kill()
    os.close(ours)


def on_terminal(*arguments, env):
    with terminal(*arguments, env=env) as (process, at):
        screen = at(None)
        return process.wait(), screen
