"""Approving, answering, steering and stopping from the command line."""

import json
import os
import signal
import threading

import pytest

from backstay import Store
from backstay.guards import Redact
from backstay.testing import Call
from tests.cli.support import terminal
from tests.support.helpers import backstay, python, wait_until
from tests.support.leaks import holds, raw

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _as_alice(monkeypatch, provider):
    monkeypatch.setenv("BACKSTAY_ACTOR", "alice")
    for name, value in provider.env().items():
        monkeypatch.setenv(name, value)


def run(command):
    return Call("execute", command=command)


def told(provider):
    return json.dumps(provider.exchanges[-1].body["messages"])


def test_with_no_terminal_it_pauses_until_all_is_answered(provider, tmp_path):
    sly = "touch a #\x1b[2K\r\u202e\nRequest 1 of run r"
    provider.script = [[run(sly), run("touch b"), Call("ask_user", question="Colour?")], "ok"]
    first = backstay("run", "x", "--id", "r", "--json")
    a, b, _ = (request["id"] for request in json.loads(first.stdout)["requests"])
    listed = backstay("pending").stdout
    assert (first.returncode, listed in first.stderr) == (3, True)
    assert "│ touch a #\\x1b[2K\\r\\u202e\n  │ Request 1" in listed
    assert "Name one" in backstay("approve", "r", "--set", "command=ls").stderr
    assert "2 to answer" in backstay("approve", a, "--set", "command=touch c").stdout
    backstay("deny", b, "No b.", "--actor", "bob")
    late = backstay("approve", b)
    assert (late.returncode, "already denied by bob" in late.stderr) == (1, True)
    assert "Use `backstay answer`" in backstay("approve", "r").stderr
    assert "To go on: backstay resume r" in backstay("answer", "r", "Blue").stdout
    assert backstay("resume", "r").stdout == "ok\n"
    assert (os.listdir(tmp_path), provider.served) == (["c"], [0, 1])
    for text in ("Denied by bob", "No b.", "Blue", "alice changed the arguments"):
        assert text in told(provider)
    assert "bob denied execute. No b." in backstay("show", "r").stdout
    assert backstay("approve", "nothing").returncode == 2


def test_resuming_with_allow_approves_what_it_covers(provider, tmp_path):
    provider.script = [run("touch a"), run("mkdir b"), "ok"]
    assert backstay("run", "x", "--id", "r").returncode == 3
    assert backstay("resume", "r", "--allow", "touch *").returncode == 3
    assert backstay("resume", "r", "--no-ask").returncode == 0
    assert os.listdir(tmp_path) == ["a"]


def test_the_terminal_prompt(provider, tmp_path):
    note, question = run("echo x >> log"), Call("ask_user", question="Colour?")
    provider.script = [run("touch a"), note, note, run("touch b"), run("touch c"), question]
    provider.script += [run("touch e"), note, run("touch f"), "ok"]
    with terminal("run", "x", "--id", "r") as (process, at):
        assert "│ touch a" in at("[l]ater: ", "yes, but not now\n")
        assert "one of these letters" in at("[l]ater: ", "o\n")
        at("[l]ater: ", "a\n")
        assert "│ touch b" in at("[l]ater: ", "n I said no\n")
        at("[l]ater: ", "e\n")
        at("instead: ", "touch d\n")
        at("later): ", "Blue\n")
        at("[l]ater: ", "\x04")
        at("To go on")
        assert process.wait() == 3
    backstay("deny", "r")
    with terminal("resume", "r") as (process, at):
        assert "│ touch f" in at("[l]ater: ")
        backstay("approve", "r")
        at("No longer waiting")
        at("Done in")
        assert process.wait() == 0
    assert sorted(os.listdir(tmp_path)) == ["a", "d", "f", "log"]
    assert (tmp_path / "log").read_text() == "x\n" * 3
    assert ("I said no" in told(provider), "Blue" in told(provider)) == (True, True)


def test_an_interrupt_at_the_prompt_leaves_the_request_open(provider):
    provider.script = [run("touch a"), "ok"]
    with terminal("run", "x", "--id", "r") as (process, at):
        at("[l]ater: ")
        process.send_signal(signal.SIGINT)
        at("Interrupted.")
        assert process.wait() == 130
    assert "touch a" in backstay("pending", "r").stdout


