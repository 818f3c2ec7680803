"""Search, start-up, resume and storage, each beside a baseline that is measured in the same run."""

import asyncio
import base64
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from pydantic_ai.capabilities import AbstractCapability

from backstay import DeepAgentDeps, Durable, LocalBackend, create_deep_agent
from backstay.guards import Redact
from backstay.testing import Call, ScriptedModel
from tests.support import postgres


def seconds(*command):
    times = []
    for _ in range(7):
        began = time.perf_counter()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        times.append(time.perf_counter() - began)
    return median(times)


def row(name, ours, baseline_name, baseline, unit="s"):
    print(f"{name:42} {ours:6.2f} {unit:2} {ours / baseline:6.1f} x {baseline_name}")


async def search(folder):
    for number in range(10_000):
        file = folder / f"package{number % 400}" / f"module{number}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"def function_{number}(argument):\n    return argument + 1\n" * 60)
    (folder / ".gitignore").write_text("*.pyc\nbuild/\n.venv/\n")
    times = []

    class Stopwatch(AbstractCapability):
        async def wrap_tool_execute(self, ctx, *, call, tool_def, args, handler):
            began = time.perf_counter()
            result = await handler(args)
            times.append(time.perf_counter() - began)
            assert "module9999.py" in result
            return result

    model = ScriptedModel([Call("grep", pattern=r"function_9999\b"), "done"])
    agent = create_deep_agent(model, capabilities=[Stopwatch()], durable=Durable(f"{folder}.db"))
    for _ in range(5):
        await agent.run("go", deps=DeepAgentDeps(LocalBackend(folder)))
    baseline = seconds("grep", "-rnE", r"function_9999\b", folder, "-l")
    row("grep, 10,000 files of 3 KB", median(times), "grep -r", baseline)
    for _ in range(5):  # a new one each time, since it remembers the texts that it has seen
        redact = Redact(["sk-ant-api03-" + "aB3_" * 24])
        await agent.run("go", deps=DeepAgentDeps(LocalBackend(folder)), capabilities=[redact])
    row("the same, masked as by the command", median(times[5:]), "unmasked", median(times[:5]))


async def long_run(store):
    chance = random.Random(0)

    def fetch(n: int) -> str:
        return base64.b64encode(chance.randbytes(1536)).decode()

    model = ScriptedModel([*(Call("fetch", n=n) for n in range(1000)), "done"])
    await create_deep_agent(model, tools=[fetch], durable=Durable(store)).run("go", run_id="long")


async def reports(store, database):
    for _ in range(19):  # with the long one, a full list
        await create_deep_agent(ScriptedModel(["done"]), durable=Durable(store)).run("go")
    python = seconds(sys.executable, "-c", "")
    for command in (["runs"], ["show", "long"]):
        took = seconds(sys.executable, "-m", "backstay", *command, "--store", store)
        row(f"backstay {command[0]}, {database}", took, "starting Python", python)


async def on_sqlite(folder):
    await long_run(folder / "runs.db")
    size = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
    row("store, 1,000 steps of 2 KB", size, "the results' own size", 2.048, "MB")
    await reports(folder / "runs.db", "SQLite")


async def on_postgres():
    server = postgres.Server()
    try:
        await long_run(url := server.new_database())
        await reports(url, "PostgreSQL")
    finally:
        server.remove()


HANGS = """
import sys, time
from backstay import Durable, create_deep_agent
from backstay.testing import ScriptedModel
model = ScriptedModel([lambda _: print(flush=True) or time.sleep(60)])
create_deep_agent(model, durable=Durable(sys.argv[1])).run_sync("go", run_id="r")
"""


async def takeover(store):
    agent = create_deep_agent(ScriptedModel(["done"]), durable=Durable(store))
    with subprocess.Popen([sys.executable, "-c", HANGS, store], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
    began = time.perf_counter()
    await agent.run("go", run_id="r")
    row("from SIGKILL to the next live request", time.perf_counter() - began, "the lease", 1.5)


async def main():
    os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        await search(Path(folder, "tree"))
        await on_sqlite(Path(folder, "store"))
        await on_postgres()
        await takeover(Path(folder, "killed.db"))


if __name__ == "__main__":
    asyncio.run(main())
