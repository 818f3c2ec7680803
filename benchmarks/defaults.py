"""What the default capabilities hold to: a shared budget, real prices, real loops, a small prompt.

python -m benchmarks.defaults DATA_FOLDER
"""

import argparse
import asyncio
import gzip
import json
import os
import tempfile
from collections import Counter
from pathlib import Path

from backstay import (
    Approvals,
    ArtifactWorkspace,
    DeepAgentDeps,
    Durable,
    LocalBackend,
    Session,
    Store,
    create_deep_agent,
)
from tests.support import wire
from tests.support.helpers import python
from tests.support.provider import Provider
from tests.support.recorded import most_repeats, priced, warned_and_stopped
from tests.support.spender import talking


def account(processes):
    with Provider(talking(100), delay=0.02) as provider, tempfile.TemporaryDirectory() as folder:
        command = ("-m", "tests.support.spender", f"{folder}/runs.db", 20 // processes)
        started = [python(*command, env=provider.env()) for _ in range(processes)]
        assert [process.communicate()[1] for process in started] == [""] * processes
    print(f"20 runs on $1, {processes} process(es): ${provider.bill:.4f} in", end=" ")
    print(len(provider.served), "requests")


async def prices(turns):
    counted, recorded = await priced(turns)
    print(f"counted ${counted:.6f} of a recorded ${recorded:.6f}: {counted / recorded - 1:+.4%}")


async def loops(name, runs):
    total, warned, stopped = Counter(), Counter(), Counter()
    for run in runs:
        group = next(label for least, label in REPEATS if most_repeats(run) >= least)
        was_warned, was_stopped = await warned_and_stopped(run)
        total[group] += 1
        warned[group] += was_warned
        stopped[group] += was_stopped
    for _, group in REPEATS:
        if total[group]:
            print(f"{name}, {group} in a row: {total[group]} runs,", end=" ")
            print(f"{warned[group]} warned, {stopped[group]} stopped")


REPEATS = [(8, "8 or more"), (5, "5 to 7"), (3, "3 or 4"), (0, "at most 2")]


async def prompt():
    with tempfile.TemporaryDirectory() as folder:
        store = Store(f"{folder}/runs.db")
        session = await Session.start(store.workspace("w", actor="ada"), thread="t")
        for name, deps, more in (
            ("in memory", DeepAgentDeps(), []),
            ("in a folder", DeepAgentDeps(LocalBackend(folder, commands=True)), [Approvals()]),
            ("in a shared workspace", session, [Approvals(), ArtifactWorkspace()]),
        ):
            with Provider(["done"]) as provider:
                agent = create_deep_agent(
                    provider.model(), capabilities=more, durable=Durable(store)
                )
                await agent.run("go", deps=deps)
            body = provider.exchanges[0].body
            system, tools = (sum(map(wire.tokens, body[part])) for part in ("system", "tools"))
            sizes = {tool["name"]: wire.tokens(tool) for tool in body["tools"]}
            print(f"{name}: instructions {system} + tools {tools} = {system + tools}", sizes)


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    folder = parser.parse_args().data

    def read(name):
        with gzip.open(folder / f"{name}.jsonl.gz") as file:
            return [json.loads(line) for line in file]

    await prompt()
    for processes in (1, 4):
        account(processes)
    await prices(read("runs-coding")[0]["turns"])
    for name in ("runs-repair", "runs-airline", "runs-coding"):
        await loops(name, read(name))


if __name__ == "__main__":
    os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    asyncio.run(main())
