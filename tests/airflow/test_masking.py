"""The secrets of connections, in every form."""

import asyncio
import json
import socket
import zlib
from base64 import b64decode, b64encode
from urllib.parse import quote, quote_plus

import msgspec
from airflow.sdk import BaseHook
from airflow.sdk.execution_time import comms, task_runner
from airflow.sdk.log import amask_secret

from backstay.airflow import masking
from backstay.core.codec import decompress
from backstay.testing import Call

ZSTD = bytes.fromhex("28b52ffd")
PASSWORD = 'p@ss/w"ord é9.q'  # no encoding changes its end, and base64 never has a dot
FORMS = [
    PASSWORD,
    quote(PASSWORD, safe=""),
    quote_plus(PASSWORD),
    json.dumps(PASSWORD)[1:-1],
    b64encode(f"user:{PASSWORD}".encode()).decode(),
]


def unpacked(stored):
    data = b64decode(stored)
    return (decompress(data) if data.startswith(ZSTD) else data).decode(errors="replace")


def stored_text(state):
    """Everything in the task's state, decompressed."""
    texts = [json.dumps(state)]
    for key, value in state.items():
        if key.endswith("/start"):
            texts.append(decompress(b64decode(value)).decode())
        elif "/journal/" in key:
            lines = zlib.decompressobj().decompress(b64decode(value)).splitlines()
            given = [p for line in lines for _, ps in json.loads(line)[1] for p in ps]
            texts += [unpacked(p["bytes"]) if isinstance(p, dict) else str(p) for p in given]
    return "\n".join(texts)


def test_secrets_reach_neither_the_model_nor_the_journal_nor_xcom(airflow, provider, log):
    airflow.connect("crm", "http", host="crm", login="user", password=PASSWORD)
    airflow.connect("mail", "http", extra={"api_token": "token-in-the-prompt"})
    failures = [OSError(f"Cannot log in with {FORMS}")]

    def inspect() -> list[str]:
        return ["harmless", BaseHook.get_connection("crm").get_uri(), *FORMS]

    def log_in() -> str:
        if failures:
            raise failures.pop()
        return "in"

    run = airflow.agent(
        [Call("inspect"), Call("log_in"), f"It is {PASSWORD}"],
        "Use {{ conn.mail.extra_dejson.api_token }}.",
        agent_params={"tools": [inspect, log_in]},
        message_history=[],
        durable=True,
    )
    journal = stored_text(run.state())
    run.clear()
    assert run.xcom().startswith("It is [REDACTED")
    assert ("harmless" in journal, "Cannot log in" in journal) == (True, True)
    sent = json.dumps([exchange.body for exchange in provider.exchanges])
    for text in (journal, sent, run.xcom("message_history"), "\n".join(log)):
        assert not [part for part in ("9.q", FORMS[-1][8:-4], "token-in-the") if part in text]
    assert provider.served == [0, 1, 2]


async def test_async_hooks_can_fetch_secrets_at_the_same_time(airflow, monkeypatch):
    """Through a worker's real channel, on which the supervisor answers only when we do."""
    ours, theirs = socket.socketpair()
    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", comms.CommsDecoder(socket=ours), False)
    heard = []

    def hear():
        size = int.from_bytes(theirs.recv(4, socket.MSG_WAITALL))
        heard.append(msgspec.msgpack.decode(theirs.recv(size, socket.MSG_WAITALL)))

    def answer():
        data = msgspec.msgpack.encode([heard[-1][0], None, None])
        theirs.sendall(len(data).to_bytes(4) + data)

    with ours, theirs:
        theirs.settimeout(20)
        first = asyncio.create_task(task_runner.SUPERVISOR_COMMS.asend(comms.GetVariable(key="a")))
        await asyncio.to_thread(hear)
        with masking.watching():
            second = asyncio.create_task(amask_secret("an async/secret"))
            await asyncio.sleep(0)
            for _ in range(2):
                answer()
                await asyncio.to_thread(hear)
            answer()
            await asyncio.gather(first, second)
    assert "an%20async%2Fsecret" in str(heard)
