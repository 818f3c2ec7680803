"""An agent whose effects are lines in a file, a worker process for it, and a webhook receiver."""

import asyncio
import json
import os
import signal
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from pydantic_ai import RunContext

from backstay import Durable, Store, Worker, create_deep_agent
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import python


async def until(store, run_id, status):
    async with asyncio.timeout(30):
        while (run := await store.run(run_id)).status != status:
            await asyncio.sleep(0.02)
    return run


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.02)


def lines(path):
    return path.read_text().split() if path.exists() else []


def clerk(store, log):
    """What it does depends on its prompt."""

    async def note(ctx: RunContext, text: str, seconds: float = 0) -> str:
        with open(log, "a") as file:
            print(f"{ctx.run_id}:{text}", file=file)
        await asyncio.sleep(seconds)
        return "noted"

    def die(attempt: int) -> str:
        os.kill(os.getpid(), signal.SIGKILL)

    tasks = {
        "quick": [Call("note", text="a"), "done"],
        "slow": [Call("note", text="a", seconds=0.7), Call("note", text="b"), "done"],
        "deadly": [*(Call("die", attempt=n) for n in range(20)), "done"],
    }
    model = ScriptedModel([], tasks=tasks)
    return create_deep_agent(model, name="clerk", tools=[note, die], durable=Durable(store))


@contextmanager
def process(store, log, *arguments):
    """A worker, or with a prompt and an id, a plain `agent.run`."""
    with python("-m", __name__, store.location, log, *arguments) as started:
        try:
            yield started
        finally:
            started.kill()


@contextmanager
def receiver():
    """A server that answers with its `statuses` in turn and then 200. None is no answer."""
    closing = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(size := int(self.headers["content-length"]))
            if len(body) < size:  # the sender was killed
                return
            status = server.statuses.pop(0) if server.statuses else 200
            server.tries.append((dict(self.headers), body))
            if status is None:
                closing.wait()
                return
            if status == 200:
                server.got.append(json.loads(body))
            self.send_response(status)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.statuses, server.tries, server.got = [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}/hook/T0KEN-in-the-path"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            closing.set()
            server.shutdown()


if __name__ == "__main__":
    from backstay.core import limits

    limits.SUSPECT_SECONDS = 2
    location, log, *plain = sys.argv[1:]
    agent = clerk(store := Store(location), Path(log))
    if plain:
        agent.run_sync(plain[0], run_id=plain[1])
    else:
        asyncio.run(Worker(store, [agent]).run())
