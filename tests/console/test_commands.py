"""`backstay serve`, `token` and `mcp`, each in a process of its own."""

import json
import signal
import sys
from urllib.parse import urlsplit

import pytest
from mcp import Client, StdioServerParameters

from backstay import Store
from tests.support.console import Console, client
from tests.support.helpers import backstay, python, wait_until

pytestmark = pytest.mark.slow

AGENT = """
import os, signal
from backstay import create_deep_agent
from backstay.testing import Call, ScriptedModel

def die_once(_):
    if not os.path.exists("died"):
        open("died", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return "Written."

agent = create_deep_agent(ScriptedModel([Call("write", file_path="a.md", content="a"), die_once]))
"""


def linked_client(process):
    link = urlsplit(next(line for line in process.stdout if "?token=" in line).strip())
    assert link.hostname == "127.0.0.1"
    secret = link.query.removeprefix("token=")
    return client(f"http://{link.netloc}", Authorization=f"Bearer {secret}")


@pytest.fixture
def start():
    started = []

    def start(*arguments, **options):
        started.append(python("-m", "backstay", *arguments, "--port", "0", **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_a_turn_survives_the_kill_of_its_server(start, tmp_path):
    (tmp_path / "mine.py").write_text(AGENT)
    first = start("serve", "--agent", "mine:agent", "--actor", "alice", cwd=tmp_path)
    linked_client(first).post("/api/threads/t/messages?workspace=w", json={"text": "Write."})
    assert first.wait() == -signal.SIGKILL
    second = start("serve", "--agent", "mine:agent", cwd=tmp_path)
    api = linked_client(second)
    wait_until(lambda: api.get("/api/threads/t?workspace=w").json()["turns"][0]["output"])
    assert len(api.get("/api/history/a.md?workspace=w").json()) == 1

    busy = backstay("serve", "--port", api.base_url.port)
    assert (busy.returncode, "Try another --port" in busy.stderr) == (2, True)

    made = json.loads(backstay("token", "issue", "--actor", "ci", "--read-only", "--json").stdout)
    reader = client(api.base_url, Authorization=f"Bearer {made['token']}")
    assert reader.get("/api/runs").status_code == 200
    assert f"{made['id']}  ci" in backstay("token", "list").stdout
    backstay("token", "revoke", made["id"])
    assert reader.get("/api/runs").status_code == 401

    with api.stream("GET", "/api/events"):
        second.send_signal(signal.SIGINT)
        assert (second.wait(), second.stderr.read()) == (0, "")


def test_the_demo_has_something_on_every_page_and_no_dead_end(start, tmp_path):
    api = linked_client(start("demo", "--serve", env={"TMPDIR": str(tmp_path)}))
    assert "middle - 1" in api.get("/api/changes/demo").text
    wait_until(lambda: len(api.get("/api/inbox").json()["requests"]) == 2)
    for page in ("/", "/runs", "/runs/demo", "/runs/incident-0214", "/spend"):
        assert 'class="empty"' not in api.get(page).raise_for_status().text

    approval, question = sorted(api.get("/api/inbox").json()["requests"], key=kind_of)
    [wait] = api.get("/api/runs/watch-deploy").json()["waits"]
    budget = api.get("/api/runs/summary").json()["way_on"]["suggested_usd"]
    for address, body in {
        f"requests/{approval['request']['id']}/approve": {},
        f"requests/{question['request']['id']}/answer": {"text": "30"},
        f"requests/{wait['id']}/signal": {},
        "proposals/1/accept?workspace=launch": {},
        "runs/summary/resume": {"budget_usd": budget},
        "runs/wait-for-export/resume": {"hint": "Give up."},
        "changes/demo/undo": {},
        "tasks": {"text": "Anything."},
    }.items():
        api.post(f"/api/{address}", json=body).raise_for_status()
    wait_until(lambda: {run["status"] for run in api.get("/api/runs").json()} == {"done"})
    assert not any(api.get("/api/inbox").json().values())


def kind_of(asking):
    return asking["request"]["kind"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [["mine:agent", "--deps", "mine:deps"], ["mine:worker"]])
def test_serve_drives_a_named_agent_or_a_worker(start, tmp_path, options):
    (tmp_path / "mine.py").write_text(
        "from backstay import *\nfrom backstay.testing import *\n"
        "model = ScriptedModel([Call('write', file_path='a.md', content='a'), 'Done.'])\n"
        "agent = create_deep_agent(model, name='mine')\n"
        "deps = lambda run: DeepAgentDeps(LocalBackend('.'))\n"
        "worker = Worker(Store(), [agent], deps=deps)\n"
    )
    api = linked_client(start("serve", "--agent", *options, cwd=tmp_path))
    api.post("/api/tasks", json={"text": "Write."}).raise_for_status()
    wait_until((tmp_path / "a.md").exists)
    assert api.get("/api/agents").json() == ["mine"]


def test_staged_changes_are_reviewed_from_the_inbox(tmp_path):
    (tmp_path / "mine.py").write_text(AGENT)
    (tmp_path / "died").touch()
    backstay("run", "Write.", "--id", "r", "--agent", "mine:agent", "--review", cwd=tmp_path)
    with Console(Store()) as console:
        api = console.client()
        assert "/runs/r?view=changes" in api.get("/").text
        assert "not in the folder yet" in api.get("/runs/r?view=changes").text
        assert console.client(tenant="acme").post("/api/changes/r/accept").status_code == 404
        assert not (tmp_path / "a.md").exists()
        api.post("/api/changes/r/accept")
        assert (tmp_path / "a.md").read_text() == "a"
        assert api.get("/api/inbox").json()["staged"] == []


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['fastapi'] = None; from backstay.cli.main import main; main()"
    with python("-c", code, "serve", fresh=True) as process:
        assert process.stderr.read().strip().endswith("pip install 'backstay[console]'")


async def test_an_outside_agent_edits_through_mcp(tmp_path):
    alice = Store(tmp_path / "runs.db").workspace("launch", actor="alice")
    await alice.write("plan.md", b"Friday\r\nnobody\r\n")
    await alice.propose_only(path="legal/**")
    command = ["-m", "backstay", "mcp", "launch", "--actor", "ide", "--store", alice.store.name]
    async with Client(StdioServerParameters(command=sys.executable, args=command)) as mcp:

        async def call(tool, **arguments):
            result = await mcp.call_tool(tool, arguments)
            return "! " * bool(result.is_error) + result.content[0].text

        assert (await call("read", path="plan.md")).startswith("[plan.md, version 1]\nFriday")
        await alice.edit("plan.md", "Friday", "Monday")
        assert "merged" in await call("write", path="plan.md", content="Friday\nIDE\n", base=1)
        assert (await alice.read("plan.md")).data == b"Monday\r\nIDE\r\n"
        clash = await call("edit", path="plan.md", old_string="Friday", new_string="Now", base=1)
        assert clash.startswith("! ")
        assert "+Monday" in clash
        assert "version 3, changed by ide" in await call("list_artifacts")
        assert "propose-only" in await call("write", path="legal/a.md", content="x")
        await call("propose", path="legal/a.md", content="x", rationale="Needed.")
        await alice.reject(1, reason="Not yet.")
        assert await call("proposals") == "1: legal/a.md by ide, rejected: Not yet."


async def test_mcp_says_which_tools_replace_text_and_keeps_json_as_text(tmp_path):
    from backstay.console.mcp import server

    ws = Store(tmp_path / "runs.db").workspace("launch", actor="ide")
    async with Client(server(ws)) as mcp:
        tools = (await mcp.list_tools()).tools
        await mcp.call_tool("write", {"path": "1", "content": '{"a":  null}'})
        await mcp.call_tool("edit", {"path": "1", "old_string": "null", "new_string": "[1]"})
    assert {t.name for t in tools if t.annotations.destructive_hint is not False} == {
        "write",
        "edit",
    }
    assert (await ws.read("1")).text == '{"a":  [1]}'


async def test_mcp_replaces_a_long_artifact_only_once_it_was_read_whole(tmp_path):
    from backstay.console.mcp import server

    ws = Store(tmp_path / "runs.db").workspace("launch", actor="alice")
    await ws.write("long", "line\n" * 3_000)
    async with Client(server(ws.as_actor("ide"))) as mcp:
        for offset, version in ((1, 1), (2_001, 2)):
            await mcp.call_tool("read", {"path": "long", "offset": offset})
            await mcp.call_tool("write", {"path": "long", "content": "short", "base": 1})
            assert (await ws.head("long")).version == version


async def test_an_edit_over_mcp_does_not_count_as_reading_the_rest(tmp_path):
    from backstay.console.mcp import server

    ws = Store(tmp_path / "runs.db").workspace("launch", actor="alice")
    await ws.write("long", "top\n" + "line\n" * 3_000)
    async with Client(server(ws.as_actor("ide"))) as mcp:
        await mcp.call_tool("read", {"path": "long"})
        await mcp.call_tool("edit", {"path": "long", "old_string": "top", "new_string": "Top"})
        refused = await mcp.call_tool("write", {"path": "long", "content": "Top\n", "base": 2})
    assert "parts that you have not read" in refused.content[0].text
    assert (await ws.head("long")).version == 2


async def test_read_only_mcp_offers_no_changes(tmp_path):
    from backstay.console.mcp import server

    ws = Store(tmp_path / "runs.db").workspace("launch", actor="ide")
    async with Client(server(ws, read_only=True)) as mcp:
        names = {tool.name for tool in (await mcp.list_tools()).tools}
    assert names == {"list_artifacts", "read", "history", "diff", "proposals"}


def test_a_task_from_the_command_line_is_shown_masked(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from backstay import create_deep_agent, guards, testing\n"
        "redact = guards.Redact(secrets=['hunter2-hunter2'])\n"
        "agent = create_deep_agent(testing.ScriptedModel(['Done.']), capabilities=[redact])\n"
    )
    backstay(
        "run", "Log in with hunter2-hunter2", "--id", "r", "--agent", "mine:agent", cwd=tmp_path
    )
    with Console(Store()) as console:
        shown = "".join(console.client().get(path).text for path in ("/api/runs", "/api/runs/r"))
    assert (shown.count("Log in with"), shown.count("hunter2")) == (2, 0)
