"""Running tests under each way to confine commands, with a made-up home folder."""

import fcntl
import os
import sys

import pytest

from backstay.capabilities.shell.sandbox import level_for
from tests.support.helpers import missing

CONFINED = ["bubblewrap", "landlock"]


def use(level, folder, monkeypatch):
    """Make this the best that the machine has. `old landlock` is that of Ubuntu 24.04."""
    if sys.platform != "linux":
        pytest.skip("commands are confined only on Linux")
    (home := folder / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    if level != "bubblewrap":
        (programs := folder / "programs").mkdir()
        (programs / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no permission' >&2; exit 1\n")
        (programs / "bwrap").chmod(0o755)
        monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    if version := {"old landlock": 4, "none": 1}.get(level):
        monkeypatch.setattr("py_landlock.get_abi_version", lambda: version)
    if level_for(str(folder / "project")) != level.removeprefix("old "):
        missing(f"this machine has no {level}")
    return home


def is_locked(path):
    """Whether a process is alive that `flock PATH` has started. Its id may be the sandbox's own."""
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
