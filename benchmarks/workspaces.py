"""Shared workspaces on SQLite with full sync, beside artifactr-ai 0.2.1 in the same run.

    python -m benchmarks.workspaces PYTHON

PYTHON is an interpreter, 3.12 or later, that has `artifactr-ai[sqlite]==0.2.1` installed.

Each commit is a read of the latest version and a one-line change to it, on a text of 2 KB unless
the row says otherwise. The eight writers are tasks in one process, on adjacent lines, and try again
after a conflict. A turn's start lasts until its first request, as the median of nine threads.
artifactr-ai has its default settings, under which a subscriber polls every 500 ms, and reads an old
version by listing the revisions.
"""

import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

from benchmarks.workspace_drivers import DRIVERS

WRITERS, EDITS_EACH, SIGNALS, THREADS = 8, 40, 60, 9


def document(lines):
    """Lines of 50 bytes, each with a counter of its own."""
    chance = random.Random(0)
    return "".join(f"{mark(n, 0)} {chance.randbytes(18).hex()}\n" for n in range(lines))


def mark(line, count):
    return f"[{line:04}:{count:05}]"


async def one_writer(driver, *_):
    await driver.create(document(40))
    began = time.perf_counter()
    for count in range(500):
        await driver.edit(mark(0, count), mark(0, count + 1))
    return {"Commits a second, one writer": 500 / (time.perf_counter() - began)}


async def eight_writers(driver, *_):
    await driver.create(document(40))
    conflicts = 0

    async def write(line):
        nonlocal conflicts
        count = 0
        while count < EDITS_EACH:
            try:
                await driver.edit(mark(line, count), mark(line, count + 1))
                count += 1
            except driver.conflict:
                conflicts += 1

    began = time.perf_counter()
    await asyncio.gather(*map(write, range(WRITERS)))
    took, text, total = time.perf_counter() - began, await driver.read(), WRITERS * EDITS_EACH
    return {
        "Commits a second, 8 writers": total / took,
        "  attempts that conflict, %": 100 * conflicts / (conflicts + total),
        "  lines with a lost update": sum(mark(n, EDITS_EACH) not in text for n in range(WRITERS)),
    }


async def long_history(driver, _, file):
    await driver.create(document(2000))
    lines = random.Random(0).sample(range(2000), 1000)
    for line in lines:
        await driver.edit(mark(line, 0), mark(line, 1))
    size, times = sum(each.stat().st_size for each in file.parent.iterdir()), []
    for version in range(32, 1000, 60):
        began = time.perf_counter()
        text = await driver.read(version)
        times.append(time.perf_counter() - began)
        assert text.count(":00001]") == version - 1
    return {
        "MB for 1,000 one-line edits of 100 KB": size / 1e6,
        "ms to read an old version, median": 1000 * median(times),
    }


async def subscriber(driver, name, file):
    await driver.create(document(40))
    chance, sent = random.Random(0), []
    with start(sys.executable, name, "listen", file) as listener:
        listener.stdout.readline()
        for count in range(SIGNALS):
            await asyncio.sleep(chance.uniform(0.02, 0.1))
            sent.append(time.time())
            await driver.edit(mark(0, count), mark(0, count + 1))
        heard = json.load(listener.stdout)
    delays = [end - began for began, end in zip(sent, heard, strict=True)]
    return {"ms to a subscriber in another process, p95": 1000 * quantiles(delays, n=20)[-1]}


async def listen(driver, *_):
    log, heard = await driver.subscribe(), []
    print(flush=True)
    while len(heard) < SIGNALS:
        await anext(log)
        heard.append(time.time())
    await log.aclose()
    return heard


async def starting_a_turn(driver, *_):
    """Each thread's second turn, which in the long log has all 10,000 edits to catch up on."""
    from pydantic_ai.messages import ModelResponse, TextPart
    from pydantic_ai.models.function import FunctionModel

    asked = []

    async def model(messages, info):
        asked.append(time.perf_counter())
        return ModelResponse([TextPart("Done.")])

    async def wait_for_request(turn):
        began = time.perf_counter()
        await turn()
        return 1000 * (asked[-1] - began)

    await driver.create(document(40))
    turns = [await driver.agent(FunctionModel(model), f"thread {n}") for n in range(2 * THREADS)]
    for turn in turns:
        await turn()
    empty = median([await wait_for_request(turn) for turn in turns[:THREADS]])
    for count in range(10_000):
        await driver.edit(mark(0, count), mark(0, count + 1))
    long = median([await wait_for_request(turn) for turn in turns[THREADS:]])
    return {
        "ms to start a turn after 10,000 edits": long,
        "  times that after none": long / empty,
    }


TRIALS = [one_writer, eight_writers, long_history, subscriber, starting_a_turn]


def start(python, name, trial, file):
    command = [python, "-m", "benchmarks.workspaces", name, trial, file]
    return subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1])


async def work(name, trial, file):
    driver = DRIVERS[name]()
    await driver.open(file, trial)
    try:
        run = {each.__name__: each for each in [*TRIALS, listen]}[trial]
        print(json.dumps(await run(driver, name, Path(file))))
    finally:
        await driver.close()


def measure(python, name, trial):
    with tempfile.TemporaryDirectory() as folder:
        process = start(python, name, trial.__name__, Path(folder, "store.db"))
        return json.loads(process.communicate()[0])


def compare(peer):
    print(f"{'':44} {'Backstay':>9} {'artifactr':>9} {'ratio':>7}")
    for trial in TRIALS:
        ours, theirs = measure(sys.executable, "backstay", trial), measure(peer, "artifactr", trial)
        for row, value in ours.items():
            ratio = f"{value / theirs[row]:7.3f}" if theirs[row] else ""
            print(f"{row:44} {value:9.2f} {theirs[row]:9.2f} {ratio}", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [name, trial, file]:
            asyncio.run(work(name, trial, file))
        case [peer] if Path(peer).is_file():
            compare(Path(peer).absolute())
        case _:
            sys.exit(__doc__)
