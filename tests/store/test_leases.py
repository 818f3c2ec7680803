"""A dead driver is replaced at once. A silent one keeps its run until its lease times out."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from backstay import Durable, RunBusy, Store, create_deep_agent
from backstay.core.errors import InvalidConfig
from backstay.core.rejections import NotAllowed, ThreadBusy
from backstay.store import ledger, overview, pruning, runs
from backstay.testing import ScriptedModel
from backstay.workspace import folders
from tests.support.faults import DyingStore, Killed
from tests.support.helpers import command, python, wait_until

ALL = pytest.mark.parametrize("store", ["sqlite", "postgres", "pgbouncer"], indirect=True)

DRIVER = """
import asyncio, ctypes, os, subprocess, sys
from backstay.store import ledger, runs
from backstay.workspace import Store

async def main(store, child=""):
    async with store.workspace("w", actor="alice").turn("t1", run="r"):
        with store.heartbeat.lease() as lease, store.heartbeat.lease() as reservation:
            store.write_sync(runs.claim, "r", lease, task="go", origin="elsewhere")
            charge = ledger.Charge(reservation, "r", "r", None, "today", "m", ["run:r"])
            store.write_sync(ledger.reserve, charge, {"run:r": 9}, ledger.Ask(1, 1, 1, 1))
            if child == "command":
                subprocess.Popen(["cat"])
            if child == "fork" and not os.fork():
                os._exit(len(sys.stdin.read()))
            print("holding", flush=True)
            ctypes.PyDLL(None).sleep(120)  # which holds the GIL

asyncio.run(main(Store(sys.argv[1]), *sys.argv[2:]))
"""


@pytest.fixture
def drive():
    """Starts a process that takes the run `r` and falls silent."""
    started = []

    def drive(location, *arguments, container=False, env=None):
        line = ["-c", DRIVER, location, *arguments]
        if container:
            apart = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
            apart += ["--mount-proc"]
            if not shutil.which("unshare") or subprocess.run([*apart, "true"]).returncode:
                pytest.skip("this user cannot make a namespace of process ids")
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            started.append(subprocess.Popen([*apart, sys.executable, *line], **pipes))
        else:
            started.append(python(*line, stdin=subprocess.PIPE, stderr=None, env=env))
        assert started[-1].stdout.readline()
        return started[-1]

    yield drive
    for process in started:
        process.kill()
        process.communicate()


def make_overdue(store):
    store.write_sync(lambda tx: tx.execute("UPDATE backstay_leases SET renewed_at = 1"))


def is_live(store):
    """What all who look at the run agree on."""
    make_overdue(store)
    [listed] = json.loads(command("runs", "--json", "--store", store.location).stdout)
    with pytest.raises((NotAllowed, LookupError)) as undoing:
        folders.undo(store, "r")
    views = {
        "runs": listed["status"] == "running",
        "undo": "still running" in str(undoing.value),
        "console": bool(store.read_sync(overview.search, "default", status="running", limit=9)),
        "inbox": not store.read_sync(overview.stalled, "default", 9),
        "ledger": store.read_sync(ledger.standings, {"run:r": 9})[0].reserved == 1,
        "prune": not store.read_sync(pruning.old_runs, 0, unfinished=True),
        "orphaned": not store.read_sync(runs.recent, 9, status="interrupted"),
    }
    assert len(set(views.values())) == 1, views
    return views["runs"]


def has_lapsed(store):
    make_overdue(store)
    return bool(store.read_sync(runs.recent, 9, status="interrupted"))


async def take_turn(store):
    async with store.workspace("w", actor="bob").turn("t1", run="r"):
        pass


def agent(store):
    return create_deep_agent(ScriptedModel(["done"]), durable=Durable(store))


@ALL
@pytest.mark.parametrize("container", [False, True], ids=["here", "in a container"])
async def test_a_silent_driver_is_live_and_a_dead_one_is_not(store, drive, container, request):
    driver = drive(store.location, container=container)
    assert is_live(store)
    with pytest.raises(ThreadBusy):
        await take_turn(store)
    driver.kill()  # and nobody waits for it, so it stays a zombie
    if container and request.node.callspec.params["store"] == "pgbouncer":
        driver.communicate()
        assert is_live(store), "nothing tells of this death"
        return
    wait_until(lambda: has_lapsed(store), 10)
    assert not is_live(store)
    await take_turn(store)


@pytest.mark.slow
@pytest.mark.parametrize("is_overdue", [False, True])
async def test_a_second_caller_does_not_wait_for_a_silent_driver(store, drive, is_overdue):
    drive(store.location)
    store.write_sync(lambda tx: tx.execute("UPDATE backstay_runs SET origin = NULL"))
    if is_overdue:
        make_overdue(store)
    with pytest.raises(RunBusy):
        await agent(store).run("go", run_id="r")


@pytest.mark.parametrize("child", ["fork", "command"])
def test_a_child_that_outlives_the_driver_does_not_keep_its_lease(store, drive, child):
    driver = drive(store.location, child)
    driver.kill()
    wait_until(lambda: has_lapsed(store), 10)


@pytest.mark.parametrize("store", ["pgbouncer"], indirect=True)
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_process_with_the_dead_drivers_id_is_not_the_driver(store, drive):
    driver = drive(store.location)
    reuse = "UPDATE backstay_leases SET holder = replace(holder, ?, ?)"
    store.write_sync(lambda tx: tx.execute(reuse, f".{driver.pid}.", f".{os.getppid()}."))
    assert has_lapsed(store)


@pytest.mark.slow
def test_the_timeout_is_the_drivers_own(store, drive):
    drive(store.location, env={"BACKSTAY_LEASE_TIMEOUT": "1"})
    wait_until(lambda: store.read_sync(runs.recent, 9, status="interrupted"), 10)


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_deleting_the_lock_file_kills_nobody(store, drive):
    drive(store.location)
    Path(f"{store.location}-leases").unlink()
    assert is_live(store)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["restart", "crash"])
def test_a_server_that_went_down_says_nothing_of_its_clients(drive, own_server, how):
    store = Store(location := own_server.new_database())
    drive(location, container=True)
    if how == "restart":
        own_server.stop()
        own_server.start()
    else:  # the server then ends all sessions and recovers, but does not start anew
        os.kill(store.read_sync(lambda tx: tx.value("SELECT pg_backend_pid()")), signal.SIGKILL)
    make_overdue(store)
    assert not has_lapsed(Store(location, lease_timeout=7))  # which has not seen the outage


def test_a_driver_here_that_has_lost_its_connection_is_live(network, drive):
    drive(network.url)
    network.cut()
    store = Store(network.direct)
    sessions = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
    wait_until(lambda: store.read_sync(lambda tx: tx.value(sessions)) == 1)
    assert not has_lapsed(store)


async def test_a_live_process_gives_up_a_lease_that_it_could_not_release(store):
    with pytest.raises(Killed):
        await agent(DyingStore(store.location, 2, after_commit=False)).run("go", run_id="r")
    assert (await agent(store).run("go", run_id="r")).output == "done"


@pytest.mark.parametrize("value", ["soon", "0", "-1", "nan", "inf", "86401"])
def test_a_bad_timeout_is_refused(monkeypatch, value):
    with pytest.raises(InvalidConfig, match="lease_timeout is a number of seconds from 1 to"):
        Store(lease_timeout=value)
    monkeypatch.setenv("BACKSTAY_LEASE_TIMEOUT", value)
    with pytest.raises(InvalidConfig, match=f"BACKSTAY_LEASE_TIMEOUT .* not '{value}'"):
        Store()
