"""`backstay chat`, and what the command shows of sub-agents, plans and `AGENTS.md`."""

import io
import json
import os
import re
import signal
import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from backstay import Store
from backstay.cli.exits import UsageError
from backstay.cli.terminal.prose import MarkdownText
from backstay.testing import Call
from tests.cli.support import terminal
from tests.support.faults import lapse_leases
from tests.support.helpers import ROOT, backstay, command, python, wait_until
from tests.support.provider import Fault

pytestmark = pytest.mark.slow

KEY = "k3y-of-another-provider"
PROMPT = "\x1b[?2004h"  # the line editor is listening
STYLE = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]")


@pytest.fixture(autouse=True)
def _environment(monkeypatch, provider):
    monkeypatch.setenv("OTHER_API_KEY", KEY)
    screen = {"PROMPT_TOOLKIT_NO_CPR": "1", "COLUMNS": "120", "LINES": "40"}
    for name, value in (provider.env() | screen).items():
        monkeypatch.setenv(name, value)


def sent(provider, part="messages", at=-1):
    return json.dumps(provider.exchanges[at].body[part])


def by_prompt(**turns):
    """A turn that depends on which run asks for it."""
    return lambda body: next(t for p, t in turns.items() if p in json.dumps(body["messages"][0]))


def test_a_chat_shows_markdown_diffs_plans_questions_and_cost(provider, tmp_path):
    (tmp_path / "a.txt").write_text(f"one\ntwo\nkey={KEY}\n")
    steps = [{"text": "Rename", "status": "done"}, {"text": "Check", "status": "doing"}]
    provider.script = [
        [
            Call("todo", steps=steps),
            Call("edit", file_path="a.txt", old_string="two", new_string="2"),
        ],
        Call("write", file_path="b.txt", content="new\x1b]0;x\x07\n"),
        Call("execute", command="touch made"),
        "It is **done**: Vec<int> &#27;\x1b[2J\n\n- first\n- second",
        "Bye.",
    ]
    with terminal("chat", "--budget", "3") as (process, at):
        at(PROMPT, "rename it\r")
        screen = at("[l]ater: ", "o\n") + at(PROMPT, "/undo\r")
        screen += at(PROMPT, "thanks\r") + at(PROMPT, "\x04")
        at("To go on: backstay chat --continue")
        assert process.wait() == 0
    assert "\x1b[1mdone" in screen
    assert "\x1b[2J" not in screen
    assert "\x1b]0" not in screen
    plain = STYLE.sub("", screen)
    for text in ("[x] Rename", "[>] Check", "-two", "+2", "+new", "Vec<int> &#27;", "• second"):
        assert text in plain
    assert re.search(r"2 turns · cost \$0\.\d+ · budget \$3", plain)
    assert re.search(r"(?s)no command /undo.*backstay undo \w+\.1", plain)
    assert "/undo" not in sent(provider)
    assert (tmp_path / "made").exists()
    assert "rename it" in sent(provider)
    assert provider.refusals == []


def test_ctrl_c_ends_the_turn_and_keeps_what_it_did(provider, tmp_path):
    provider.script = [
        Call("write", file_path="a", content="kept"),
        Call("execute", command="touch made"),
        "Understood.",
    ]
    with terminal("chat", "start") as (process, at):
        at("[l]ater: ")
        process.send_signal(signal.SIGINT)
        assert "Interrupted." in at(PROMPT, "never mind\r")
        at("Understood.")
    assert all(text in sent(provider) for text in ("start", "Wrote 4 bytes", "never mind"))
    assert (provider.refusals, provider.served) == ([], [0, 1, 2])
    assert json.loads(backstay("pending", "--json").stdout) == []
    assert not (tmp_path / "made").exists()


def test_continue_goes_on_after_an_exit_and_inside_a_killed_turn(provider, tmp_path):
    asked, killed = threading.Event(), threading.Event()

    def slow(_):
        asked.set()
        killed.wait()
        return "Second."

    provider.script = ["First.", Call("execute", command="echo x >> log"), slow, "Third."]
    assert backstay("chat", "--continue").returncode == 2
    assert backstay("chat", "--allow-all", stdin=f"one {KEY}\n\n").stdout == "First.\n"
    with python("-m", "backstay", "chat", "-c", "two") as process:
        wait_until(asked.is_set)
        process.kill()
    killed.set()
    [turn, _] = json.loads(backstay("runs", "--json").stdout)
    assert "backstay chat --continue --id" in backstay("resume", turn["id"]).stderr
    lapse_leases(Store())
    assert "To go on: backstay chat --continue" in command("show", turn["id"]).stdout
    assert backstay("chat", "-c", stdin="three\n").stdout == "Second.\nThird.\n"
    assert (tmp_path / "log").read_text() == "x\n"
    assert all(text in sent(provider) for text in ("one [REDACTED", "First.", "two", "three"))
    assert provider.served == [0, 1, 2, 2, 3]


def test_the_budget_is_for_the_whole_chat(provider):
    provider.script = ["word " * 900] * 4
    first = backstay("chat", "--budget", "0.06", "--id", "c", stdin="a\nb\nc\nd\n")
    assert (first.returncode, provider.bill <= 0.06, len(provider.served) > 1) == (4, True, True)
    assert "--id c --budget MORE" in first.stderr
    assert backstay("chat", "--id", "c", "--budget", "1").stdout.startswith("word")
    command("prune", "--days", "0")
    with pytest.raises(UsageError, match="Chat 'c' was pruned"):
        command("chat", "--id", "c")


