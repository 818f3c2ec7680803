"""The options that confine, allow and deny commands."""

import json
import os
from pathlib import Path

import pytest

from backstay import Store
from backstay.cli.exits import UsageError
from backstay.testing import Call
from tests.support import sandboxes
from tests.support.helpers import backstay, command
from tests.support.leaks import holds, raw


@pytest.fixture(autouse=True)
def _in_a_project(monkeypatch, provider, tmp_path):
    sandboxes.use("bubblewrap", tmp_path, monkeypatch)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    for name, value in provider.env().items():
        monkeypatch.setenv(name, value)


def run(command, **more):
    return Call("execute", command=command, **more)


def told(provider):
    return json.dumps(provider.exchanges[-1].body["messages"])


def at_home():
    return [name for name in "abcde" if (Path.home() / name).exists()]


def test_sandbox_runs_anything_confined_and_a_person_can_let_one_command_out(provider, monkeypatch):
    provider.script = [
        run("touch made ~/a; echo $(date) >>made"),
        run("touch ~/b", ask_outside=True),
        run("touch ~/c ~/d; git -C . push"),
        run("touch ~/e; echo $MY_TOKEN | tee token"),
        "ok",
    ]
    first = command("run", "x", "--id", "r", "--sandbox", "--deny", "git push")
    assert (first.exit_code, "outside any sandbox" in first.stderr) == (3, True)
    assert (os.listdir(), at_home()) == (["made"], [])
    command("approve", "r")
    wider = ["--writable", "~", "--network", "--env", "MY_TOKEN"]
    monkeypatch.setenv("MY_TOKEN", "plain words")
    assert command("resume", "r", *wider).stdout == "ok\n"
    assert (at_home(), Path("token").read_text()) == (["b", "e"], "plain words\n")
    assert "`git -C . push` is denied" in told(provider)
    assert not holds([raw(Store()), provider.exchanges], "plain words")
    shown = command("show", "r").stdout
    assert "Sandbox   Commands are confined by bubblewrap, with the network" in shown
    assert "Commands are confined by bubblewrap, without the network." in shown
    assert "One that a person approves runs outside." in shown


def test_only_a_command_that_a_person_has_seen_runs_outside(provider):
    provider.script = [run("mkdir ~/a"), run("touch ~/b"), run("mkdir ~/c"), "ok"]
    command("run", "x", "--id", "r", "--deny", "rm *")
    command("approve", "r")
    command("resume", "r")
    assert command("resume", "r", "--allow", "touch *").exit_code == 3
    command("approve", "r", "--set", "command=rm -r ~/a")
    assert (command("resume", "r").stdout, at_home()) == ("ok\n", ["a"])


def test_with_no_ask_a_denial_names_the_part_and_nothing_waits(provider):
    provider.script = [run("ls | head -1 && make all"), run("ls ~", ask_outside=True), "ok"]
    assert command("run", "x", "--allow", "ls *", "--no-ask").stdout == "ok\n"
    assert "`make all` is not allowed" in told(provider)
    assert "Nobody can be asked in this run to lift the sandbox" in told(provider)
    assert "ask_outside" not in json.dumps(provider.exchanges[0].body["tools"])


@pytest.mark.slow
def test_a_chat_can_do_without_the_sandbox(provider):
    provider.script = [run("touch ~/a"), "ok"]
    assert backstay("chat", "--allow-all", "--no-sandbox", stdin="x\n").stdout == "ok\n"
    assert at_home() == ["a"]


def test_what_cannot_work_is_refused_at_the_start(provider, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    refusals = {
        ("--allow", "a && b"): "can never match",
        ("--deny", ""): "can never match",
        ("--env", "A=hush"): "the name of a variable",
        ("--writable", "nowhere"): "does not exist",
        ("--sandbox", "--no-sandbox"): "not both",
        ("--sandbox", "--store", "runs.db"): "apt install bubblewrap",
    }
    for options, said in refusals.items():
        with pytest.raises(UsageError, match=said) as refused:
            command("run", "x", *options)
        assert "hush" not in str(refused.value)
    assert provider.exchanges == []


def test_a_run_says_at_its_start_that_it_cannot_confine(provider, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("py_landlock.get_abi_version", lambda: 1)
    provider.script = [run(": >~/a"), "ok"]
    with pytest.raises(UsageError, match=r"cannot be confined.*apt install bubblewrap"):
        command("run", "x", "--sandbox")
    assert (command("run", "x", "--allow-all").stdout, at_home()) == ("ok\n", ["a"])
    assert "cannot be confined here" in caplog.text
    assert json.loads(command("show", "--json").stdout)["sandbox"]["level"] == "none"
