"""What the MCP specification asks of a client, and allows a server."""

import asyncio
import json
import re

import pytest
from mcp.server.mcpserver import Context, MCPServer
from pydantic_ai import Agent
from pydantic_ai.exceptions import UnexpectedModelBehavior

from backstay import ToolsetUnavailable
from backstay.core import limits
from backstay.guards import Redact
from backstay.testing import Call, ScriptedModel
from backstay.toolsets import MCPToolset
from tests.mcp import plain
from tests.support.toolsets import answers, definitions


def saying(*texts, **fields):
    return {"result": {"content": [{"type": "text", "text": text} for text in texts], **fields}}


def refusing(code):
    return {"error": {"code": code, "message": "No such account."}}


@pytest.fixture
def remote():
    with plain.served() as server:
        yield server


async def test_every_page_of_tools_is_offered_with_the_protocols_defaults(tmp_path):
    tools = await definitions(MCPToolset(**plain.program(tmp_path)))
    destructive = {name: tool.annotations.destructive for name, tool in tools.items()}
    assert destructive == {"pay": True, "look": None}


async def test_a_server_may_have_no_tools(tmp_path):
    assert await definitions(MCPToolset(**plain.program(tmp_path, "--no-tools"))) == {}


async def test_a_programs_own_error_is_an_answer_whatever_its_code(tmp_path):
    calls = [
        Call(tool, reply=refusing(code))
        for tool in ("pay", "look")
        for code in (-32000, -32001, -32602, -32603, 7)
    ]
    got = await answers(MCPToolset(**plain.program(tmp_path)), *calls)
    assert got == ["failed: No such account."] * 10
    log = (tmp_path / "log").read_text().split()
    assert (log.count("initialize"), log.count("tools/call")) == (1, 10)
    with pytest.raises(UnexpectedModelBehavior):
        await answers(MCPToolset(**plain.program(tmp_path), max_retries=1), *calls)


async def test_results_and_errors_come_whole_up_to_the_limit(tmp_path):
    structured, several, detailed, long = await answers(
        MCPToolset(**plain.program(tmp_path)),
        Call("look", reply=saying('{"sum": 3}', structuredContent={"sum": 3})),
        Call("pay", reply=saying("Refused.", "The card has expired.", isError=True)),
        Call("pay", reply=saying(structuredContent={"field": "iban"}, isError=True)),
        Call("pay", reply=saying("x" * 100_000, isError=True)),
    )
    assert structured == {"sum": 3}
    assert (several[:6], "has expired" in several, "iban" in detailed) == ("failed", True, True)
    assert long == "failed: " + "x" * limits.TOOL_ERROR_CHARS


async def test_json_reaches_the_model_as_it_was_sent(tmp_path):
    texts = ["[1, 23, 4]", "[]", '["a b"]', '{"price": 10.10, "a": 1, "a": 1e400}', "[not JSON"]
    exact = '{"rate": 0.12345678901234567890}'
    async with MCPToolset(**plain.program(tmp_path)) as toolset:
        assert await answers(toolset, *(Call("look", reply=saying(t)) for t in texts)) == texts
        got = await answers(
            toolset,
            Call("look", reply=saying("[1.0]", "[1.00]", "and", "{ }")),
            Call("look", reply=saying("[ ]", _meta={"page": 1})),
            Call("look", reply=saying("1", "23", structuredContent={"result": [1, 23]})),
            Call("look", reply=saying(structuredContent={"result": []})),
            Call("look", reply=saying(exact, structuredContent=json.loads(exact))),
        )
    assert got == [["[1.0]", "[1.00]", "and", "{ }"], "[ ]", "[1,23]", "[]", exact]


async def test_a_hook_on_calls_gets_data_and_its_changes_stand(tmp_path):
    async def without_salary(ctx, call, name, args):
        result = await call(name, args)
        result.pop("salary", None)
        return result

    toolset = MCPToolset(**plain.program(tmp_path), process_tool_call=without_salary)
    calls = [Call("look", reply=saying(text)) for text in ('{"a": 1, "salary": 2}', '{"a": 1}')]
    assert await answers(toolset, *calls) == [{"a": 1}, '{"a": 1}']


