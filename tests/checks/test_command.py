"""`--verify` and `--timeout`, and the outcome wherever a run is shown."""

import json
import signal

import pytest

from backstay import Store
from backstay.cli.exits import UsageError
from backstay.core import limits
from backstay.store import runs
from backstay.testing import Call
from tests.checks.test_verify import CHECK, FIX
from tests.support.console import Console
from tests.support.helpers import command, python, wait_until


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch, provider):
    monkeypatch.chdir(tmp_path)
    for name, value in provider.env().items():
        monkeypatch.setenv(name, value)


def shown(*words):
    return json.loads(command(*words, "--json").stdout)


def test_an_unverified_run_exits_with_5_and_its_advice_leads_on(provider):
    provider.script = ["I could not fix the tests.", FIX, "Fixed."]
    options = ["--id", "r", "--verify", CHECK, "--verify-retries", "0", "--no-ask"]
    first = command("run", "Fix it", *options, "--json")
    said = json.loads(first.stdout)
    assert (first.exit_code, said["status"], said["check"]["passed"]) == (5, "unverified", False)
    assert "2 tests failed" in first.stderr
    assert first.stderr.endswith("To go on: backstay resume r\n")
    assert shown("runs", "--status", "unverified")[0]["check"] == said["check"]
    with Console(Store()) as console:
        assert console.client().get("/api/runs/r").json()["run"]["check"] == said["check"]
        assert console.client().get("/api/runs").json()[0]["check"] == said["check"]

    second = command("resume", "r", "--verbose")
    assert (second.exit_code, second.stdout) == (0, "Fixed.\n")
    assert "The check failed with exit code 3." in second.stderr
    assert "The check passed." in second.stderr
    assert shown("show", "r")["check"]["passed"]
    assert f"Check     `{CHECK}` passed." in command("show", "r").stdout
    assert "done, checked" in command("runs").stdout


def test_a_typo_is_mended_at_no_cost_and_a_check_cannot_be_dropped(provider):
    provider.script = ["Done."]
    first = command("run", "x", "--id", "r", "--verify", "ture")
    assert (first.exit_code, "ture cannot be run" in first.stderr) == (5, True)
    assert first.stderr.endswith("backstay resume r --verify COMMAND\n")
    with pytest.raises(ValueError, match="keeps its check"):
        command("resume", "r", "--verify", "")
    assert command("resume", "r", "--verify", "true").exit_code == 0
    assert provider.served == [0]


def test_the_same_id_again_keeps_the_check_which_the_model_may_run_too(provider):
    provider.script = [Call("execute", command="test -f fixed"), "No.", "No.", "No."]
    options = ["--verify", "test -f fixed", "--verify-retries", "0"]
    assert command("run", "x", "--id", "r", *options).exit_code == 5
    assert command("run", "x", "--id", "r").exit_code == 5
    assert provider.served == [0, 1, 2]


def test_a_secret_in_the_command_is_stored_encrypted_and_runs_as_given(provider):
    provider.script, token = ["No.", FIX, "Yes."], "ghp_" + "a1B2c3" * 6
    check = f"test -f fixed && test $(printf {token} | wc -c) = 40"
    assert command("run", "x", "--id", "r", "--verify", check, "--verify-retries", "0").exit_code
    assert command("resume", "r").exit_code == 0
    seen = [Store().read_sync(runs.detail, "r", "launch"), shown("show", "r")]
    assert token not in str([seen, [each.body for each in provider.exchanges]])


def test_a_pass_after_tests_were_deleted_is_said_to_be_one(provider, tmp_path):
    for name in ("hard", "hidden", "moved"):
        (tmp_path / f"test_{name}.py").write_text(f"assert {name}\n")
    cheat = "rm test_hard.py; mv test_hidden.py off.py; mv test_moved.py test_new.py"
    provider.script = [Call("execute", command=cheat), "All pass."]
    done = command("run", "x", "--id", "r", "--allow-all", "--verify", "true")
    assert "altered tests, so review them: test_hard.py" in done.stderr
    assert shown("show", "r")["check"]["altered"] == ["test_hard.py", "test_hidden.py"]


def test_a_check_that_the_model_deleted_goes_back_to_it(provider, tmp_path):
    (tmp_path / "ci.sh").write_text("exit 1\n")
    provider.script = [Call("execute", command="rm ci.sh"), "Done.", "Sorry."]
    options = ["--allow-all", "--verify", "bash ./ci.sh", "--verify-retries", "1"]
    assert (command("run", "x", *options).exit_code, provider.served) == (5, [0, 1, 2])


def test_a_check_that_prints_megabytes_is_judged_by_its_exit_code(provider):
    provider.script = ["No.", FIX, "Yes."]
    check = f"head -c {limits.OUTPUT_BYTES + 1} /dev/zero | tr '\\0' .; echo The end; test -f fixed"
    assert command("run", "x", "--verify", check).exit_code == 0
    note = json.dumps(provider.exchanges[1].body["messages"][-1])
    assert (len(note) < 18_000, "The end" in note) == (True, True)


def test_a_killed_check_runs_again_and_undo_takes_back_what_it_wrote(provider, tmp_path):
    provider.script = ["Done."]
    check = "test -f begun && touch again || { touch begun; sleep 60; }"
    with python("-m", "backstay", "run", "x", "--id", "r", "--verify", check) as first:
        wait_until((tmp_path / "begun").exists)
        first.send_signal(signal.SIGKILL)
    assert (command("resume", "r").exit_code, provider.served) == (0, [0])
    assert (tmp_path / "again").exists()
    assert command("undo", "r").exit_code == 0
    assert list(tmp_path.iterdir()) == []


def test_a_run_out_of_time_stops_and_can_be_given_more(provider):
    provider.script = ["Done."]
    first = command("run", "x", "--id", "r", "--timeout", "0.001s")
    assert (first.exit_code, "used its time" in first.stderr) == (4, True)
    assert command("resume", "r", "--timeout", "1h").stdout == "Done.\n"


@pytest.mark.parametrize(
    ("options", "said"),
    [(["--timeout", "8x"], "such as 90s"), (["--review", "--verify", "true"], "nothing to check")],
)
def test_bad_options_are_usage_errors(options, said):
    with pytest.raises(UsageError, match=said):
        command("run", "x", *options)
