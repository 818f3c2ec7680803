"""The store: where it is, how it fails, and how much room it takes."""

import asyncio
import base64
import random
import sqlite3
import stat
import sys
import threading
from contextlib import closing

import pytest
from pydantic_ai.capabilities import AbstractCapability

from backstay import Durable, RunBusy, Store, StoreError, create_deep_agent
from backstay.core import limits
from backstay.testing import Call, ScriptedModel
from tests.support import postgres
from tests.support.helpers import backstay, missing, python, results


def simple_agent(store):
    script = [Call("write", file_path="a", content="hi"), "done"]
    return create_deep_agent(ScriptedModel(script), durable=Durable(store))


async def test_a_sqlite_store_is_private(tmp_path):
    await simple_agent(Store(tmp_path / "new" / "runs.db")).run("go")
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "new").iterdir()} == {0o600}


def test_the_default_location(monkeypatch, tmp_path):
    monkeypatch.setenv("BACKSTAY_STORE", str(tmp_path / "chosen.db"))
    assert Store().name == str(tmp_path / "chosen.db")
    monkeypatch.delenv("BACKSTAY_STORE")
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Store().name.startswith(str(tmp_path))
    assert Store().name.endswith("backstay/store.db")


async def test_a_file_that_is_no_store_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("my notes\n" * 100)
    with pytest.raises(StoreError, match=r"notes\.txt.*not a database"):
        await simple_agent(Store(tmp_path / "notes.txt")).run("go")
    assert (tmp_path / "notes.txt").read_text() == "my notes\n" * 100


async def test_a_newer_format_is_refused(tmp_path):
    await simple_agent(Store(tmp_path / "runs.db")).run("go")
    with closing(sqlite3.connect(tmp_path / "runs.db")) as connection, connection:
        connection.execute("INSERT INTO backstay_format VALUES (99)")
    with pytest.raises(StoreError, match=r"format 99.*Upgrade Backstay"):
        await simple_agent(Store(tmp_path / "runs.db")).run("go")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "backstay.store.postgres", raising=False)
    with pytest.raises(StoreError, match=r"backstay\[postgres\]"):
        Store("postgresql://127.0.0.1/db")


@pytest.mark.slow
def test_the_command_takes_a_missing_extra_for_a_usage_error(tmp_path):
    script = tmp_path / "without.py"
    script.write_text(
        "import sys; sys.modules['backstay.store.postgres'] = None\n"
        "from backstay.cli.main import main; main()"
    )
    with python(script, "runs", "--store", "postgresql:///db") as process:
        assert "backstay[postgres]" in process.communicate()[1]
    assert process.returncode == 2


@pytest.mark.parametrize("run_id", ["nul\0", "x" * 201, "two\nlines"])
async def test_a_bad_run_id_is_refused(store, run_id):
    with pytest.raises(ValueError, match="printable characters"):
        await simple_agent(store).run("go", run_id=run_id)


async def test_any_text_is_stored(store):
    text = "nul\0 '; DROP TABLE x; -- %s ? {now} 😀"
    agent = create_deep_agent(ScriptedModel([text]), durable=Durable(store))
    for _ in range(2):
        assert (await agent.run(text, run_id="%s ? '")).output == text


@pytest.mark.slow
def test_processes_can_create_one_store_together(new_store):
    command = ("-m", "backstay", "token", "issue", "--store", new_store.location)
    processes = [python(*command) for _ in range(6)]
    assert len({process.communicate()[0] for process in processes}) == 6
    assert [process.returncode for process in processes] == [0] * 6


@pytest.mark.slow
async def test_many_runs_share_a_store(store):
    agent = simple_agent(store)
    runs = await asyncio.gather(*(agent.run("go") for _ in range(30)))
    assert {run.output for run in runs} == {"done"}


async def test_one_process_cannot_drive_a_run_twice(store):
    model = ScriptedModel([lambda _: asyncio.sleep(1.5, "done")])
    agent = create_deep_agent(model, durable=Durable(store))
    attempts = [agent.run("go", run_id="r") for _ in range(2)]
    outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    assert (sum(isinstance(outcome, RunBusy) for outcome in outcomes), model.played) == (1, [0])


