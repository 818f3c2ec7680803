"""Starting, watching and killing `bank_server.py`."""

import os
import socket
import sys

from tests.support.helpers import ROOT, python, wait_until

SERVER = ROOT / "tests" / "support" / "bank_server.py"


class Bank:
    def __init__(self, folder):
        self.folder, self.process = folder, None
        self.stdio = {"command": sys.executable, "args": [str(SERVER), str(folder)]}
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]

    def serve(self, transport="http"):
        self.stop()
        self.process = python(SERVER, self.folder, transport, self.port, fresh=True)
        wait_until(self._listens)
        return f"http://127.0.0.1:{self.port}/{'sse' if transport == 'sse' else 'mcp'}"

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.process = None

    def log(self):
        return (self.folder / "log").read_text().split()

    def die_in(self, tool):
        (self.folder / f"die-in-{tool}").touch()

    @property
    def pid(self):
        return int((self.folder / "pid").read_text())

    def is_running(self):
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return False
        return True

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
