"""The CPU time of each feature through each interface, at its usual size and at ten times that.

    python -m benchmarks.features [steps] [commands] [lists] [batch] [workspace] [airflow]

Files, rows and prompts are taken from Python's standard library. The command's times are those of
its whole process. HTTP is served in this process, so its times include the client's. `airflow`
needs the environment that `.ci/airflow` builds, and is left out unless it is named.
"""

import asyncio
import json
import os
import resource
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from contextlib import asynccontextmanager, chdir, contextmanager
from inspect import isawaitable
from itertools import cycle, islice
from pathlib import Path

import backstay
from backstay import DeepAgentDeps, Durable, LocalBackend, Store, create_deep_agent
from backstay.guards import Redact
from backstay.testing import Call, ScriptedModel, replay

ROOT, LIBRARY = Path(__file__).parents[1], Path(sysconfig.get_path("stdlib"))
AGENT = "--agent benchmarks.features:agent"  # so what only some groups need is imported in them
times = defaultdict(list)


def cpu():
    both = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return sum(sum(resource.getrusage(whose)[:2]) for whose in both)


@contextmanager
def timed(feature, interface):
    began = cpu()
    yield
    times[feature, interface].append(cpu() - began)


def command(*arguments):
    line = [sys.executable, "-m", "backstay", *map(str, arguments), "--store", "runs.db"]
    done = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


async def row(feature, *, python=None, line=None, http=None, reads=True):
    """Time a feature wherever it exists. What only reads is first called once, for its imports."""
    calls = {"Python": python, "command": line and (lambda: command(*line.split())), "HTTP": http}
    for interface, call in calls.items():
        if call and reads and interface != "command":
            await call()
        if call:
            with timed(feature, interface):
                if isawaitable(result := call()):
                    await result


@asynccontextmanager
async def served(store, worker=None):
    import httpx2
    from fastapi import FastAPI

    from backstay.console import Caller, router

    app = FastAPI()
    app.include_router(router(store, auth=lambda: Caller("me"), worker=worker))
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as client:

        async def api(method, path, **body):
            url = f"http://localhost/api/{path}"
            return (await client.request(method, url, json=body or None)).raise_for_status().json

        await api("GET", "agents")
        yield api


def texts(count, size=4_000):
    whole = "".join(file.read_text(errors="replace") for file in sorted(LIBRARY.glob("*.py")))
    pieces = [whole[at : at + size] for at in range(0, len(whole), size)]
    return [f"# file {n}\n{text}" for n, text in enumerate(islice(cycle(pieces), count))]


def name(n):
    return f"package{n // 10}/module{n}.py"


def project(folder, files):
    for n, text in enumerate(texts(files)):
        Path(folder, name(n)).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name(n)).write_text(text)
    subprocess.run(["git", "init", "-q", folder], check=True)
    return folder


def play(calls):
    """Set the script of `agent`, here and in the command's processes."""
    Path("script.json").write_text(json.dumps(calls))


def agent(**options):
    script = [Call(tool, **args) for tool, args in json.loads(Path("script.json").read_text())]
    model = ScriptedModel([*script, "Done."], model="anthropic:claude-sonnet-4-6")
    return create_deep_agent(model, name="agent", **options)


def masked():
    """The agent as the command runs it."""
    return agent(capabilities=[Redact()], durable=Durable("runs.db"))


