"""MCPToolset and the `mcpServers` file, against real servers."""

import asyncio
import json
import os
import signal
import socket
import sys

import pytest
from fastmcp import FastMCP
from fastmcp.exceptions import ToolError
from pydantic_ai import Agent
from pydantic_ai.exceptions import UnexpectedModelBehavior

from backstay import Durable, InvalidConfig, Store, ToolsetUnavailable
from backstay.store import runs
from backstay.testing import Call, ScriptedModel
from backstay.toolsets import MCPToolset, load_mcp_servers
from tests.support.helpers import ROOT, Crash, backstay, crash_once, python, results, wait_until
from tests.support.provider import Fault
from tests.support.toolsets import answers

SERVER = ROOT / "tests" / "support" / "bank_server.py"
WHO_AM_I = "who_am_i_90b5b0"  # providers accept no dots


class Bank:
    def __init__(self, folder):
        self.folder, self.process = folder, None
        self.stdio = {"command": sys.executable, "args": [str(SERVER), str(folder)]}
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]

    def serve(self, transport="http"):
        self.stop()
        self.process = python(SERVER, self.folder, transport, self.port, fresh=True)
        wait_until(self._listens)
        return f"http://127.0.0.1:{self.port}/{'sse' if transport == 'sse' else 'mcp'}"

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.process = None

    def log(self):
        return (self.folder / "log").read_text().split()

    def die_in(self, tool):
        (self.folder / f"die-in-{tool}").touch()

    @property
    def pid(self):
        return int((self.folder / "pid").read_text())

    def is_running(self):
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return False
        return True

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@pytest.fixture
def bank(tmp_path):
    bank = Bank(tmp_path)
    yield bank
    bank.stop()


def before(action, call):
    """A turn that does something first."""

    async def turn(_):
        await asyncio.to_thread(action)
        return call

    return turn


async def test_a_program_that_dies_is_started_again_and_no_write_is_repeated(bank):
    def kill():
        os.kill(bank.pid, signal.SIGKILL)
        wait_until(lambda: not bank.is_running())

    bank.die_in("pay")
    bank.die_in("balance")
    toolset = MCPToolset(**bank.stdio, env_provider=lambda: {"BANK_USER": "ada"})
    turns = [Call("pay"), Call("balance"), before(kill, Call("pay")), Call(WHO_AM_I)]
    lost, *rest = await answers(toolset, *turns)
    assert "outcome is unknown" in lost
    assert rest == ["rich", "paid", "ada"]
    assert " ".join(bank.log()) == "start pay start balance start balance start pay"
    assert not bank.is_running()


async def test_an_http_server_that_dies_is_reconnected(bank):
    tokens = iter(range(1_000))
    toolset = MCPToolset(bank.serve(), token_provider=lambda: f"token-{next(tokens)}")
    bank.die_in("pay")
    who = Call(WHO_AM_I)
    first, lost, paid, second = await answers(
        toolset, who, Call("pay"), before(bank.serve, Call("pay")), who
    )
    assert ("outcome is unknown" in lost, paid) == (True, "paid")
    assert (first[:13], second[:13], first != second) == ("Bearer token-", "Bearer token-", True)
    assert bank.log() == ["start", "pay", "start", "pay"]


@pytest.mark.slow
async def test_an_optional_server_may_go_away(bank, monkeypatch):
    monkeypatch.setattr("backstay.core.limits.RECONNECT_SECONDS", 0.1)
    toolset = MCPToolset(bank.serve("sse"), headers={"Authorization": "key"}, optional=True)
    who, gone = await answers(toolset, Call(WHO_AM_I), before(bank.stop, Call("pay")))
    assert (who, "cannot be reached" in gone) == ("key", True)
    assert await answers(toolset) == []


async def test_a_required_server_that_cannot_be_reached_fails_the_run(bank, caplog):
    url = f"http://127.0.0.1:{bank.port}/mcp?key=hunter2-hunter2"
    crashes = {"command": sys.executable, "args": ["-S", "-c", "raise SystemExit('no licence')"]}
    hangs = {"command": "sleep", "args": ["1000"], "init_timeout": 0.1}
    for options in ({"server": url}, {"command": str(bank.folder / "absent")}, crashes, hangs):
        toolset = MCPToolset(**options, id="bank")
        with pytest.raises(ToolsetUnavailable, match="'bank' cannot be reached") as caught:
            await answers(toolset)
        assert "hunter2" not in f"{caught.value} {toolset!r}"
    assert "no licence" in caplog.text


async def test_concurrent_runs_share_one_server_and_outlive_a_cancelled_one(bank):
    toolset = MCPToolset(**bank.stdio, tool_prefix="bank")
    first = asyncio.create_task(answers(toolset, Call("bank_hang")))
    began, go_on = asyncio.Barrier(6), asyncio.Event()

    async def pay(_):
        await began.wait()
        await go_on.wait()
        return Call("bank_pay")

    others = asyncio.gather(*(answers(toolset, pay) for _ in range(5)))
    await began.wait()
    await asyncio.to_thread(wait_until, lambda: "hang" in bank.log())
    first.cancel()
    await asyncio.wait([first])
    go_on.set()
    assert await others == [["paid"]] * 5
    assert (bank.log().count("start"), bank.is_running()) == (1, False)


@pytest.fixture
def local():
    server = FastMCP("local", instructions="Be brief.")
    server.calls = []

    @server.tool
    def refuse() -> str:
        raise ToolError("No such account.")

    @server.tool
    async def hang() -> str:
        server.calls.append("hang")
        await asyncio.Event().wait()

    @server.tool(annotations={"readOnlyHint": True})
    def count() -> int:
        server.calls.append("count")
        return len(server.calls)

    return server


