"""What the store costs when many runs share it.

    python -m benchmarks.throughput [trips | account | runs]

trips: the round trips to PostgreSQL for a step, and for a run without tool steps.
account: the requests a second that threads reserve and settle on one account, over a slow network.
runs: the runs a second when many start together, beside DBOS. Each side has a process of its own.

PostgreSQL runs without `fsync`, and CPU leaves out its server. The network is a relay that adds
2 ms to each round trip. The counts leave out the heartbeat, which takes four round trips a second
in each process. DBOS runs a plain agent with no budget, as a workflow that is called directly.
"""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal
from uuid import uuid4

from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from backstay import CostTracking, Durable, Price, Store, create_deep_agent
from backstay.core.money import to_units
from backstay.runtime.budget import Payer
from backstay.store import ledger
from tests.support import postgres
from tests.support.helpers import python

RUNS, STEPS, LATENCY = 200, 5, 0.2
THREADS, REQUESTS, DELAY = 8, 50, 0.002
BUDGETS = [100_000, 50]
"""In dollars. Under the second, a reservation's size depends on those of the others."""

# These come with time, or as a connection opens or closes, and not with a step.
_UPKEEP = re.compile(rb"^[\0X]|pg_backend_pid|stop_by IS NOT NULL|pg_stat_get_activity")


async def look_up(page: int) -> str:
    """Look up a page."""
    return f"Nothing on page {page}."


def model(steps, latency):
    async def answer(messages, _):
        await asyncio.sleep(latency)
        made = sum(isinstance(message, ModelResponse) for message in messages)
        part = TextPart("done") if made == steps else ToolCallPart("look_up", {"page": made})
        return ModelResponse([part], usage=RequestUsage(input_tokens=1_000, output_tokens=50))

    return FunctionModel(answer, model_name="bench")


def backstay_run(location, steps=STEPS, latency=LATENCY):
    cost = CostTracking(BUDGETS[0], account="all", prices={"bench": Price(input=3, output=15)})
    agent = create_deep_agent(
        model(steps, latency), tools=[look_up], cost_tracking=cost, durable=Durable(location)
    )

    async def run():
        return (await agent.run("go", run_id=uuid4().hex)).output

    return run


def dbos_run(location):
    """A plain agent with no budget, as a workflow that is called directly."""
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    url = location if "://" in location else f"sqlite:///{location}"
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    tools = [DBOS.step()(look_up)]
    agent = Agent(model(STEPS, LATENCY), name="bench", tools=tools, capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def run():
        return (await agent.run("go")).output

    DBOS.launch()
    return run


async def round_trips(network):
    """For a run without tool steps, and for each step more."""
    store = Store(network.url)

    async def count(steps):
        sent = []
        network.on_send = sent.append
        await backstay_run(store, steps, latency=0)()
        return sum(not _UPKEEP.search(message) for message in sent)

    await count(0)  # makes the tables
    bare = await count(0)
    return bare, (await count(STEPS) - bare) / STEPS


def requests_per_second(network, budget):
    store = Store(network.url)
    ask = ledger.Ask(*(to_units(Decimal(usd)) for usd in ("0.003", "0.01", "0.06", "1")))

    async def spend(requests):
        payer = Payer(store, uuid4().hex, "all", None, Decimal(budget), None, "default", False)
        for _ in range(requests):
            async with payer.reserving("bench", ask) as reservation:
                await reservation.settle("bench", Decimal("0.004"), ledger.Tokens(1_000, 50))

    def together(requests):
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(asyncio.run, [spend(requests) for _ in range(THREADS)]))

    together(2)  # opens the connections
    network.delay, began = DELAY, time.perf_counter()
    together(REQUESTS)
    return THREADS * REQUESTS / (time.perf_counter() - began)


async def time_runs(run):
    await run()  # makes the tables
    began, cpu = time.perf_counter(), time.process_time()
    assert await asyncio.gather(*(run() for _ in range(RUNS))) == ["done"] * RUNS
    cpu_ms = 1_000 * (time.process_time() - cpu) / RUNS
    print(RUNS / (time.perf_counter() - began), cpu_ms, flush=True)
    os._exit(0)  # without waiting for DBOS's threads


def runs_per_second(side, location):
    """Also the CPU of a run in ms, without the database server's."""
    code = "import sys; from benchmarks.throughput import *; "
    code += f"asyncio.run(time_runs({side}_run(sys.argv[1])))"
    with python("-c", code, location, fresh=True, stderr=subprocess.STDOUT) as process:
        output = process.stdout.read()
    assert process.returncode == 0, output
    return map(float, output.split()[-2:])


def report(measures, server, folder):
    if "trips" in measures:
        with closing(postgres.Network(server.new_database())) as network:
            bare, step = asyncio.run(round_trips(network))
        print(f"Round trips: {step:g} a step, {bare} for a run without tool steps")
    for budget in BUDGETS if "account" in measures else ():
        with closing(postgres.Network(server.new_database())) as network:
            rate = requests_per_second(network, budget)
        print(f"One account of ${budget:,}: {rate:.0f} requests a second")
    places = {"SQLite": lambda: f"{folder}/{uuid4().hex}.db", "PostgreSQL": server.new_database}
    for name, new in places.items() if "runs" in measures else ():
        ours, our_cpu = runs_per_second("backstay", new())
        theirs, their_cpu = runs_per_second("dbos", new())
        print(
            f"{name}: {ours:.1f} runs a second over DBOS's {theirs:.1f} is {ours / theirs:.2f}. "
            f"CPU for a run: {our_cpu:.0f} ms and {their_cpu:.0f} ms"
        )


def main(measures):
    server = postgres.Server()
    try:
        with tempfile.TemporaryDirectory() as folder:
            report(measures, server, folder)
    finally:
        server.remove()


if __name__ == "__main__":
    os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    main(sys.argv[1:] or ["trips", "account", "runs"])
