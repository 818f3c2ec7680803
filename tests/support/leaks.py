"""Looking for a value everywhere that it must not be."""

import re
from contextlib import suppress

from pydantic_ai.messages import ModelResponse
from pydantic_ai.models.function import FunctionModel

from backstay.core.codec import decompress
from backstay.store import archive, checkpoints
from backstay.testing import ScriptedModel

SECRET = "Zq7/xW+p2 Lm9&Tr4=Vb8kHs1"
PLACEHOLDER = re.compile(r"\[REDACTED:\w+:\w+\]")
STREAMINGS = ["handler", "events", "text", "output", "responses", "iter"]

_TABLES = {
    "sqlite": "SELECT name FROM sqlite_master WHERE type = 'table'",
    "postgres": "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()",
}


def raw(store, *, without=()):
    """Every cell of every table, decompressed, and every file of the archive."""

    def read(tx):
        kind = "postgres" if store.name.startswith("postgres") else "sqlite"
        for (table,) in tx.rows(_TABLES[kind]):
            if table.startswith(without):
                continue
            for cell in (cell for row in tx.rows(f"SELECT * FROM {table}") for cell in row):
                if isinstance(cell, bytes):
                    with suppress(Exception):
                        cell = decompress(cell)
                yield cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
        for key in tx.rows("SELECT conversation, path FROM backstay_archive"):
            yield archive.read(tx, *key).decode(errors="replace")
        for key in tx.rows("SELECT run, key FROM backstay_checkpoints"):
            yield from (it.messages.decode() for it in checkpoints.load(tx, *key)[1])

    return store.read_sync(lambda tx: "\n".join(read(tx)))


def holds(text, value=SECRET):
    """Whether even a part of the value is there."""
    return any(value[at : at + 8] in str(text) for at in range(max(1, len(value) - 7)))


def placeholders(messages):
    return list(dict.fromkeys(PLACEHOLDER.findall(repr(messages))))


class Spy(ScriptedModel):
    """Keeps all that it is sent."""

    sent = ""

    async def request(self, messages, settings, parameters):
        self.sent += repr((messages, parameters))
        return await super().request(messages, settings, parameters)


def dripping(text, size=3):
    """A model that streams `text` in small pieces."""

    async def stream(messages, info):
        for at in range(0, len(text), size):
            yield text[at : at + size]

    return FunctionModel(stream_function=stream)


async def watch(agent, how, seen, prompt="go", **options):
    """Stream a run in one of the ways that there are. `seen` gets all that the caller is shown."""

    async def handler(ctx, events):
        async for event in events:
            seen.append(event)

    if how == "handler":
        return (await agent.run(prompt, event_stream_handler=handler, **options)).output
    if how == "events":
        async with agent.run_stream_events(prompt, **options) as events:
            await handler(None, events)
        return seen[-1].result.output
    if how == "iter":
        async with agent.iter(prompt, **options) as run:
            async for node in run:
                if agent.is_model_request_node(node) or agent.is_call_tools_node(node):
                    seen.append(getattr(node, "model_response", ModelResponse([])))
                    async with node.stream(run.ctx) as events:
                        await handler(None, events)
        return run.result.output
    async with agent.run_stream(prompt, **options) as result:
        stream = {
            "text": result.stream_text,
            "output": result.stream_output,
            "responses": result.stream_response,
        }[how]
        await handler(None, stream(debounce_by=None))
        return await result.get_output()
