"""Help, and slips in what is typed."""

import json
import sys

import click
import pytest

from backstay import Approvals, Durable, Rejected, RunPaused, create_deep_agent
from backstay.cli.exits import UsageError
from backstay.cli.main import app
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import backstay, command, subcommands

pytestmark = pytest.mark.slow


def test_help_names_every_command_in_a_whole_sentence():
    text = command("help").stdout
    lines = {line.split()[0]: line for line in text.splitlines() if line.startswith("  ")}
    for name in app.commands:
        assert lines[name].endswith(".")
        assert "..." not in lines[name]


def test_every_option_has_help_without_pythons_words():
    for words, found in subcommands():
        text = command("help", *words).stdout
        assert not any(word in text for word in ("INTEGER", "<=x", "%Y")), words
        assert all(each.help for each in found.params if isinstance(each, click.Option)), words


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("run fix the tests", "in quotes"),
        ("say r use tabs", "in quotes"),
        ("--store s.db runs", "goes after the command"),
        ("runs --status lost", "'waiting'"),
    ],
)
def test_a_slip_gets_advice(line, advice):
    refused = command(*line.split())
    assert (refused.exit_code, advice in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("show", "No recent run worked in"),
        ("backup taken", "exists already"),
        ("backup absent/copy.db", "no folder absent"),
        ("workspace list --store absent.db", "no store at"),
        ("run x -m sonnet", "Write PROVIDER:NAME"),
        ("run x -m anthropic:claude-sonnet-4-6", r"used\. Set ANTHROPIC_API_KEY\.$"),
        ("run x --agent faulty.py", "MODULE:NAME or FILE.py:NAME"),
        ("run x --agent absent/json.py:loads", "no file"),
        ("run x --agent faulty.py:agent", r"KeyError: 'a' \(.*faulty.py, line 2\)"),
        ("workspace list w --type faulty:Note", r"KeyError: 'a' \(.*faulty.py, line 2\)"),
    ],
)
def test_what_cannot_be_used_is_named(line, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "taken").touch()
    (tmp_path / "faulty.py").write_text("import os\nos.environ['a']")
    with pytest.raises(UsageError, match=cause):
        command(*line.split())


async def test_a_paused_run_is_found_and_a_mistyped_edit_does_not_answer_it(store):
    def line(text):
        return command(*text.split(), "--store", store.location).stdout

    model = ScriptedModel([Call("ls", path="a"), "ok"])
    agent = create_deep_agent(model, capabilities=[Approvals(ask=["ls"])], durable=Durable(store))
    with pytest.raises(RunPaused):
        await agent.run("go", run_id="r")
    assert [run["id"] for run in json.loads(line("runs --status waiting --json"))] == ["r"]
    assert line("runs --status failed") == "No run is failed.\n"
    with pytest.raises(UsageError, match="Did you mean 'path'"):
        line("approve r --set pth=b")
    assert f"--store {store.name}" in line("pending")
    assert '"path": "b"' in line("approve r --set path=b")
    assert line("pending").startswith("Run r has its answers. To go on, run r again")


def test_pruning_nothing_says_why():
    assert command("prune").stdout == "Nothing to remove: no finished run is over 30 days old.\n"


@pytest.mark.parametrize("slip", [["--limit", "many"], ["--store", "absent.db"]])
def test_json_is_printed_for_a_usage_error_too(slip):
    refused = backstay("runs", "--json", *slip)
    assert (refused.returncode, json.loads(refused.stdout)["code"]) == (2, "usage")


def test_the_console_does_not_start_with_a_type_that_is_none(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(Rejected, match="subclass of Artifact"):
        command("serve", "--port", "0", "--type", "os:sep")