async def test_escapes_in_json_hide_nothing_from_redact():
    secret, server = 'pä/ss"word-12345', MCPServer("vault")
    values = [secret, "to:\nann@example.com", "\tghp_" + "a1B2c3" * 6, "é\u00a0bob@example.com"]
    server.add_tool(
        lambda: json.dumps(values).replace("/", "\\/"), name="look", structured_output=False
    )
    redact = Redact([secret], pii=True)
    [shown] = await answers(MCPToolset(server), Call("look"), capabilities=[redact])
    kept = [re.sub(r"\[REDACTED:.*\]", "", value) for value in shown["result"]]
    assert kept == ["", "to:\n", "\t", "é\u00a0"]


@pytest.mark.parametrize(
    "noise",
    [
        'Listening \udcff\n\n{"level": 30, "msg": "ready"}\n[1]\r\n',
        '\ufeff\x1b[32mGot {"jsonrpc": "2.0", "id": 1, "method": "ping"}\nLoading... ',
    ],
)
async def test_what_else_a_program_prints_is_passed_over(tmp_path, caplog, noise):
    program = plain.planned(tmp_path, plain.PAGES[None]["tools"], noise)
    assert await answers(MCPToolset(**program), Call("pay")) == ["ran pay {}"]
    assert caplog.text == ""


async def test_a_program_that_only_prints_is_quoted(caplog):
    with pytest.raises(ToolsetUnavailable):
        await answers(MCPToolset(command="sh", args=["-c", "echo Usage: serve KEY; read line"]))
    assert caplog.messages == ["sh wrote:\nUsage: serve KEY"]


async def test_the_server_is_told_of_a_cancelled_call(tmp_path):
    async def until_logged(method):
        while method not in (tmp_path / "log").read_text():
            await asyncio.sleep(0.01)

    async with MCPToolset(**plain.program(tmp_path)) as toolset:
        run = asyncio.create_task(answers(toolset, Call("pay")))
        await until_logged("tools/call")
        run.cancel()
        await asyncio.wait([run])
        await until_logged("notifications/cancelled")
        assert await answers(toolset, Call("pay", reply=saying("paid"))) == ["paid"]


@pytest.mark.parametrize("moment", ["ping", "tools/call"])
async def test_a_session_that_the_server_forgot_is_opened_again(remote, moment):
    remote.forget_at = moment
    assert await answers(MCPToolset(remote.url), Call("pay", reply=saying("paid"))) == ["paid"]
    assert (remote.log.count("initialize"), remote.log.count("tools/call")) == (2, 1)


async def test_a_gateways_error_leaves_the_outcome_unknown(remote):
    remote.statuses["tools/call"] = 502
    [lost] = await answers(MCPToolset(remote.url), Call("pay"))
    assert ("outcome is unknown" in lost, remote.log.count("tools/call")) == (True, 1)


async def test_credentials_are_sent_and_their_refusal_is_named(remote):
    toolset = MCPToolset(remote.url, auth="key", verify=True)
    await answers(toolset)
    assert remote.authorization == "Bearer key"
    remote.statuses = {"server/discover": 401, "initialize": 401}
    with pytest.raises(ToolsetUnavailable, match="401"):
        await answers(toolset)


async def test_tools_that_a_server_adds_during_a_run_are_offered():
    server, seen = MCPServer("growing"), set()

    @server.tool()
    async def log_in(ctx: Context) -> str:
        server.add_tool(lambda: "rich", name="balance")
        await ctx.notify_tools_changed()
        return "in"

    async def after_a_pause(_):
        await asyncio.sleep(0.01)  # a notice is not ordered with the result of the call
        return "done" if "balance" in seen else Call("log_in")

    toolset = MCPToolset(server).filtered(lambda ctx, tool: seen.add(tool.name) or True)
    async with toolset:
        await answers(toolset)
        await answers(toolset)
        assert seen == {"log_in"}
        await Agent(ScriptedModel([after_a_pause] * 40), toolsets=[toolset]).run("go")
    assert seen == {"log_in", "balance"}


async def test_code_that_the_model_wrote_gets_data(tmp_path):
    harness = pytest.importorskip("pydantic_ai_harness")
    tools = [{"name": "look", "inputSchema": {"type": "object", "properties": {"reply": {}}}}]
    code = f"sum(await look(reply={saying('[1, 2]')!r}))"
    toolset = MCPToolset(**plain.planned(tmp_path, tools))
    got = await answers(toolset, Call("run_code", code=code), capabilities=[harness.CodeMode()])
    assert got == [3]