async def test_errors_and_timeouts_go_to_the_model(local):
    refusals = [Call("refuse")] * 3
    assert await answers(MCPToolset(local), *refusals) == ["failed: No such account."] * 3
    with pytest.raises(UnexpectedModelBehavior):
        await answers(MCPToolset(local, max_retries=2), *refusals)
    async with MCPToolset(local, timeout=1) as toolset:
        [late] = await answers(toolset, Call("hang"))
    assert ("outcome is unknown" in late, local.calls) == (True, ["hang"])


async def test_under_durable_calls_replay_and_annotations_carry_over(local, tmp_path):
    seen = {}

    def note(ctx, tool):
        seen[tool.name] = bool(tool.annotations and tool.annotations.read_only)
        return True

    agent = Agent(
        ScriptedModel([Call("my_db_count"), crash_once(Call("my_db_count")), "done"]),
        name="a",
        toolsets=[MCPToolset(local, tool_prefix="my db", include_instructions=True).filtered(note)],
        capabilities=[Durable(Store(tmp_path / "runs.db"))],
    )
    with pytest.raises(Crash):
        await agent.run("go", run_id="a")
    result = await agent.run("go", run_id="a")
    assert results(result) == [1, 2]
    assert seen == {"my_db_count": True, "my_db_hang": False, "my_db_refuse": False}
    assert "Be brief." in result.all_messages()[0].instructions


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "URL or a command"),
        ({"server": "server.py"}, "http://"),
        ({"command": "x", "args": "a b"}, "list"),
        ({"command": "x", "headers": {"a": "b"}}, "for a URL"),
        ({"server": "http://127.0.0.1", "headers": {"Key": "a\nb"}}, "'Key'"),
    ],
)
def test_a_wrong_setting_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        MCPToolset(**options)


FILE = """{
\t// as an editor leaves it
\t"mcpServers": {
\t\t"café": {
\t\t\t"command": "sh -c",
\t\t\t"args": ["echo $0 $A $B $C $D > seen", 8080],
\t\t\t"env": {"A": "${env:GIVEN}", "B": "${ABSENT:-b//é}", "C": true,},
\t\t\t"envFile": "${workspaceFolder}/.env", "autoApprove": [], "optional": true,
\t\t},
\t\t"off": {"command": "x", "disabled": true},
\t\t"keyless": {"url": "${ABSENT}", "optional": true},
\t},
}
"""


@pytest.mark.parametrize(
    ("encoding", "ending", "key"),
    [
        ("utf-8-sig", "\r\n", "mcpServers"),
        ("utf-16", "\r\n", "servers"),
        ("cp1252", "\n", "servers"),
    ],
)
async def test_the_file_as_people_save_it(encoding, ending, key, tmp_path, monkeypatch):
    monkeypatch.setenv("GIVEN", "a")
    (tmp_path / ".env").write_text("D=d\n", encoding, newline=ending)
    (tmp_path / "mcp.json").write_text(FILE.replace("mcpServers", key), encoding, newline=ending)
    [toolset] = load_mcp_servers(tmp_path / "mcp.json", folder=tmp_path)
    await answers(toolset)
    assert (toolset.id, (tmp_path / "seen").read_text()) == ("café", "8080 a b//é true d\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ('{"mcpServers": {\n"a" {}}}', "line 2"),
        ("[]", 'no "mcpServers"'),
        ('{"mcpServers": {"a": {}, "a": {}}}', "'a' is there twice"),
        ('{"mcpServers": {"a": {}}}', "server 'a': Give either"),
        ('{"mcpServers": {"a": {"command": "x", "args": "hunter2"}}}', "server 'a', args"),
        ('{"mcpServers": {"a": {"url": "${ABSENT}"}}}', "ABSENT is not set"),
        ('{"mcpServers": {"a": {"url": "${input:key}"}}}', "asks an editor"),
        pytest.param(" " * 1_000_001, "over the limit", id="large"),
    ],
)
def test_a_fault_in_the_file_is_named(text, message, tmp_path):
    (tmp_path / "mcp.json").write_text(text)
    with pytest.raises(InvalidConfig, match=message) as caught:
        load_mcp_servers(tmp_path / "mcp.json")
    assert "hunter2" not in str(caught.value)


def test_the_command_resumes_with_its_servers_and_stores_no_secret(bank, provider, tmp_path):
    entry = {**bank.stdio, "env": {"KEY": "hunter2"}, "disabledTools": ["hang"]}
    file = tmp_path / "mcp.json"
    file.write_text(text := json.dumps({"mcpServers": {"bank": entry}}))
    provider.script = [Call("bank_pay"), Call("bank_balance"), "Rich."]
    provider.faults.extend([None, Fault(400)])
    env = provider.env()
    failed = backstay("run", "Pay", "--id", "a", "--mcp", "mcp.json", cwd=tmp_path, env=env)
    assert failed.returncode == 1, failed.stderr

    file.write_text(text.replace("hang", "other"))
    refused = backstay("resume", "a", env=env)
    assert (refused.returncode, "has changed" in refused.stderr) == (2, True)
    file.write_text(text)
    done = backstay("resume", "a", env=env)
    assert (done.stdout, done.stderr) == ("Rich.\n", "")
    assert bank.log() == ["start", "pay", "start", "balance"]
    offered = {tool["name"] for tool in provider.exchanges[-1].body["tools"]}
    assert ("bank_pay" in offered, "bank_hang" in offered) == (True, False)
    launch = Store().read_sync(runs.detail, "a", "launch")
    assert (str(file) in launch["mcp"], "hunter2" in str(launch)) == (True, False)
