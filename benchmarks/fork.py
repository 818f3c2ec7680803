"""The size of the store after `speed_drivers`' job, and the time that looking back at it takes.

python -m benchmarks.fork [N]
"""

import asyncio
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from backstay import Durable, Store, create_deep_agent
from backstay.store import sent
from benchmarks import speed_drivers


@contextmanager
def timed(name):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print(
        f"{name:50}{time.perf_counter() - wall:6.2f} s, {time.process_time() - cpu:5.2f} s of CPU"
    )


async def main(steps=1_000):
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder, "runs.db"))

        async def run(run_id, last_page):
            model = speed_drivers.pydantic_model(speed_drivers.Job("resume", last_page, folder))
            agent = create_deep_agent(model, tools=[speed_drivers.fetch], durable=Durable(store))
            assert (await agent.run("go", run_id=run_id)).output == "done"

        with timed(f"The run of {steps:,} steps"):
            await run("job", steps)
        print(f"Its store has {sum(f.stat().st_size for f in Path(folder).iterdir()) / 1e6:.2f} MB")
        with timed("Reading its last request"):
            await store.read(sent.request, "job", steps)
        for at in (steps, steps - 1, steps // 2 + 50):
            with timed(f"A fork at step {at:,}"):
                fork = await store.fork("job", at=at)
            with timed("  and driving it to its first live answer"):
                await run(fork.id, at)


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
