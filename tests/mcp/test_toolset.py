"""MCPToolset, against real servers."""

import asyncio
import os
import signal
import sys

import pytest
from fastmcp import FastMCP
from fastmcp.exceptions import ToolError
from pydantic_ai import Agent
from pydantic_ai.exceptions import UnexpectedModelBehavior

from backstay import Durable, Store, ToolsetUnavailable
from backstay.testing import Call, ScriptedModel
from backstay.toolsets import MCPToolset
from tests.support.helpers import Crash, crash_once, results, wait_until
from tests.support.toolsets import answers

WHO_AM_I = "who_am_i_90b5b0"  # providers accept no dots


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
        ({"server": "http://127.0.0.1", "auth": lambda ctx: "key"}, "token_provider"),
        ({"server": "http://127.0.0.1", "http_client": object()}, "FastMCP transport"),
    ],
)
def test_a_wrong_setting_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        MCPToolset(**options)