def test_a_pruned_chat_does_not_go_back_to_a_turn_that_had_failed(provider):
    provider.script = ["Hello."]
    provider.faults.append(Fault(400))
    assert backstay("chat", "--id", "c", stdin="One.\nTwo.\n").stdout == "Hello.\n"
    assert command("prune", "--days", "0").stdout == "Removed 1 run.\n"
    with pytest.raises(UsageError, match="Chat 'c' was pruned"):
        command("chat", "--id", "c")


def test_what_a_guard_blocked_is_not_carried_into_later_turns(provider, tmp_path):
    (tmp_path / "guarded.py").write_text(
        "from backstay import create_deep_agent\n"
        "from backstay.guards import InputGuard, OutputGuard\n"
        "kind = lambda text: 'rude' not in text\n"
        "agent = create_deep_agent(capabilities=[InputGuard(guard=kind), OutputGuard(guard=kind)])"
    )
    provider.script = [Call("ls"), lambda body: "Fine." if "again" in str(body) else "So rude."]
    chat = backstay("chat", "--agent", "guarded:agent", stdin="be rude\nlook\nagain\n")
    assert (chat.returncode, chat.stdout, chat.stderr.count("blocked")) == (0, "Fine.\n", 2)
    assert ("guarded.py" in sent(provider), "rude" in sent(provider)) == (True, False)


def test_children_stage_their_changes_for_the_parents_review(provider):
    write = Call("write", file_path="a", content="staged\n")
    provider.script = [by_prompt(lead=Call("task", prompt="sub"), sub=write), "ok"]
    assert backstay("run", "lead", "--id", "r", "--review").returncode == 0
    assert (os.listdir(), "+staged" in backstay("diff", "r").stdout) == ([], True)


def test_turns_and_children_share_one_mcp_server(provider, tmp_path):
    pytest.importorskip("fastmcp")
    server = [
        "-c",
        f"echo >> starts; exec {sys.executable} {ROOT}/tests/support/mcp_server.py calls",
    ]
    (tmp_path / "mcp.json").write_text(
        json.dumps({"mcpServers": {"s": {"command": "sh", "args": server}}})
    )

    def ping(body):
        return Call(next(tool["name"] for tool in body["tools"] if "ping" in tool["name"]))

    def first(body):
        return [Call("task", prompt="sub")] * 2 if "lead" in str(body["messages"]) else ping(body)

    provider.script = [first, "One.", ping, "Two."]
    chat = backstay("chat", "--mcp", "mcp.json", stdin="lead\nagain\n")
    assert chat.stdout == "One.\nTwo.\n"
    assert [(tmp_path / name).read_text() for name in ("starts", "calls")] == ["\n", "xxx"]


def test_children_are_bound_by_allow_and_shown_under_their_parent(provider, tmp_path):
    (tmp_path / "AGENTS.md").write_text("Use {{tabs}}.\r\nAlways.", encoding="utf-16")
    provider.script = [
        by_prompt(
            lead=[Call("task", prompt="alpha"), Call("task", prompt="beta")],
            alpha=Call("execute", command="touch a"),
            beta=Call("execute", command="mkdir b"),
        ),
        by_prompt(lead="All done.", alpha="Touched.", beta="Refused."),
    ]
    ran = backstay("run", "lead", "--id", "r", "--allow", "touch *", "--no-ask", "--verbose")
    assert (ran.stdout, sorted(os.listdir())) == ("All done.\n", ["AGENTS.md", "a"])
    for line in ("● task [2] beta", "  [1] ● execute touch a", "[2] Refused.", "4 of sub-agents"):
        assert line in ran.stderr
    assert all("Use {{tabs}}.\\nAlways." in sent(provider, "system", at) for at in range(6))

    [listed] = json.loads(backstay("runs", "--json").stdout)
    assert listed["usd"] == pytest.approx(float(provider.bill))
    child = next(child for child in listed["subagents"] if child["task"] == "alpha")
    assert (child["steps"], 0 < child["usd"] < listed["usd"]) == (2, True)
    for line in (["runs"], ["cost"]):
        assert f"\n  {child['id']}  " in backstay(*line).stdout
    shown = backstay("show", "r").stdout
    nested = (
        rf"task alpha\n +Sub-agent {child['id']}: done, 2 steps, \$.*\n.*\n +1  ● execute touch"
    )
    assert re.search(nested, shown)
    alone = json.loads(backstay("show", child["id"], "--json").stdout)
    assert (alone["parent"], alone["cost"]["usd"]) == ("r", child["usd"])


@pytest.mark.parametrize("fault", ["outside the folder", "over the limit", "not text"])
def test_an_agents_md_that_cannot_be_used_is_refused(provider, tmp_path, tmp_path_factory, fault):
    path = tmp_path / "AGENTS.md"
    if fault == "outside the folder":
        (private := tmp_path_factory.mktemp("home") / "key").write_text("private")
        path.symlink_to(private)
    else:
        path.write_bytes(b"x" * 100_001 if fault == "over the limit" else bytes(range(256)))
    refused = backstay("run", "x")
    assert (refused.returncode, fault in refused.stderr, provider.exchanges) == (2, True, [])


BLOCKS = [
    "Text.",
    "# Head",
    "- a\n\n- b",
    "1. x\n\n10. y",
    "```\nc\n\n\nd\n```",
    "> q",
    "a|b\n-|-\n1|2",
]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(BLOCKS), max_size=5), st.integers(1, 30))
def test_markdown_looks_the_same_however_it_is_cut(blocks, size):
    def shown(pieces):
        prose, console = MarkdownText(), Console(file=io.StringIO(), width=40)
        for thing in [*(thing for piece in pieces for thing in prose.add(piece)), *prose.finish()]:
            console.print(thing)
        return [line.rstrip() for line in console.file.getvalue().split("\n") if line.strip()]

    text = "\n\n".join(blocks)
    assert shown(text[at : at + size] for at in range(0, len(text), size)) == shown([text])
