"""Keeping SQLite's connections out of `os.fork`.

SQLite notes its file locks in memory. A forked child gets the notes but not the locks, so even its
new connections to that file are unprotected, and lose commits or corrupt it. A fork therefore waits
until no thread is in SQLite, and all connections are closed before it. They reopen on demand.
"""

import asyncio
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from backstay.core import codec, limits

T = TypeVar("T")

_POLL_SECONDS = 0.001
_inherited: list[object] = []


class ForkGate:
    """Lets any number of threads use SQLite, or one thread fork. `close` runs before each fork."""

    _inside: set[int]
    _forker: int | None
    _turn: "threading.RLock"

    def __init__(self, close: Callable[[], object]) -> None:
        self._close = close
        self._reset()
        os.register_at_fork(
            before=self._shut, after_in_parent=self._open, after_in_child=self._reset
        )

    def run(self, action: Callable[[], T]) -> T:
        """Run `action` while no thread forks. It takes no lock, which Ctrl-C could leave held."""
        me, inside = threading.get_ident(), self._inside
        if me in inside:
            return action()
        try:
            inside.add(me)
            while self._forker not in (None, me):
                inside.discard(me)
                time.sleep(_POLL_SECONDS)
                inside.add(me)
            return action()
        finally:
            inside.discard(me)

    def _shut(self) -> None:
        self._turn.acquire()
        self._forker = me = threading.get_ident()
        deadline = time.monotonic() + limits.LOCK_WAIT_SECONDS
        while self._inside - {me} and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        self._close()

    def _open(self) -> None:
        if self._forker == threading.get_ident():
            self._forker = None
        with suppress(RuntimeError):  # Ctrl-C came before it was acquired
            self._turn.release()

    def _reset(self) -> None:
        self._inside = set()
        self._forker = None
        self._turn = threading.RLock()


def keep(inherited: object) -> None:
    """Keep something of the parent's from being collected here, which would close it."""
    _inherited.append(inherited)


def _leave_the_event_loop() -> None:
    """Give the child a new event loop. The parent's would wake either process."""
    keep(policy := asyncio.get_event_loop_policy())
    asyncio.set_event_loop_policy(type(policy)())


if sys.version_info < (3, 12):  # later releases do this themselves
    os.register_at_fork(after_in_child=_leave_the_event_loop)
# The dictionary has a lock, which another thread may hold at the moment of a fork.
os.register_at_fork(after_in_child=codec.dictionary.cache_clear)
