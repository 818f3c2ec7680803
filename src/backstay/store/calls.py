"""A call to the database on a worker thread, which the caller can abandon."""

import threading
from collections.abc import Callable
from typing import TypeVar

from backstay.core.errors import StoreError

T = TypeVar("T")

_thread = threading.local()


class ThreadCall:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_abandoned = False
        self._hang_up: Callable[[], None] | None = None

    def run(self, work: Callable[[], T]) -> T:
        _thread.call = self
        try:
            return work()
        finally:
            _thread.call = None

    def start(self, hang_up: Callable[[], None]) -> None:
        """Note that a transaction begins, unless the caller has gone."""
        with self._lock:
            if self._is_abandoned:
                raise StoreError("The call to the store was cancelled.")
            self._hang_up = hang_up

    def finish(self) -> None:
        with self._lock:
            self._hang_up = None

    def abandon(self) -> bool:
        """Let no further transaction begin. Returns whether one is under way."""
        with self._lock:
            self._is_abandoned = True
            if self._hang_up:
                self._hang_up()
            return self._hang_up is not None


def current() -> ThreadCall | None:
    return getattr(_thread, "call", None)
