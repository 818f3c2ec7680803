"""The interface that bubblewrap and Landlock share."""

import os
import subprocess
from collections.abc import Collection, Sequence
from typing import IO

from backstay.capabilities.shell.layout import Layout

# By number: chown, dac_override and fowner. With these, root can work in another user's folder.
ROOT_KEEPS = {0: "CAP_CHOWN", 1: "CAP_DAC_OVERRIDE", 3: "CAP_FOWNER"}


class Confinement:
    """Starts one process under a layout. This base class confines nothing."""

    read_only: Collection[str] = ()
    """The paths in writable folders that the process cannot change."""

    def start(
        self, arguments: Sequence[str], stdin: IO[bytes], descriptors: Sequence[int]
    ) -> subprocess.Popen[bytes]:
        # Commands can read the environment of this process, so it gets only what Python needs.
        env = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        return subprocess.Popen(
            arguments,
            stdin=stdin,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=descriptors,
            env=env,
            cwd="/",
            start_new_session=True,
        )

    def holds(self, layout: Layout) -> bool:
        """Whether it still protects all that `layout` does. If not, it is replaced at once."""
        return True

    def is_current(self, layout: Layout) -> bool:
        """Whether a new one would be the same. If not, it is replaced once it has no jobs."""
        return True