def test_say_and_stop_reach_another_process(provider):
    asked, released = threading.Event(), threading.Event()

    def slowly(body):
        asked.set()
        released.wait()
        return "ok"

    provider.script = [slowly]
    with python("-m", "backstay", "run", "x", "--id", "r") as process:
        try:
            wait_until(asked.is_set)
            assert "Sent." in backstay("say", "r", "Use tabs", "--actor", "bob").stdout
            assert backstay("stop", "r").stdout == "Stopped. To go on: backstay resume r\n"
        finally:
            released.set()
        assert "alice stopped the run." in process.communicate()[1]
    assert process.returncode == 4
    assert "not running" in backstay("stop", "r").stdout
    assert backstay("resume", "r").stdout == "ok\n"
    assert ('by=\\"bob\\"' in told(provider), "Use tabs" in told(provider)) == (True, True)
    refused = backstay("say", "r", "More")
    assert (refused.returncode, "is done" in refused.stderr) == (2, True)


def test_instructions_and_tools_stay_under_2000_tokens(provider):
    provider.script = ["ok"]
    backstay("run", "x", "--allow", "pytest *")
    [exchange] = provider.exchanges
    assert {"execute", "ask_user"} <= {tool["name"] for tool in exchange.body["tools"]}
    assert exchange.usage.input < 2_000


def test_an_approved_command_that_is_killed_does_not_run_again(provider, tmp_path):
    os.mkfifo(tmp_path / "gate")
    provider.script = [run("echo x >> log; cat gate"), "ok"]
    backstay("run", "x", "--id", "r")
    backstay("approve", "r")
    with python("-m", "backstay", "resume", "r") as process, open(tmp_path / "gate", "w"):
        process.kill()
        process.wait()
    assert backstay("resume", "r").stdout == "ok\n"
    assert ((tmp_path / "log").read_text(), "outcome is unknown" in told(provider)) == ("x\n", True)


def test_a_sub_agents_command_is_approved_by_the_parents_id(provider, tmp_path):
    def first(body):
        is_child = "help me" in json.dumps(body["messages"][0])
        return run("touch a") if is_child else Call("task", prompt="help me")

    provider.script = [first, "ok"]
    paused = backstay("run", "x", "--id", "r")
    assert (paused.returncode, "A sub-agent wants to run" in paused.stderr) == (3, True)
    backstay("approve", "r")
    assert (backstay("resume", "r").stdout, os.listdir(tmp_path)) == ("ok\n", ["a"])


def test_a_secret_in_an_answer_is_sealed_by_someone_who_lacks_the_runs_key(provider, tmp_path):
    token = "ghp_" + "Qm4x8Lz1Tb7Rk2Vw9Hd5Np3Jc6Fy0Sg"
    provider.script = [[run("login"), Call("ask_user", question="Which?")], "ok"]
    backstay("run", "x", "--id", "r")
    elsewhere = {"BACKSTAY_REDACT_KEY": "that of another machine"}
    shown = backstay("approve", "r", "--set", f"command=echo {token} > key", env=elsewhere).stdout
    backstay("answer", "r", f"Take {token}", env=elsewhere)
    assert not holds(shown + raw(Store()), token)
    assert "BACKSTAY_REDACT_KEY" in backstay("resume", "r", env=provider.env() | elsewhere).stderr
    assert backstay("resume", "r").stdout == "ok\n"
    assert (tmp_path / "key").read_text() == f"{token}\n"
    assert not holds([raw(Store()), provider.exchanges], token)


def test_a_secret_in_the_task_goes_only_to_a_tool_that_is_allowed_it(provider, tmp_path):
    url = "postgres://app:Xk29dj@db/app"
    write = Call("write", file_path=".env", content=Redact().mask(url))
    provider.script = [write, "ok"]
    backstay("run", f"Save {url}")
    assert not (tmp_path / ".env").exists()
    provider.play([Call("ask_user", question="Sure?"), write, "ok"])
    backstay("run", f"Save {url}", "--id", "r", "--reveal", "write")
    backstay("answer", "r", "Yes")
    assert backstay("resume", "r").stdout == "ok\n"
    assert (tmp_path / ".env").read_text() == url
    assert not holds(provider.exchanges, "Xk29dj")
