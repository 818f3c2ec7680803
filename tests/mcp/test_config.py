"""The `mcpServers` file."""

import json

import pytest

from backstay import InvalidConfig, Store
from backstay.store import runs
from backstay.testing import Call
from backstay.toolsets import load_mcp_servers
from tests.mcp import plain
from tests.support.helpers import backstay
from tests.support.provider import Fault
from tests.support.toolsets import answers, definitions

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


def echo(*args, **fields):
    """An entry whose program notes its arguments, and is no server."""
    return {
        "command": "sh",
        "args": ["-c", "echo $@ >> seen", "-", *args],
        "optional": True,
    } | fields


AS_SAVED_BY = {
    "Claude Desktop": (
        {
            "globalShortcut": "",
            "mcpServers": {
                "_comment": "mcp-remote reads the variable itself",
                "a": echo("Authorization:${AUTH}", env={"AUTH": "Bearer x"}, disabled="false"),
            },
        },
        ["Authorization:${AUTH}"],
    ),
    "Claude Code": (
        {
            "mcpServers": {"a": echo("user"), "b": echo("overridden"), "c": echo("off")},
            "projects": {
                "/another": {"mcpServers": {"d": echo("another")}},
                "HERE": {
                    "mcpServers": {"b": echo("${CLAUDE_PROJECT_DIR}", type="stdio", env={})},
                    "disabledMcpServers": ["c"],
                },
            },
        },
        ["HERE", "user"],
    ),
    "a plugin": ({"a": echo("bare")}, ["bare"]),
    "Cursor": ({"mcpServers": {"a": echo("${workspaceFolderBasename}${/}x")}}, ["shop/x"]),
    "VS Code": (
        {
            "inputs": [
                {"type": "promptString", "id": "api-key", "password": True},
                {"type": "pickString", "id": "region", "options": ["eu"], "default": "eu"},
            ],
            "servers": {"a": echo("${input:api-key}", "${input:region}")},
        },
        ["k eu"],
    ),
}


@pytest.mark.parametrize("program", AS_SAVED_BY)
async def test_the_files_of_other_programs(program, tmp_path, monkeypatch):
    monkeypatch.setenv("MCP_INPUT_API_KEY", "k")
    monkeypatch.delenv("CLAUDE_PROJECT_DIR", raising=False)
    (folder := tmp_path.resolve() / "shop").mkdir()
    document, expected = json.loads(json.dumps(AS_SAVED_BY[program]).replace("HERE", str(folder)))
    (file := tmp_path / "mcp.json").write_text(json.dumps(document))
    await answers(load_mcp_servers(file, folder=folder))
    assert sorted((folder / "seen").read_text().splitlines()) == expected


@pytest.mark.parametrize(
    ("tools", "offered"), [(["*"], {"a_pay", "a_look"}), (["look"], {"a_look"})]
)
async def test_copilots_list_of_tools_is_kept_to(tools, offered, tmp_path):
    entry = {"type": "local", "tools": tools, **plain.program(tmp_path)}
    (file := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"a": entry}}))
    assert set(await definitions(*load_mcp_servers(file))) == offered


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
        ('{"mcpServers": {"a": {"url": "${input:key}"}}}', "MCP_INPUT_KEY is not set"),
        ('{"servers": {"a": {"command": "x", "env": {"K": "${K}"}}}}', "K is not set"),
        ('{"servers": {"a": {"command": "x", "sandboxEnabled": true}}}', "sandbox"),
        ('{"servers": {"a": {"command": "x", "disabled": "maybe"}}}', "server 'a', disabled"),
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
