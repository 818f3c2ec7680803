"""Small writes may be made on the event loop, but never keep it waiting."""

import asyncio
import sqlite3
import threading
import time
from contextlib import closing

import pytest

from backstay import Durable, Store, create_deep_agent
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
    assert await store.jot(thread, 0.3) is threading.current_thread()
    assert await store.jot(thread) is not threading.current_thread()
