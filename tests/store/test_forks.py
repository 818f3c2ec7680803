"""A process that has used a store can fork, and either side can go on or exit."""

import os
import sqlite3
import subprocess
from contextlib import closing
from textwrap import dedent

import pytest

from backstay.store import events, runs
from tests.support.helpers import python

PRELUDE = """
import asyncio, gc, multiprocessing, os, sys, threading, time
from backstay import Durable, Store, StoreError, create_deep_agent
from backstay.store import events
from backstay.testing import Call, ScriptedModel

forking = multiprocessing.get_context("fork")
store = Store(sys.argv[1])

def work() -> str:
    return "worked"

def run(run_id, tool=work, durable=True):
    model = ScriptedModel([Call(tool.__name__), "done"])
    agent = create_deep_agent(model, tools=[tool], durable=durable and Durable(store))
    return agent.run_sync("go", run_id=run_id).output

def log(kind):
    return store.write_sync(events.append, "log", kind, {})
"""


def play(store, script, **env):
    """What the script and its children print, once all have exited."""
    with python("-c", PRELUDE + dedent(script), store.location, env=env) as process:
        try:
            out, err = process.communicate(timeout=60)
        except subprocess.TimeoutExpired:
            process.kill()
            raise
    assert (process.returncode, err) == (0, "")
    if not store.name.startswith("postgres"):
        with closing(sqlite3.connect(store.name)) as file:
            assert file.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    return out.split()


def statuses(store):
    return {run.id: run.status for run in store.read_sync(runs.recent, 100)}


def logged(store):
    return [event.kind for event in store.read_sync(events.read, "log")]


@pytest.mark.parametrize("ending", ["sys.exit()", "store.close()", "store = None; gc.collect()"])
def test_a_child_goes_on_after_its_parent(store, ending):
    script = f"""
        log("parent")
        (started, tell_parent), (gone, tell_child) = os.pipe(), os.pipe()
        if os.fork():
            os.read(started, 1)
            {ending}
            os.close(tell_child)
            os.wait()
        else:
            os.close(tell_child)
            log("early")
            os.write(tell_parent, b"x")
            os.read(gone, 1)
            log("late")
            os._exit(0)
    """
    play(store, script)
    assert logged(store) == ["parent", "early", "late"]


def test_a_parent_goes_on_after_its_child(store):
    script = """
        run("before")
        if not os.fork():
            store.close()
            run("child")
            sys.exit()
        os.wait()
        run("after")
    """
    play(store, script)
    assert statuses(store) == dict.fromkeys(["before", "child", "after"], "done")


@pytest.mark.slow
def test_a_pool_whose_workers_come_and_go(store):
    script = """
        run("first")
        with forking.Pool(3, maxtasksperchild=2) as pool:
            results = pool.map_async(run, map(str, range(12)), chunksize=1)
            run("meanwhile")
            store.close()
            print(*results.get())
    """
    assert play(store, script) == ["done"] * 12
    assert list(statuses(store).values()) == ["done"] * 14


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_a_child_does_not_run_on_its_parents_event_loop(store):
    script = """
        loops = []

        async def note() -> None:
            loops.append(asyncio.get_running_loop())

        run("parent", note)
        if not os.fork():
            run("child", note)
            print(loops[0] is loops[1], flush=True)
            os._exit(0)
        os.wait()
    """
    assert play(store, script) == ["False"]


@pytest.mark.slow
def test_forks_while_other_threads_write(store):
    script = """
        def write():
            while not done.is_set():
                with store.heartbeat.lease():
                    asyncio.run(store.write(events.append, "noise", "x", {}))

        done = threading.Event()
        threads = [threading.Thread(target=write) for _ in range(3)]
        for thread in threads:
            thread.start()
        for _ in range(15):
            if not os.fork():
                with store.heartbeat.lease():
                    asyncio.run(store.write(events.append, "log", "child", {}))
                os._exit(0)
            os.wait()
        done.set()
    """
    play(store, script)
    assert logged(store) == ["child"] * 15


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_the_runs_of_a_tools_workers_are_their_own(store, kind):
    script = f"""
        def job(run_id):
            model = ScriptedModel([Call("work"), run_id])
            agent = create_deep_agent(model, tools=[work], durable=Durable(store))
            return asyncio.run(agent.run("go")).output

        {kind} spread() -> str:
            global pool
            pool = forking.Pool(2)
            print(*pool.map(job, "abcd", chunksize=1))
            return "spread"

        print(run("r", spread), *pool.map(job, "ef"))
        pool.terminate()
    """
    assert play(store, script) == [*"abcd", "done", *"ef"]
    assert list(statuses(store).values()) == ["done"] * 7


def test_a_child_that_exits_through_its_parents_run_leaves_that_alone(store):
    script = """
        from backstay.store import runs
        with store.heartbeat.lease() as lease:
            store.write_sync(runs.claim, "r", lease, task="go", origin="here")
            ending = "interrupted"
            try:
                if not os.fork():
                    sys.exit()
                os.wait()
                ending = "done"
            finally:
                store.write_sync(runs.release, "r", lease, ending, {})
    """
    play(store, script)
    kinds = [event.kind for event in store.read_sync(events.read, runs.stream("r"))]
    assert kinds == ["started", "done"]


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_a_child_that_was_forked_inside_a_transaction_is_refused(store):
    script = """
        def write(tx):
            events.append(tx, "log", "parent", {})
            if not os.fork():
                try:
                    log("child")
                except StoreError as error:
                    print("forked" in str(error))
                sys.exit()
            os.wait()

        store.write_sync(write)
    """
    assert play(store, script) == ["True"]
    assert logged(store) == ["parent"]


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_the_scratch_store_lasts_until_the_last_of_a_family_exits(store, tmp_path):
    script = """
        from backstay.store.store import scratch_store
        scratch_store().write_sync(events.append, "log", "parent", {})
        gone, tell_child = os.pipe()
        if not os.fork():
            os.close(tell_child)
            os.read(gone, 1)
            print(run("r", durable=False), scratch_store().read_sync(events.last, "log"))
    """
    assert play(store, script, TMPDIR=str(tmp_path)) == ["done", "1"]
    assert os.listdir(tmp_path) == []


def test_a_child_reads_values_whatever_other_threads_were_reading(local):
    script = """
    import signal
    from backstay.core.codec import pack, unpack

    def read():
        while True:
            unpack(stored)

    sys.setswitchinterval(0.0001)
    stored = pack("value")
    for _ in range(3):
        threading.Thread(target=read, daemon=True).start()
    for _ in range(20):
        if not (child := os.fork()):
            signal.alarm(10)
            os._exit(unpack(stored) != "value")
        assert os.waitpid(child, 0)[1] == 0
    print("read", flush=True)
    os._exit(0)
    """
    local.location = local.name
    assert play(local, script, PYTHONWARNINGS="ignore") == ["read"]
