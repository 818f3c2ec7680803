"""How soon a worker goes on with a run, and what waiting runs cost it, beside DBOS.

    python -m benchmarks.worker

Each side's worker is a process of its own, which prints the time when a run goes on.
"""

import asyncio
import os
import random
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from backstay import Approvals, Request, Sleep, Store, WaitFor, Worker, create_deep_agent
from backstay.store import requests, runs, schedule
from backstay.testing import Call, ScriptedModel
from tests.support import postgres
from tests.support.helpers import python

ROUNDS, KILLS, WAITING, PEER_WAITING, IDLE_SECONDS = 9, 3, 10_000, 1_000, 10


async def pay() -> str:
    return "paid"


async def wait(key: str) -> str:
    raise WaitFor(key)


async def rest() -> str:
    raise Sleep(0.5)


async def hang() -> str:
    print("hanging", flush=True)
    await asyncio.Future()


def go_on(_):
    print(time.time(), flush=True)
    return "done"


def worker_on(store):
    calls = {"answer": Call("pay"), "signal": Call("wait", key="k"), "timer": Call("rest")}
    tasks = {name: [call, go_on] for name, call in (calls | {"kill": Call("hang")}).items()}
    agent = create_deep_agent(
        ScriptedModel([], tasks=tasks),
        name="a",
        tools=[pay, wait, rest, hang],
        capabilities=[Approvals("pay")],
    )
    return Worker(store, [agent])


def dbos_on(location):
    from dbos import DBOS

    url = location if "://" in location else f"sqlite:///{location}"
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})

    @DBOS.workflow()
    async def waiter():
        await DBOS.recv_async(timeout_seconds=3_600)
        print(time.time(), flush=True)

    DBOS.launch()
    return DBOS, waiter


@contextmanager
def process(side, location):
    with python("-m", "benchmarks.worker", side, location, stdin=-1, stderr=None) as started:
        try:
            yield started
        finally:
            started.kill()


def usage(pid):
    """Resident megabytes, threads and seconds of CPU."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    tasks = Path(f"/proc/{pid}/task").iterdir()
    cpu = sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9
    return int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 1e6, int(fields[17]), cpu


def idle(pid, before):
    time.sleep(2)
    began = usage(pid)
    time.sleep(IDLE_SECONDS)
    memory, threads, cpu = usage(pid)
    share = (cpu - began[2]) / IDLE_SECONDS
    return f"{memory - before[0]:+.1f} MB, {threads - before[1]:+} threads, {share:.1%} of a core"


def park(tx, numbers):
    """The rows of runs that wait, without their journals, which a worker does not read."""
    for run in (f"parked-{number}" for number in numbers):
        runs.claim(tx, run, run, task="Wait.", origin="")
        schedule.add(tx, run, "agent:a")
        now = time.time()
        requests.create(tx, Request(run, run, run, 1, "sleep", "rest", {}, now, now + 86_400), 0)
        schedule.release(tx, run, run, "waiting", {}, schedule.Next(awaits=[run]))


async def ours(location):
    store = Store(location)
    client = worker_on(store)

    async def wake(kind):
        run_id = await client.submit("a", kind)
        while not (waits := (await store.run(run_id)).waits):
            await asyncio.sleep(0.02)
        began = waits[0].expires_at
        if kind != "timer":
            await asyncio.sleep(0.2 + random.random() / 10)
            began = time.time()
            await (store.signal("k") if kind == "signal" else store.approve(waits[0].id, by="a"))
        took = float(worker.stdout.readline()) - began
        await client.wait(run_id)
        return took

    with process("ours", location) as worker:
        await wake("signal")
        before = usage(worker.pid)
        for start in range(0, WAITING, 250):
            await store.write(park, range(start, start + 250))
        print(f"  {WAITING:,} waiting: {idle(worker.pid, before)}")
        for kind in ("answer", "signal", "timer"):
            times = [await wake(kind) for _ in range(ROUNDS)]
            print(f"  {kind}: {median(times):.2f} s, at worst {max(times):.2f}")
    times = []
    for _ in range(KILLS):
        with process("ours", location) as doomed:
            await client.submit("a", "kill")
            doomed.stdout.readline()
            with process("ours", location) as heir:
                await client.wait(await client.submit("a", "timer"))
                await asyncio.sleep(2)
                doomed.kill()
                began = time.time()
                while (at := float(heir.stdout.readline())) < began:
                    pass
                times.append(at - began)
                await asyncio.sleep(0.5)
    print(f"  kill: {median(times):.2f} s, at worst {max(times):.2f}")


def theirs(location):
    from dbos import DBOSClient

    def start(count):
        print(count, file=worker.stdin, flush=True)
        return worker.stdout.readline().strip()

    with process("dbos", location) as worker:
        times, first = [], start(1)
        url = location if "://" in location else f"sqlite:///{location}"
        client = DBOSClient(system_database_url=url)
        for number in range(ROUNDS):
            workflow = start(1) if number else first
            time.sleep(0.2 + random.random())
            began = time.time()
            client.send(workflow, "go")
            times.append(float(worker.stdout.readline()) - began)
        print(f"  DBOS, send: {median(times):.2f} s")
        before = usage(worker.pid)
        start(PEER_WAITING)
        print(f"  DBOS, {PEER_WAITING:,} waiting: {idle(worker.pid, before)}")
        client.destroy()


async def serve_dbos(location):
    dbos, waiter = dbos_on(location)
    while line := await asyncio.to_thread(sys.stdin.readline):
        handles = [await dbos.start_workflow_async(waiter) for _ in range(int(line))]
        print(handles[0].workflow_id, flush=True)


def main():
    server = postgres.Server()
    try:
        with tempfile.TemporaryDirectory() as folder:
            files = iter([f"{folder}/ours.db", f"{folder}/theirs.db"])
            for name, new in (("SQLite", files.__next__), ("PostgreSQL", server.new_database)):
                print(name)
                asyncio.run(ours(new()))
                theirs(new())
    finally:
        server.remove()


if __name__ == "__main__":
    os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    match sys.argv[1:]:
        case ["ours", location]:
            asyncio.run(worker_on(Store(location)).run())
        case ["dbos", location]:
            asyncio.run(serve_dbos(location))
        case _:
            main()
