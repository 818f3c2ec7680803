"""Real Python processes that start at once, forked from one that has loaded `warm.py`.

That one has seen no store, key or setting of any test. Linux only.
"""

import atexit
import ctypes
import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import types
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
OPTIONS = {"cwd", "stdin", "stdout", "stderr", "text", "encoding", "errors", "bufsize"}

_SET_CHILD_SUBREAPER = 36
_lock = threading.Lock()


class Forked(subprocess.Popen):
    """A `Popen` of `python -m`, `python -c` or a script, with the options in `OPTIONS`."""

    def _execute_child(self, args, _program, _before, _close, _keep, cwd, env, *rest):
        pipes = rest[3:9]
        given = pipes[0], pipes[3], pipes[5]
        streams = [own if fd == -1 else fd for own, fd in enumerate(given)]
        order = json.dumps([args[1:], str(cwd or os.getcwd()), env], default=str).encode()
        with _lock:
            server = _server()
            # The server's child forks again and exits. We adopt the orphan, and can wait for it.
            _adopt_orphans(True)
            try:
                socket.send_fds(server, [order], streams)
                self.pid = int(server.recv(32))
            finally:
                _adopt_orphans(False)
        self._child_created = True
        self._close_pipe_fds(*pipes)


def _adopt_orphans(on):
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, int(on), 0, 0, 0)


@cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    env = {name: value for name, value in os.environ.items() if not name.startswith("BACKSTAY_")}
    env["PYTHONPATH"] = f"{ROOT}/src:{ROOT}"
    with theirs:
        server = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs, env=env, cwd=ROOT)
    atexit.register(lambda: (ours.close(), server.wait()))
    return ours


def _await_order():
    """Returns in each new process. The server itself ends when the tests do."""
    with socket.socket(fileno=os.dup(0)) as tests:
        while True:
            order, streams, _, _ = socket.recv_fds(tests, 1 << 20, 3)
            if not order:
                os._exit(0)
            reader, writer = os.pipe()
            if not (parent := os.fork()):
                if pid := os.fork():
                    os.write(writer, b"%d" % pid)
                    os._exit(0)
                break
            os.waitpid(parent, 0)
            tests.send(os.read(reader, 32))
            for fd in (reader, writer, *streams):
                os.close(fd)
    for own, fd in enumerate(streams):
        os.dup2(fd, own)
    for fd in (reader, writer, *streams):
        os.close(fd)
    return json.loads(order)


def _become(arguments, cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for fd, name in enumerate(["stdin", "stdout", "stderr"]):
        lines = 1 if fd == 2 or os.isatty(fd) else -1
        errors = getattr(sys, name).errors
        stream = open(fd, "w" if fd else "r", lines, errors=errors, closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    how, *rest = arguments
    first = {"-c": "", "-m": cwd}.get(how, os.path.dirname(os.path.abspath(how)))
    sys.path[:0] = [first, *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
    sys.argv = [how, *rest[how in ("-c", "-m") :]]
    if how == "-c":
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    elif how == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(how, run_name="__main__")


def _exit_quickly(outcome):
    """After all other exit handlers. Taking the libraries apart would take half a second."""
    if outcome:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(outcome[0])


if __name__ == "__main__":
    outcome = []
    atexit.register(_exit_quickly, outcome)
    gc.disable()
    from tests.support import warm

    warm.rehearse()
    tempfile.tempdir = None  # each process finds its own
    gc.collect()
    gc.freeze()
    gc.enable()
    try:
        _become(*_await_order())
    except SystemExit as end:
        if isinstance(end.code, int | None):
            outcome.append(end.code or 0)
        raise
    outcome.append(0)
