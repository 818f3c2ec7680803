"""A private PostgreSQL server on loopback, and what may stand in front of it."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

_USER = "nobody" if os.geteuid() == 0 else None  # both programs refuse to run as root


def programs():
    """The folder of PostgreSQL's server programs, or None."""
    folders = [*sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True), *os.get_exec_path()]
    return next(
        (f for f in folders if all(shutil.which(p, path=f) for p in ("initdb", "postgres"))), None
    )


def pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __init__(self, within=None):
        self._folder = tempfile.mkdtemp(prefix="backstay-pg-", dir=within)
        if _USER:
            shutil.chown(self._folder, _USER)
        self._port = _free_port()
        self._names = count()
        options = ("-U", "test", "-A", "trust", "-E", "UTF8", "--no-sync", "--wal-segsize=1")
        self._run("initdb", "-D", "data", *options)
        self.start()

    def start(self):
        options = f"-p {self._port} -h 127.0.0.1 -k '' -c fsync=off -c max_connections=300"
        options += " -c max_wal_size=32MB"  # so that it fits on a small disk
        self._run("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-w", "start")

    def stop(self):
        self._run("pg_ctl", "-D", "data", "-m", "immediate", "stop")

    def remove(self):
        self.stop()
        shutil.rmtree(self._folder)

    def new_database(self, like=None):
        """The URL of a new database, which is empty or a copy of the one at the URL `like`."""
        import psycopg

        url, name = f"postgresql://test@127.0.0.1:{self._port}", f"test_{next(self._names)}"
        with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
            template = like.rpartition("/")[2] if like else "template1"
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY FILE_COPY")
        return f"{url}/{name}"

    def _run(self, program, *arguments):
        command = [os.path.join(programs(), program), *arguments]
        environment = {"PATH": os.defpath, "LC_ALL": "C"}
        subprocess.run(
            command,
            cwd=self._folder,
            user=_USER,
            env=environment,
            check=True,
            capture_output=True,
        )


class Bouncer:
    """PgBouncer in transaction mode, with `size` sessions for all of its clients."""

    def __init__(self, url, size):
        parts, port = urlsplit(url), _free_port()
        self.url = url.replace(f":{parts.port}/", f":{port}/")
        self._folder = Path(tempfile.mkdtemp(prefix="backstay-bouncer-"))
        self._folder.chmod(0o755)
        (self._folder / "ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={parts.port} user=test\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            f"pool_mode = transaction\ndefault_pool_size = {size}\nserver_round_robin = 1\n"
            "server_login_retry = 1\n"
        )
        command = [pgbouncer(), "--quiet", "ini"]
        self._process = subprocess.Popen(command, cwd=self._folder, user=_USER)
        while self._process.poll() is None:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                return
            time.sleep(0.01)
        raise AssertionError("PgBouncer did not start")

    def close(self):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder)


class Network:
    """A relay to the server that can be cut or stalled, and that counts the clients' messages.

    `on_send` gets each message. If it returns "before" or "after", the connection is cut before
    the server gets the message, or before the client gets the answer. With "late", it is cut at
    once, and the server gets the message a moment later. `delay` is added to each round trip.
    """

    def __init__(self, url):
        self.is_down, self.messages, self.on_send = False, 0, lambda message: None
        self.delay, self.flowing = 0, threading.Event()
        self.flowing.set()
        self._port, self._sockets = urlsplit(url).port, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._port}/", f":{self._listener.getsockname()[1]}/")
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_down = True
        _hang_up(*self._sockets)

    def close(self):
        self.cut()
        self.flowing.set()
        _hang_up(self._listener)
        for each in (self._listener, *self._sockets):
            each.close()

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                self._sockets.append(client)
                if self.is_down:
                    _hang_up(client)
                    continue
                self._sockets.append(server := socket.create_connection(("127.0.0.1", self._port)))
                for ends in ((client, server, True), (server, client, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target, is_client):
        with suppress(OSError):
            while message := source.recv(1 << 20):
                self.flowing.wait()
                self.messages += is_client
                if is_client and self.delay:
                    time.sleep(self.delay)
                if fault := is_client and self.on_send(message):
                    _hang_up(source)
                    time.sleep(0.6 * (fault == "late"))
                    if fault == "before":
                        break
                target.sendall(message)
        _hang_up(source, target)


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
