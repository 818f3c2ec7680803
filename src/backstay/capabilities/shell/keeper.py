"""The process that starts a run's commands inside their sandbox, and ends all that they start.

It is run as a script, and so imports only the standard library. For each command it is sent a
socket, and forks a supervisor. That reads the command, answers with the result, and stays for as
long as the command has a background job. When a socket closes, as it also does if the agent is
killed, all that belongs to it is killed.
"""

import ctypes
import errno
import json
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Container
from contextlib import suppress

_SET_NAME, _SET_CHILD_SUBREAPER = 15, 36
_SETTLE_SECONDS = 0.1  # what outlives the shell by more than this is a job


class Supervisor:
    """Runs one command, and watches all the processes that descend from it."""

    def __init__(self, channel: socket.socket) -> None:
        self.channel = channel
        self.command = json.loads(channel.makefile("rb").readline())
        self.stdout, self.stderr = bytearray(), bytearray()
        self.pipes: dict[int, bytearray] = {}
        self.pid = 0
        self.code: int | None = None
        self.is_stopped = False
        self.wakeup, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        adopt_orphans()

    def run(self) -> None:
        try:
            self.start()
        except OSError as error:
            return self.answer(errno=error.errno)
        while self.code is None and self.may_go_on():
            self.read(None)
        settled = time.monotonic() + _SETTLE_SECONDS
        while self.may_go_on() and (self.is_alive() or self.pipes) and time.monotonic() < settled:
            self.read(_SETTLE_SECONDS / 4)
        self.read(0)
        if self.may_go_on() and self.is_alive():
            return self.follow_job()
        code = self.code
        self.kill()
        return self.answer(code=code, is_flood=self.is_flood())

    def start(self) -> None:
        arguments, env = self.command["arguments"], self.command["env"]
        os.chdir(self.command["folder"])
        os.environ["PATH"] = env.get("PATH", os.defpath)
        (out, out_end), (err, err_end) = os.pipe(), os.pipe()
        self.pipes = {out: self.stdout, err: self.stderr}
        streams = enumerate([os.open(os.devnull, os.O_RDONLY), out_end, err_end])
        try:
            self.pid = os.posix_spawnp(
                arguments[0],
                arguments,
                env,
                file_actions=[(os.POSIX_SPAWN_DUP2, given, number) for number, given in streams],
                setsid=True,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
            )
        except (FileNotFoundError, PermissionError) as error:  # a shell would report these so
            self.code = 127 if error.errno == errno.ENOENT else 126
            self.stderr += os.fsencode(f"{arguments[0]}: {error.strerror}\n")
        os.close(out_end)
        os.close(err_end)

    def follow_job(self) -> None:
        """Answer, and then copy the job's output to its log until it ends."""
        with suppress(OSError):
            os.unlink(self.command["log"])
        with open(self.command["log"], "xb", buffering=0) as log:
            log.write(self.stdout + self.stderr)
            self.answer(code=self.code, has_job=True)
            is_alive = True
            while is_alive and not self.is_stopped:
                self.stdout.clear()
                self.stderr.clear()
                is_alive = self.is_alive()
                self.read(1 if is_alive else 0)
                with suppress(OSError):  # a full disk must not end a server
                    if log.tell() > self.command["limit"]:
                        log.truncate(log.seek(0))
                    log.write(self.stdout + self.stderr)
            log.write(b"[The job has ended]\n")

    def read(self, seconds: float | None) -> None:
        """Wait for output, for a process to end, or for the agent to hang up."""
        watched = [self.channel.fileno(), self.wakeup, *self.pipes]
        for ready in select.select(watched, [], [], seconds)[0]:
            data = os.read(ready, 2**20)
            if ready == self.wakeup:
                self.is_alive()
            elif ready not in self.pipes:
                self.is_stopped = True
            elif data:
                self.pipes[ready] += data
            else:
                del self.pipes[ready]

    def is_flood(self) -> bool:
        return bool(len(self.stdout) + len(self.stderr) > self.command["limit"])

    def may_go_on(self) -> bool:
        return not (self.is_stopped or self.is_flood())

    def is_alive(self) -> bool:
        """Whether any process is left. This also collects those that have ended."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.pid and self.code is None:
                    code = os.waitstatus_to_exitcode(ended[1])
                    self.code = 128 - code if code < 0 else code
            return True
        return self.signal_group(0)  # only Linux hands us the orphans

    def signal_group(self, number: int) -> bool:
        with suppress(OSError):
            if self.pid:
                os.killpg(self.pid, number)
                return True
        return False

    def kill(self) -> None:
        if self.is_alive():
            self.signal_group(signal.SIGKILL)
            kill_descendants()

    def answer(self, **result: object) -> None:
        streams = {"stdout": self.stdout, "stderr": self.stderr}
        result |= {name: data.decode(errors="replace") for name, data in streams.items()}
        self.channel.sendall(json.dumps(result).encode() + b"\n")


def adopt_orphans() -> None:
    """Become the parent of any descendant that loses its own, such as a daemon."""
    if sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl
        prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        prctl(_SET_NAME, b"keeper", 0, 0, 0)  # or `pkill -9 python` would find us


def kill_descendants(spared: Container[int] = ()) -> None:
    """Kill the children, and then each generation that they leave to us."""
    while killed := [pid for pid in children() if pid not in spared and was_killed(pid)]:
        for pid in killed:
            os.waitpid(pid, 0)


def was_killed(pid: int) -> bool:
    with suppress(OSError):  # it may be another user's, through sudo
        os.kill(pid, signal.SIGKILL)
        return True
    return False


def children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def supervise(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    supervisor = Supervisor(socket.socket(fileno=descriptor))
    try:
        supervisor.run()
    finally:
        supervisor.kill()


def collect(supervisors: set[int]) -> None:
    """Forget the supervisors that have ended. If one was killed, its command must not go on."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            supervisors.discard(ended[0])
            if os.WIFSIGNALED(ended[1]):
                kill_descendants(spared=supervisors)


def main() -> None:
    control, supervisors = socket.socket(fileno=int(sys.argv[1])), set[int]()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):  # as from `pkill -f python`
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    adopt_orphans()
    control.settimeout(1)
    with suppress(ConnectionError):
        control.sendall(b"+")
        while True:
            try:
                sent = socket.recv_fds(control, 1, 1)[1]
            except TimeoutError:
                continue
            finally:
                collect(supervisors)
            if not sent:
                break
            if (pid := os.fork()) == 0:
                try:
                    control.close()
                    supervise(sent[0])
                finally:
                    os._exit(0)
            supervisors.add(pid)
            os.close(sent[0])
    kill_descendants()


if __name__ == "__main__":
    main()