@pytest.mark.slow
async def test_a_run_stops_when_its_database_is_gone_and_resumes_later(monkeypatch):
    monkeypatch.setattr(limits, "RECONNECT_SECONDS", 1)
    if postgres.programs() is None:
        missing("PostgreSQL's server programs are not installed")
    server, calls = postgres.Server(), []

    class SwallowEverything(AbstractCapability):
        async def on_tool_execute_error(self, ctx, *, call, tool_def, args, error):
            return "never mind"

    def act(what: str) -> str:
        calls.append(what)
        if what != "pay":
            server.stop()
        if what == "restart":
            server.start()
        return what

    model = ScriptedModel([*(Call("act", what=w) for w in ("restart", "stop", "pay")), "done"])
    durable = Durable(Store(server.new_database(), outage_timeout=3))
    agent = create_deep_agent(
        model, tools=[act], capabilities=[SwallowEverything()], durable=durable
    )
    with pytest.raises(StoreError, match="could not be recorded"):
        await agent.run("go", run_id="r")
    server.start()
    try:
        restarted, stopped, paid = results(await agent.run("go", run_id="r"))
    finally:
        server.remove()
    assert (restarted, "outcome is unknown" in stopped, paid) == ("restart", True, "pay")
    assert (calls, model.played) == (["restart", "stop", "pay"], [0, 1, 2, 3])


FILLS_THE_DISK = """
import os, resource, signal, sys
from backstay import Durable, create_deep_agent
from backstay.core import limits
from backstay.testing import Call, ScriptedModel

def fetch(n: int) -> str:
    print(n)
    return os.urandom(10_000).hex()

script = [*(Call("fetch", n=n) for n in range(20)), "done"]
agent = create_deep_agent(ScriptedModel(script), tools=[fetch], durable=Durable(sys.argv[1]))
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
agent.run_sync("go", run_id="r")
"""


@pytest.mark.slow
def test_a_run_stops_when_the_file_cannot_grow_and_resumes_later(tmp_path):
    assert backstay("token", "issue", "--store", tmp_path / "runs.db").returncode == 0
    first, error = python("-c", FILLS_THE_DISK, tmp_path / "runs.db", 350_000).communicate()
    assert "could not be recorded" in error
    second, error = python("-c", FILLS_THE_DISK, tmp_path / "runs.db", 10**9).communicate()
    assert (error, (first + second).split()) == ("", [str(n) for n in range(20)])


@pytest.mark.parametrize("steps", [250, pytest.param(1_000, marks=pytest.mark.exhaustive)])
@pytest.mark.slow
async def test_a_step_takes_little_more_disk_than_its_result(tmp_path, sqlite_template, steps):
    chance = random.Random(0)

    def fetch(n: int) -> str:
        return base64.b64encode(chance.randbytes(1536)).decode()

    agent = create_deep_agent(
        ScriptedModel([*(Call("fetch", n=n) for n in range(steps)), "done"]),
        tools=[fetch],
        durable=Durable(tmp_path / "runs.db"),
    )
    await agent.run("go")
    size, empty = sum(f.stat().st_size for f in tmp_path.iterdir()), sqlite_template.stat().st_size
    assert empty < 1_400_000  # a page for each table and index
    assert size - empty < 500_000 + 2_950 * steps  # the first part is for the log


@pytest.mark.anyio
async def test_a_write_ends_before_its_caller_does_however_often_that_is_cancelled():
    began, go_on, ended = threading.Event(), threading.Event(), threading.Event()
    writing = asyncio.create_task(
        Store().write(lambda tx: (began.set(), go_on.wait(), ended.set()))
    )
    await asyncio.to_thread(began.wait)
    for _ in range(5):
        writing.cancel()
        await asyncio.sleep(0)
    left_early = writing.done()
    go_on.set()
    await asyncio.wait([writing])
    assert (left_early, ended.is_set(), writing.cancelled()) == (False, True, True)


def test_a_postgres_database_with_lax_settings_is_used_safely(postgres_server):
    import psycopg

    url = postgres_server.new_database()
    with psycopg.connect(url, autocommit=True) as admin:
        name = admin.info.dbname
        admin.execute(f"ALTER DATABASE {name} SET synchronous_commit = off")
        admin.execute(f"ALTER DATABASE {name} SET client_encoding = 'LATIN1'")
    store = Store(url)
    asked = "SELECT current_setting('synchronous_commit'), ?::text"
    assert store.read_sync(lambda tx: tx.row(asked, "日本")) == ("on", "日本")
    store.close()


def test_sqlite_keeps_its_log_short_without_automatic_checkpoints(tmp_path):
    (link := tmp_path / "link.db").symlink_to(tmp_path / "runs.db")
    store, sizes = Store(link), []
    store.write_sync(lambda tx: tx.execute("CREATE TABLE filler (data BLOB)"))
    for _ in range(60):
        store.write_sync(lambda tx: tx.execute("INSERT INTO filler VALUES (randomblob(50000))"))
        sizes.append((tmp_path / "runs.db-wal").stat().st_size)
    assert store.read_sync(lambda tx: tx.value("PRAGMA wal_autocheckpoint")) == 0
    assert max(sizes[1:]) < 600_000
    store.close()
