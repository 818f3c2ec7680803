"""A private PostgreSQL server on loopback."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
from itertools import count


def programs():
    """The folder of PostgreSQL's server programs, or None."""
    folders = [*sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True), *os.get_exec_path()]
    return next(
        (f for f in folders if all(shutil.which(p, path=f) for p in ("initdb", "postgres"))), None
    )


class Server:
    def __init__(self, within=None):
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        self._folder = tempfile.mkdtemp(prefix="backstay-pg-", dir=within)
        if self._user:
            shutil.chown(self._folder, self._user)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._port = probe.getsockname()[1]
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

    def new_database(self):
        import psycopg

        url, name = f"postgresql://test@127.0.0.1:{self._port}", f"test_{next(self._names)}"
        with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{url}/{name}"

    def _run(self, program, *arguments):
        command = [os.path.join(programs(), program), *arguments]
        environment = {"PATH": os.defpath, "LC_ALL": "C"}
        subprocess.run(
            command,
            cwd=self._folder,
            user=self._user,
            env=environment,
            check=True,
            capture_output=True,
        )
