"""Small writes may be made on the event loop, but never keep it waiting."""

import asyncio
import sqlite3
import sys
import threading
import time
from contextlib import closing
from itertools import count

import pytest

from backstay import Durable, Store, create_deep_agent
from backstay.store import sqlite
from backstay.testing import Call, ScriptedModel

pytestmark = pytest.mark.anyio


async def test_the_loop_goes_on_while_another_process_holds_the_write_lock(tmp_path):
    async def lock() -> str:
        rival.execute("BEGIN IMMEDIATE")
        asyncio.get_running_loop().call_later(0.1, rival.execute, "COMMIT")
        return "locked"

    model = ScriptedModel([Call("lock"), "done"])
    agent = create_deep_agent(model, tools=[lock], durable=Durable(tmp_path / "runs.db"))
    (tmp_path / "runs.db").touch()
    with closing(sqlite3.connect(tmp_path / "runs.db", isolation_level=None)) as rival:
        assert (await agent.run("go", run_id="r")).output == "done"
    assert (await agent.run("go", run_id="r")).output == "done"
    assert len(model.played) == 2


async def test_after_a_slow_commit_threads_take_over(tmp_path):
    def thread(tx, seconds=0):
        time.sleep(seconds)
        return threading.current_thread()

    store = Store(tmp_path / "runs.db")
    await store.write(thread)
    assert await store.write_inline(thread, 0.3) is threading.current_thread()
    assert await store.write_inline(thread) is not threading.current_thread()


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
async def test_a_signal_anywhere_in_a_write_leaves_the_store_free(tmp_path, monkeypatch, error):
    """Python runs a signal's handler on the loop's thread, before or after any call."""
    monkeypatch.setattr(sqlite, "_QUICK_SECONDS", 1_000)
    store = Store(tmp_path / "runs.db")

    def thread(tx):
        tx.execute("DELETE FROM backstay_leases")
        return threading.current_thread()

    async def interrupted_at(call):
        calls = count()

        def handler(frame, event, _):
            if event in ("call", "c_return") and next(calls) == call:
                raise error

        sys.setprofile(handler)
        try:
            await store.write_inline(thread)
        except error as raised:
            return raised  # with its frames, which live on while a run records its ending
        finally:
            sys.setprofile(None)

    await store.write(thread)
    with closing(sqlite3.connect(store.name, timeout=0, isolation_level=None)) as rival:
        for call in count():
            if not (_raised := await interrupted_at(call)):
                break
            rival.executescript("BEGIN IMMEDIATE; COMMIT")
            await store.write(thread)
    assert call > 20
