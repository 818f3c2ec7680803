"""A console on a loopback port, in a thread of this process."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager

import httpx2
import uvicorn

from backstay.console import create_app
from backstay.store import tokens
from tests.support.helpers import wait_until


class Served:
    """Serves an application until the block ends. `restart` keeps the port."""

    def __init__(self, make_app):
        self.make_app, self.port = make_app, 0

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        config = uvicorn.Config(
            self.make_app(), log_level="critical", timeout_graceful_shutdown=0.05, ws="none"
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        wait_until(lambda: self._server.started)
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join()

    @contextmanager
    def down(self):
        self.__exit__()
        yield
        self.__enter__()


class Console(Served):
    def __init__(self, store, **options):
        super().__init__(lambda: create_app(store, **options))
        self.store = store

    def token(self, actor="alice", **options):
        return self.store.write_sync(tokens.issue, actor, **options)[0]

    def client(self, actor="alice", **options):
        return client(self.url, Authorization=f"Bearer {self.token(actor, **options)}")


def client(url, **headers):
    # Plain HTTP on loopback: loading certificates would only cost time.
    return httpx2.Client(base_url=url, headers=headers, timeout=60, verify=False, trust_env=False)


def frames(response):
    """The frames of an event stream that carry data, each as its fields."""
    frame = {}
    for line in response.iter_lines():
        name, _, value = line.partition(": ")
        if line:
            frame[name] = json.loads(value) if name == "data" else value
        else:
            yield from [frame] * ("data" in frame)
            frame = {}


def now(coroutine):
    """Run a coroutine to its end. Playwright has this thread's event loop."""
    return later(coroutine)()


def later(coroutine):
    """Start a coroutine. The function that is returned waits for its result."""
    outcome = []

    async def main():
        outcome.extend(await asyncio.gather(coroutine, return_exceptions=True))

    thread = threading.Thread(target=asyncio.run, args=(main(),), daemon=True)
    thread.start()

    def result():
        thread.join()
        if isinstance(outcome[0], BaseException):
            raise outcome[0]
        return outcome[0]

    return result


class Hold:
    """A scripted turn that the model gives only once the test lets it."""

    def __init__(self, reply):
        self.reply, self.reached, self.released = reply, threading.Event(), threading.Event()

    async def __call__(self, _):
        self.reached.set()
        while not self.released.is_set():
            await asyncio.sleep(0.01)
        return self.reply