async def steps(scale):
    """30 steps that read and edit 15 files"""
    size, store = 30 * scale, Store("runs.db")
    edit = {"old_string": "# file ", "new_string": "# File "}
    pair = ("read", {}), ("edit", edit)
    play([(tool, {"file_path": name(n), **args}) for n in range(size // 2) for tool, args in pair])
    deps = {it: DeepAgentDeps(LocalBackend(project(it, size // 2))) for it in ("py", "cli", "web")}
    worker = backstay.Worker(store, [masked()], deps=lambda run: deps["web"])
    await row(
        "a durable run",
        python=lambda: masked().run("Go.", run_id="py", deps=deps["py"]),
        line=f"run Go. --id cli --dir cli {AGENT}",
        reads=False,
    )
    async with served(store, worker) as api:
        with timed("a durable run", "HTTP"):
            async with worker:
                web = (await api("POST", "tasks", text="Go."))()["id"]
                assert (await worker.wait(web)).status == "done"

        def get(path):
            return lambda: api("GET", path)

        await row("show", line="show cli", http=get("timeline/cli"))
        request = f"show cli --step {size} --request"
        await row("show --request", line=request, http=get(f"sent/cli?step={size}"))
        await row("show --grep", line="show cli --grep import", http=get("search/cli?q=import"))
        await row("diff", line="diff cli", http=get("changes/cli"))
        await row("compare", line="compare cli py", http=get("compare?a=cli&b=py"))
        await row("export", line="export cli --out run.jsonl", http=get("export/cli"))
        await row("replay", python=lambda: replay(agent(), "run.jsonl"), reads=False)
        with timed("fork, to its end", "Python"):
            fork = await store.fork("py", at=size - 1)
            await masked().run("Go.", run_id=fork.id, deps=DeepAgentDeps(LocalBackend(fork.folder)))
        await row("fork, to its end", line=f"fork cli --at {size - 1}")
        with timed("fork, to its end", "HTTP"):
            fork = (await api("POST", f"forks/{web}", at=size - 1))()["fork"]
            deps["web"] = DeepAgentDeps(LocalBackend(fork["folder"]))
            async with worker:
                assert (await worker.wait(fork["id"])).status == "done"
        undo = f"changes/{web}/undo"
        await row("undo", line="undo cli", http=lambda: api("POST", undo), reads=False)


async def commands(scale):
    """10 confined commands, recorded, among 1,000 files"""
    from unittest.mock import patch

    from tests.support.provider import Provider

    play([("execute", {"command": f"echo '# more' >> {name(n)}"}) for n in range(10)])
    deps = DeepAgentDeps(LocalBackend(project("project", 1_000 * scale), commands=True))
    for feature in ("a folder's first run", "a later run"):
        with timed(feature, "Python"):
            await masked().run("Go.", deps=deps)
    await row("a later run", line=f"run Go. --dir project --sandbox {AGENT}")
    assert Path("project", name(9)).read_text().count("# more") == 3
    with Provider(["Done."]) as provider, patch.dict(os.environ, provider.env()):
        await row("run --detach, on Anthropic's client", line="run Go. --id away --detach")
        command("show", "away", "--follow")


def pay(order: int) -> str:
    raise backstay.WaitFor(f"paid-{order}")


async def lists(scale):
    """10 runs that wait for an approval and a signal"""
    calls = [Call("todo", steps=[]), Call("pay", order=0)]
    model = ScriptedModel([calls, "Done."], model="anthropic:claude-sonnet-4-6")
    shop = create_deep_agent(
        model, name="shop", tools=[pay], capabilities=[backstay.Approvals("todo")]
    )
    worker = backstay.Worker(store := Store("runs.db"), [shop])
    with timed("a worker drives them", "Python"):
        async with worker:
            for id in [await worker.submit(shop, text) for text in texts(10 * scale, 300)]:
                assert (await worker.wait(id)).status == "waiting"
    first, second, third, *_ = [request.id for request in await store.pending()]
    async with served(store, worker) as api:
        await row("runs", python=store.runs, line="runs", http=lambda: api("GET", "runs"))
        await row("pending", python=store.pending, line="pending", http=lambda: api("GET", "inbox"))
        await row("cost", line="cost", http=lambda: api("GET", "spend"))
        await row(
            "submit",
            python=lambda: worker.submit(shop, "Go."),
            http=lambda: api("POST", "tasks", text="Go."),
        )
        await row(
            "approve",
            python=lambda: store.approve(first, by="me"),
            line=f"approve {second}",
            http=lambda: api("POST", f"requests/{third}/approve"),
            reads=False,
        )
        await row(
            "signal",
            python=lambda: store.signal("other"),
            line="signal other",
            http=lambda: api("POST", "signals", key="other"),
        )
        await row("signal, waking all", python=lambda: store.signal("paid-0"), reads=False)


async def batch(scale):
    """10 rows"""
    play([])
    lines = (json.dumps({"text": text}) + "\n" for text in texts(10 * scale, 1_000))
    Path("rows.jsonl").write_text("".join(lines))
    options = {"store": Store("runs.db"), "capabilities": [Redact()], "out": "py.csv"}
    rows = backstay.Batch(agent(), "rows.jsonl", prompt="{text}", id="py", **options)
    line = f"batch rows.jsonl --prompt {{text}} --id cli --out cli.csv {AGENT}"
    await row("a batch", python=rows.run, line=line, reads=False)


async def workspace(scale):
    """an artifact of 100 KB"""
    store, text = Store("runs.db"), "".join(texts(25 * scale))
    space, path = store.workspace("default", actor="me"), "artifacts/b.py?workspace=default"
    Path("folder").mkdir()
    Path("folder/c.py").write_text(text)
    async with served(store) as api:
        await api("PUT", "artifacts/first.py?workspace=default", text="")
        await row(
            "write",
            python=lambda: space.write("a.py", text),
            line="workspace import default folder",
            http=lambda: api("PUT", path, text=text),
            reads=False,
        )
        for each in ("a.py", "b.py"):
            await space.edit(each, "# file 1\n", "# File 1\n")
        changed = text.replace("# file 20\n", "# File 20\n")
        await row(
            "write, merging",
            python=lambda: space.write("a.py", changed, base=1),
            http=lambda: api("PUT", path, text=changed, base=1),
            reads=False,
        )
        await row(
            "read",
            python=lambda: space.read("a.py"),
            line="workspace show default a.py",
            http=lambda: api("GET", path),
        )


def airflow(scale):
    """20 steps with results of 2 KB, under `dag.test()`"""
    import tests.airflow.conftest  # noqa: F401  first, as it gives Airflow a temporary home

    # isort: split
    import pytest
    from airflow.utils.db import initdb

    from tests.airflow.local import Airflow
    from tests.support.provider import Provider

    pages = texts(20 * scale, 2_000)
    script = [*(Call("fetch", n=n) for n in range(len(pages))), "Done."]

    def fetch(n: int) -> str:
        return pages[n]

    initdb()
    with Provider(keep_bodies=False) as provider, pytest.MonkeyPatch.context() as patch:
        local, options = Airflow(provider, patch), {"agent_params": {"tools": [fetch]}}
        local.agent(["Done."], durable=True)
        with timed("a durable run, on Anthropic's client", "Airflow"):
            assert local.agent(script, durable=True, **options).xcom() == "Done."


def main(*chosen):
    os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT / "src"), str(ROOT)])
    groups = {it.__name__: it for it in (steps, commands, lists, batch, workspace, airflow)}
    if unknown := set(chosen) - groups.keys():
        sys.exit(f"There is no group {min(unknown)!r}.\n\n{__doc__}")
    with tempfile.TemporaryDirectory() as root:
        os.environ["XDG_DATA_HOME"] = f"{root}/data"
        for group in map(groups.get, chosen or list(groups)[:-1]):
            times.clear()
            for scale in (1, 10):
                with chdir(tempfile.mkdtemp(dir=root)):
                    if isawaitable(work := group(scale)):
                        asyncio.run(work)
            print(f"\n{group.__doc__:52}{'usual':>9}{'10 times':>12}{'ratio':>8}")
            for (feature, interface), (usual, large) in times.items():
                cells = f"{1000 * usual:6.0f} ms{1000 * large:9.0f} ms{large / usual:8.1f}"
                print(f"  {feature:40}{interface:10}{cells}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
