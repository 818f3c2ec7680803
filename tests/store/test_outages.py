"""A run waits for a database that is unavailable, and no write is lost or made twice."""

import asyncio
import signal
import sqlite3
import threading
import time
from contextlib import closing
from itertools import count

import pytest

from backstay import CostTracking, Durable, Store, StoreError, create_deep_agent
from backstay.core import limits
from backstay.store import events, outages, runs
from backstay.testing import Call, ScriptedModel
from tests.support import postgres
from tests.support.helpers import command, missing, python, wait_until

SONNET = "anthropic:claude-sonnet-4-6"


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(limits, "RECONNECT_SECONDS", 0.2)
    monkeypatch.setattr(outages, "_PAUSE_SECONDS", (0.01, 0.02))


async def pay_through(store, begin_outage, end_outage, seconds=0.7):
    """The outage begins while the model answers, and outlasts any wait outside a run."""

    def answer(_):
        begin_outage()
        ending.start()
        return Call("pay")

    def pay() -> str:
        paid.append(1)
        return "paid"

    paid, ending, cost = [], threading.Timer(seconds, end_outage), CostTracking(5)
    model = ScriptedModel([answer, "done"], model=SONNET)
    agent = create_deep_agent(model, tools=[pay], cost_tracking=cost, durable=Durable(store))
    try:
        assert (await agent.run("go", run_id="r")).output == "done"
    finally:
        ending.join()
    assert (model.played, paid) == ([0, 1], [1])
    assert store.read_sync(runs.get, "r").attempts == 1
    assert len(cost.by_request("r")) == 2


async def test_a_response_is_held_until_the_network_is_back(network):
    await pay_through(Store(network.url), network.cut, lambda: setattr(network, "is_down", False))


@pytest.mark.slow
@pytest.mark.parametrize("is_pooled", [False, True])
async def test_a_response_is_held_through_a_restart(own_server, is_pooled, request, caplog):
    url = own_server.new_database()
    if is_pooled:
        postgres.pgbouncer() or missing("PgBouncer is not installed")
        request.addfinalizer((bouncer := postgres.Bouncer(url, 2)).close)
        url = bouncer.url
    await pay_through(Store(url), own_server.stop, own_server.start, seconds=1.5)
    assert is_pooled or "Waiting up to 300 s" in caplog.text


async def test_a_response_is_held_while_sqlite_is_locked(tmp_path, monkeypatch):
    store = Store(tmp_path / "runs.db")
    await store.workspaces()
    monkeypatch.setattr(limits, "LOCK_WAIT_SECONDS", 0.1)
    with closing(sqlite3.connect(store.name, check_same_thread=False)) as rival:
        await pay_through(store, lambda: rival.execute("BEGIN IMMEDIATE"), rival.commit)


async def test_the_wait_ends_at_the_timeout_and_the_run_can_be_resumed(network, monkeypatch):
    monkeypatch.setenv("BACKSTAY_OUTAGE_TIMEOUT", "0.3")
    faults = [network.cut]
    model = ScriptedModel([lambda _: (faults and faults.pop()()) or "done"])
    agent = create_deep_agent(model, durable=Durable(network.url))
    with pytest.raises(StoreError, match="cannot be used"):
        await agent.run("go", run_id="r")
    network.is_down = False
    assert (await agent.run("go", run_id="r")).output == "done"


@pytest.mark.parametrize("fault", ["before", "after", "late"])
async def test_a_commit_that_got_no_answer_is_made_once(network, fault):
    store, faults = Store(network.url), [fault]
    assert store.write_sync(events.append, "log", "first", {}) == 1
    network.on_send = lambda message: b"COMMIT\0" in message and faults and faults.pop()
    with outages.patience():
        assert await store.write(events.append, "log", "second", {}) == 2
    assert not faults
    assert [event.kind for event in await store.read(events.read, "log")] == ["first", "second"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["before", "after"])
