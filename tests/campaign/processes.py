"""A worker as the campaign sees it."""

import multiprocessing
import os
import signal
from contextlib import suppress
from pathlib import Path

from tests.campaign import worker
from tests.support.helpers import wait_until

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["pytest", "tests.campaign.warm"])


class Attempt:
    def __init__(self, orders):
        self.pipe, theirs = forks.Pipe()
        self._process = forks.Process(target=worker.main, args=(orders, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self.has_begun = self.is_over = False
        self.ending, self.detail = "killed", ""
        self.may_end = {"done", "RunPaused", "BudgetExceeded"}
        """To which each fault adds the errors that it may cause."""

    def receive(self):
        """The next message that is not about the process itself, if that is what comes."""
        try:
            kind, *content = self.pipe.recv()
        except (EOFError, OSError):
            self.close()
            return None
        if kind == "began":
            self.has_begun = True
        elif kind == "ended":
            self.ending, self.detail = content
        else:
            return kind, *content
        return None

    def answer(self, order=None):
        with suppress(OSError):
            self.pipe.send(order)

    def kill(self):
        self._process.kill()

    def freeze(self):
        self._signal(signal.SIGSTOP)
        wait_until(self._stands_still)

    def thaw(self):
        self._signal(signal.SIGCONT)

    def close(self):
        self.kill()
        self._process.join()
        self.pipe.close()
        self.is_over = True

    def _signal(self, number):
        if self._process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    def _stands_still(self):
        try:
            threads = Path(f"/proc/{self._process.pid}/task").iterdir()
            return all((t / "stat").read_text().rpartition(") ")[2][0] in "TZ" for t in threads)
        except OSError:
            return not self._process.is_alive()
