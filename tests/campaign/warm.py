"""Loaded by the process that workers are forked from. A rehearsal fills the libraries' caches."""

import asyncio
import gc
import os
import tempfile
from contextlib import suppress
from decimal import Decimal
from types import SimpleNamespace

import psycopg  # noqa: F401

from backstay import RunPaused, Store
from tests.campaign import story, worker


async def _rehearse(location, url):
    store = Store(location)
    await store.workspace(story.WORKSPACE, actor="alice").write("plan.md", story.PLAN)
    nobody = SimpleNamespace(tell=lambda *_: None, ask=lambda *_: None)
    for way in (story.STREAMING, story.PLAINLY, story.PLAINLY):
        with suppress(RunPaused):
            await worker.attempt(worker.Orders(location, url, Decimal(5), way), nobody)
        for request in await store.pending():
            await store.approve(request.id, by="alice")


# Workers reach only loopback, and loading the system's certificates would be their largest cost.
os.environ.pop("SSL_CERT_FILE", None)
with tempfile.TemporaryDirectory() as folder, story.Storyteller() as provider:
    os.environ["SSL_CERT_DIR"] = folder
    asyncio.run(_rehearse(f"{folder}/runs.db", provider.url))
gc.collect()
gc.freeze()
gc.set_threshold(100_000)
