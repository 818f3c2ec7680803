"""What the store stands on: a small disk that can be filled, and a server that can be restarted."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import ExitStack, closing, suppress
from itertools import count
from pathlib import Path

from tests.support import postgres

_MEGABYTES = {"sqlite": 16, "postgres": 128}


class Ground(ExitStack):
    def __init__(self, database):
        super().__init__()
        self.database, self.server = database, None
        self._numbers = count()

    def __enter__(self):
        with ExitStack() as undo:
            self._disk = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="backstay-")))
            self._disk.chmod(0o755)
            options = f"size={_MEGABYTES[self.database]}m,mode=755"
            mount = ["mount", "-t", "tmpfs", "-o", options, "campaign", self._disk]
            subprocess.run(mount, capture_output=True)
            self.can_fill = self._disk.is_mount()
            """Mounting takes root. The machine's own disk is never filled."""
            if self.can_fill:
                undo.callback(subprocess.run, ["umount", "--lazy", self._disk])
            if self.database == "postgres":
                self.server = postgres.Server(self._disk)
                undo.callback(self.server.remove)
                self._url = self.server.new_database()
            self.push(undo.pop_all())
        return self

    def empty_store(self):
        """The location of a new store, in place of the last one."""
        if self.server:
            self._execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
            return self._url
        shutil.rmtree(self._disk / "store", ignore_errors=True)
        self._file = self._disk / "store" / f"{next(self._numbers)}.db"
        return str(self._file)

    def fill(self):
        assert self._disk.is_mount()
        with open(self._disk / "filler", "wb", buffering=0) as filler, suppress(OSError):
            os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(self._disk).free)

    def make_room(self):
        (self._disk / "filler").unlink(missing_ok=True)

    def restart(self):
        """With no shutdown checkpoint, so that the server has to recover from its log."""
        with suppress(subprocess.CalledProcessError):  # a full disk may have stopped it
            self.server.stop()
        self.server.start()

    def revive(self):
        """PostgreSQL gives up when it cannot write its log."""
        if self.server:
            import psycopg

            try:
                self._execute("SELECT 1")
            except psycopg.OperationalError:
                self.restart()

    def is_locked(self):
        """Whether a process holds SQLite's one write lock, which nobody can take from it."""
        if self.server:
            return False
        with closing(sqlite3.connect(self._file, timeout=0)) as connection:
            try:
                return not connection.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError:
                return True

    def _execute(self, sql):
        import psycopg

        with psycopg.connect(self._url, autocommit=True) as connection:
            connection.execute(sql)