async def test_a_run_is_the_same_when_every_third_commit_gets_no_answer(network, fault):
    async def run(url):
        store, cost = Store(url), CostTracking(5, account="team")
        script = [Call("write", file_path="a", content="hi"), Call("task", prompt="help"), "done"]
        model = ScriptedModel(script, tasks={"help": ["helped"]}, model=SONNET)
        await create_deep_agent(model, cost_tracking=cost, durable=Durable(store)).run(
            "go", run_id=url[-12:].replace("/", "")
        )
        counts = [f"SELECT count(*) FROM backstay_{name}" for name in ("events", "charges")]
        counts += [
            "SELECT sum(attempts) FROM backstay_runs",
            "SELECT max(amount) FROM backstay_balances",
        ]
        return [store.read_sync(lambda tx, sql=sql: tx.value(sql)) for sql in counts]

    expected, commits = await run(str(Store().name)), count()
    await Store(network.direct).workspaces()
    network.on_send = lambda sent: b"COMMIT\0" in sent and next(commits) % 3 == 2 and fault
    assert await run(network.url) == expected


async def test_a_write_is_made_again_if_the_server_ended_it_for_its_silence(network, monkeypatch):
    monkeypatch.setattr(limits, "SILENT_TRANSACTION_SECONDS", 0.1)
    store, pauses = Store(network.direct), [0, 0.4]

    def write(tx):
        seq = events.append(tx, "log", "only", {})
        time.sleep(pauses.pop())
        return seq

    with outages.patience():
        assert (await store.write(write), pauses) == (1, [])


async def test_nothing_outside_a_run_waits_long(network):
    store = Store(network.url)
    await store.workspaces()
    network.cut()
    with pytest.raises(StoreError):
        await store.pending()
    with pytest.raises(StoreError):
        command("runs", "--store", network.url)


async def test_a_run_does_not_wait_for_a_database_that_never_answered(network):
    network.cut()
    with pytest.raises(StoreError):
        await create_deep_agent(ScriptedModel(["done"]), durable=Durable(network.url)).run("go")


@pytest.mark.slow
def test_a_command_does_not_wait_behind_a_pooler_whose_server_is_down(own_server):
    postgres.pgbouncer() or missing("PgBouncer is not installed")
    with closing(postgres.Bouncer(own_server.new_database(), 2)) as bouncer:
        command("runs", "--store", bouncer.url)
        own_server.stop()
        try:
            with pytest.raises(StoreError):
                command("runs", "--store", f"{bouncer.url}?connect_timeout=2")
        finally:
            own_server.start()


WAITS = """
import sys
from backstay import Durable, create_deep_agent
from backstay.core import limits
from backstay.testing import ScriptedModel

limits.RECONNECT_SECONDS = 2
model = ScriptedModel([lambda _: print(flush=True) or input()])
create_deep_agent(model, durable=Durable(sys.argv[1])).run_sync("go")
"""


@pytest.mark.slow
@pytest.mark.parametrize("outage", ["cut", "stalled", "locked"])
def test_ctrl_c_ends_the_wait(network, tmp_path, outage):
    location = tmp_path / "runs.db" if outage == "locked" else network.url
    with (
        python("-c", WAITS, location, stdin=-1) as process,
        closing(sqlite3.connect(tmp_path / "runs.db")) as rival,
    ):
        try:
            process.stdout.readline()
            begin = {"cut": network.cut, "stalled": network.flowing.clear}
            begin.get(outage, lambda: rival.execute("BEGIN IMMEDIATE"))()
            print("done", file=process.stdin, flush=True)
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            wait_until(lambda: process.poll() is not None, 20)
        finally:
            process.kill()
        assert "KeyboardInterrupt" in process.stderr.read()


async def test_a_cancelled_run_records_its_ending_over_a_new_connection(network):
    async def answer(_):
        network.cut()
        network.is_down = False
        running.cancel()
        await asyncio.sleep(60)

    store = Store(network.url)
    agent = create_deep_agent(ScriptedModel([answer]), durable=Durable(store))
    await asyncio.wait([running := asyncio.create_task(agent.run("go", run_id="r"))])
    assert store.read_sync(events.read, runs.stream("r"))[-1].kind == "interrupted"


async def test_a_write_that_was_cancelled_in_an_outage_is_not_made_later(tmp_path):
    store = Store(tmp_path / "runs.db")
    await store.workspaces()
    with closing(sqlite3.connect(store.name)) as rival:
        rival.execute("BEGIN IMMEDIATE")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(store.write(events.append, "log", "cancelled", {}), 0.05)
    assert await store.write(events.append, "log", "next", {}) == 1
