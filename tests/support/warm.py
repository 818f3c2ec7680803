"""What the process in `forks.py` loads. A short run fills the caches of schemas and patterns."""

import asyncio
import tempfile

import psycopg  # noqa: F401
import pytest  # noqa: F401

import backstay.cli.driving.execution
import backstay.cli.main
from backstay.testing import Call, ScriptedModel
from tests.support.provider import Provider

SCRIPT = [Call("write_file", path="a.txt", content="a"), "done"]


async def _drain(ctx, events):
    async for _ in events:
        pass


async def _rehearse(store, provider):
    for model in (ScriptedModel(SCRIPT), provider.model("anthropic"), provider.model("openai")):
        for handler in (None, _drain):
            provider.play(SCRIPT)
            agent = backstay.create_deep_agent(model, durable=backstay.Durable(store))
            await agent.run("go", event_stream_handler=handler)


def rehearse():
    with tempfile.TemporaryDirectory() as folder, Provider() as provider:
        store = backstay.Store(f"{folder}/runs.db")
        asyncio.run(_rehearse(store, provider))
        store.close()
