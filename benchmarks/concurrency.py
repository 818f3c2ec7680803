"""Many runs at once on one store: in one process, and in several.

    python -m benchmarks.concurrency [sqlite | postgres]

Every run is a deep agent's, with a model that has no latency, and all draw on one budget. This
process watches the leases meanwhile: a run whose lease lapses could be taken over by a rival.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from backstay import CostTracking, Durable, Store, create_deep_agent
from backstay.testing import Call, ScriptedModel
from benchmarks.speed_drivers import fetch
from tests.support import postgres
from tests.support.helpers import python

SHAPES = [(1, 200, 5), (8, 25, 5)]
"""Processes, runs in each, and tool calls in each run."""

_RUNNING = """
    SELECT r.id, coalesce(expires_at, 0) - {now}
    FROM backstay_runs r LEFT JOIN backstay_leases l ON l.id = r.lease WHERE status = 'running'
"""


@dataclass
class Figures:
    done: int
    errors: list[str]
    most_at_once: int
    lapsed: int
    least_lease_left: float


async def work(location, name, runs, calls):
    everyone = asyncio.Barrier(runs)

    async def first(_):
        await everyone.wait()
        return Call("fetch", n=0)

    script = [first, *(Call("fetch", n=n) for n in range(1, calls)), "done"]
    agent = create_deep_agent(
        ScriptedModel(script, model="anthropic:claude-sonnet-4-6"),
        tools=[fetch],
        cost_tracking=CostTracking(1_000, account="all"),
        durable=Durable(location),
    )

    async def run(number):
        try:
            await agent.run("go", run_id=f"{name}-{number}")
        except Exception as error:
            await everyone.abort()
            return repr(error)

    print("ready", flush=True)
    sys.stdin.read()
    errors = await asyncio.gather(*map(run, range(runs)))
    print(json.dumps(list(filter(None, errors))))


def measure(location, processes, runs, calls):
    store = Store(location)
    code = (
        "import asyncio, sys; from benchmarks.concurrency import work; "
        f"asyncio.run(work(*sys.argv[1:], {runs}, {calls}))"
    )
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.STDOUT}
    workers = [python("-c", code, location, name, **pipes) for name in range(processes)]
    try:
        for worker in workers:
            assert (line := worker.stdout.readline()) == "ready\n", line + worker.stdout.read()
        for worker in workers:
            worker.stdin.close()
        most, least = 0, {}
        while any(worker.poll() is None for worker in workers):
            running = store.read_sync(lambda tx: tx.rows(_RUNNING))
            most = max(most, len(running))
            least |= {run: min(left, least.get(run, left)) for run, left in running}
            time.sleep(0.05)
        errors = [error for worker in workers for error in json.loads(worker.stdout.read())]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
            worker.stdout.close()
    finished = "SELECT count(*) FROM backstay_runs WHERE status = 'done'"
    done = store.read_sync(lambda tx: tx.value(finished))
    store.close()
    lapsed = sum(left <= 0 for left in least.values())
    return Figures(done, errors, most, lapsed, min(least.values(), default=0))


def report(database, new_location):
    for processes, runs, calls in SHAPES:
        got = measure(new_location(), processes, runs, calls)
        print(
            f"{database}, {processes} x {runs} runs: {got.done} done, {got.most_at_once} at once, "
            f"{len(got.errors)} errors, {got.lapsed} leases lapsed (the closest had "
            f"{got.least_lease_left:.2f} s left)",
            *sorted(set(got.errors))[:3],
            sep="\n  ",
            flush=True,
        )


def main(databases):
    if "sqlite" in databases:
        with tempfile.TemporaryDirectory() as folder:
            report("SQLite", lambda: Path(tempfile.mkdtemp(dir=folder), "runs.db"))
    if "postgres" in databases:
        server = postgres.Server()
        try:
            report("PostgreSQL", server.new_database)
        finally:
            server.remove()


if __name__ == "__main__":
    os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    main(sys.argv[1:] or ["sqlite", "postgres"])
