"""`fork`, `run --after` and `chat --after` on the command line, and the HTTP API."""

import json
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from backstay import Store, Worker
from backstay.cli import launches
from backstay.cli.exits import UsageError
from backstay.cli.main import app
from backstay.core.errors import NotForkable
from backstay.testing import Call, Recording, replay
from tests.looking.support import build, edit, outcomes, page, said, shown, write
from tests.looking.test_exports import today
from tests.looking.test_forks import prune
from tests.support.console import Console, now
from tests.support.helpers import command

pytestmark = pytest.mark.slow


@pytest.fixture
def work(monkeypatch, provider, tmp_path):
    for name, value in provider.env().items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "a.txt").write_text("one\n")
    return tmp_path / "work"


def sent(provider):
    return json.dumps(provider.exchanges[-1].body["messages"])


def files(folder):
    return {file.name: file.read_text() for file in Path(folder).iterdir()}


def test_a_fork_has_the_files_of_its_step_and_the_options_of_its_run(local, provider, work):
    provider.script = [
        Call("execute", command="echo made > b.txt; pwd"),
        lambda body: "Stopped." if "Stop here" in str(body) else edit("a.txt", "one", "two"),
        Call("execute", command="rm b.txt"),
        "Done.",
    ]
    command(
        "run",
        "Work.",
        "--id",
        "a",
        "--dir",
        "work",
        "--allow-all",
        "--no-sandbox",
        "--verify",
        "true",
    )
    done = command(
        "fork", "a", "--at", "1", "Stop here", "--id", "b", "-m", "anthropic:claude-haiku-4-5"
    )
    assert (done.exit_code, done.stdout) == (0, "Stopped.\n")
    assert f"in {work}-b." in done.stderr
    assert (provider.served, provider.exchanges[-1].body["model"]) == (
        [0, 1, 2, 3, 1],
        "claude-haiku-4-5",
    )
    assert f"Its working folder is now {work}-b" in sent(provider)
    assert (files(work), files(f"{work}-b")) == (
        {"a.txt": "two\n"},
        {"a.txt": "one\n", "b.txt": "made\n"},
    )
    found = json.loads(said(local, "compare", "a", "b", "--json"))
    assert (found["shared"], found["b"]["check"]["passed"]) == (1, True)
    assert [list(found[side]["changes"]) for side in "ab"] == [["a.txt"], ["b.txt"]]
    rows = [line.split() for line in said(local, "compare", "a", "b").splitlines()]
    assert ["a.txt", "+1", "-1", "unchanged"] in rows
    prune(local, "a")
    command("undo", "b")
    assert files(f"{work}-b") == {"a.txt": "one\n"}


def git(folder, line):
    line = line.replace("git ", "git -c user.name=a -c user.email=a@example.org ")
    return subprocess.check_output(line, shell=True, cwd=folder, text=True)


def test_a_fork_has_gits_head_of_its_step(local, provider, work):
    git(work, "git init -qb main && git config user.name a && git config user.email a@example.org")
    lines = (
        "git add .; git commit -qm good",
        "git switch -qc other; rm a.txt; git commit -am bad",
    )
    provider.script = [Call("ls"), *(Call("execute", command=it) for it in lines), "Done."]
    command("run", "Work.", "--id", "a", "--dir", "work", "--allow-all", "--no-sandbox")
    hook = work / ".git" / "hooks" / "reference-transaction"
    hook.write_text(f"#!/bin/sh\ntouch {work}/ran\n")
    hook.chmod(0o755)
    fork = now(local.fork("a", at=2, id="b"))
    assert git(fork.folder, "git status -sb; git log --format=%s") == "## main\ngood\n"
    assert ["is back on main" in caveat for caveat in fork.caveats] == [True]
    earlier = now(local.fork("b", at=1)).folder
    assert git(earlier, "git status -sb") == "## No commits yet on main\n?? a.txt\n"
    assert git(work, "git status -sb; git log --format=%s") == "## other\nbad\ngood\n"


def test_nothing_leads_from_a_fork_to_the_original(local, provider, work):
    git(work, "git init -q && mkdir -p part/env && touch part/env/pyvenv.cfg")
    part = work / "part"
    (part / "link").symlink_to(part / "ok")
    provider.script = [Call("ls"), write("ok", "old"), "Done."]
    check = "--verify", f"test -e {part}/ok", "--verify-retries", "0", "--no-sandbox"
    command("run", f"Work in {part}.", "--id", "a", "--dir", str(part), *check)
    with pytest.raises(UsageError, match="cannot be used"):
        command("fork", "a", "--at", "1", "--id", "b", "--model", "none:x")
    with pytest.raises(NotForkable, match="needs no quotes"):
        command("fork", "a", "--at", "1", "--id", "b", "--dir", "my copy")
    provider.script[1] = "Nothing to do."
    done = command("fork", "a", "--at", "1", "--id", "b")
    assert (done.exit_code, f"Leave {part} alone" in sent(provider)) == (5, True)
    assert Path(f"{work}-b/link").resolve() == Path(f"{work}-b/ok")
    assert "no git repository" in done.stderr
    assert "Make that environment anew" in done.stderr


def test_a_run_that_slept_and_waited_is_forked_and_replayed(local, provider, work):
    waiting = Call("wait_for_signal", key="go", timeout_seconds=600)
    provider.script = [Call("sleep", until="2020-01-01T00:00:00Z"), waiting, "Done."]
    command("run", "Work.", "--id", "a", "--dir", "work", "--waits")
    command("signal", "go", "1")
    command("resume", "a")
    assert outcomes(local, "a", 1) == [("ok", "The time was up.")]
    assert command("fork", "a", "--at", "1").exit_code == 3  # the signal was the original's
    assert command("fork", "a", "--at", "2").stdout == "Done.\n"
    said(local, "export", "a", "--out", "a.jsonl")
    assert now(replay(today(), "a.jsonl")).output == "Done."


def test_an_untrusted_file_raises_no_budget_that_was_inherited(local, provider, work):
    provider.script = ["First.", "Second.", "Third."]
    Path("agent.yaml").write_text("capabilities:\n  - CostTracking: {budget_usd: 5}\n")
    command("run", "One.", "--id", "a", "--dir", "work", "--spec", "agent.yaml")
    Path("backstay.toml").write_text("budget = 500\n")
    for turn, after in enumerate([["--after", "a"], []], 1):
        CliRunner().invoke(app, ["chat", *after, "--id", "talk"], "More.\n")
        assert local.read_sync(launches.load, f"talk.{turn}").budget is None


def test_follow_ups_go_on_in_the_folder_and_do_not_meet(local, provider, work):
    provider.script = [
        Call("read", file_path="a.txt"),
        "It says one.",
        lambda body: write("a.txt", "y" if "Another" in str(body) else "x"),
        "Changed.",
    ]
    command("run", "Read it.", "--id", "a", "--dir", "work", "--budget", "5", "--deny", "rm *")
    before = provider.exchanges[-1].usage
    assert command("run", "Change it.", "--after", "a", "--id", "b").stdout == "Changed.\n"
    assert provider.exchanges[2].usage.read >= before.read + before.written
    launch = local.read_sync(launches.load, "b")
    assert (launch.folder, launch.budget, launch.deny, files(work)) == (
        str(work),
        "5",
        ["rm *"],
        {"a.txt": "x"},
    )
    command("run", "Another way.", "--after", "a", "--id", "c")
    assert "Change it." not in sent(provider)
    assert outcomes(local, "c", 1)[0][0] == "tool failed"  # it has not seen what b wrote

    # A fork of the first run lacks what the follow-up changed, and one of that has its history.
    assert files(now(local.fork("a", at=1)).folder) == {"a.txt": "one\n"}
    prune(local, "a")
    served = len(provider.served)
    assert command("run", "Change it.", "--after", "a", "--id", "b").stdout == "Changed.\n"
    assert command("fork", "b", "--at", "1", "--dir", "elsewhere").stdout == "Changed.\n"
    assert (len(provider.served), "It says one." in sent(provider)) == (served + 1, True)
    said(local, "export", "b", "--out", "b.jsonl")
    assert len(now(replay(today(), "b.jsonl")).all_messages()) == 8
    assert provider.refusals == []


def test_a_chat_goes_on_from_a_run_and_its_turn_can_be_forked(local, provider, work):
    provider.script = ["First.", write("b.txt", "x"), "Second.", write("c.txt", "x"), "Third."]
    command("run", "One.", "--id", "a", "--dir", "work")
    done = CliRunner().invoke(app, ["chat", "--after", "a", "--id", "talk"], "Two.\nThree.\n")
    assert (done.exit_code, done.stdout) == (0, "Second.\nThird.\n"), done.stderr
    done = command("fork", "talk.1", "--at", "1", "--id", "b")
    assert done.stdout == "Second.\n", done.stderr
    assert ("One." in sent(provider), "Three." in sent(provider)) == (True, False)
    assert sorted(files(f"{work}-b")) == ["a.txt", "b.txt"]
    assert shown(local, "b")["status"] == "done"


def test_a_commands_run_replays_on_an_agent_without_the_commands_options(local, provider, work):
    commands = [Call("execute", command=f"{name} b.txt") for name in ("rm", "touch")]
    provider.script = [Call("ask_user", question="Which?"), "Early.", commands, "Done."]
    options = "--allow-all", "--no-sandbox", "--deny", "rm *", "--verify", "test -e b.txt"
    command("run", "Work.", "--id", "a", "--dir", "work", *options)
    command("answer", "a", "That one.")
    assert command("resume", "a").stdout == "Done.\n"
    said(local, "export", "a", "--out", "a.jsonl")
    assert now(replay(today(), "a.jsonl")).output == "Done."


def test_a_reviewed_run_is_forked_with_what_it_had_staged(local, provider, work):
    provider.script = [write("b.txt", "x"), write("c.txt", "x"), "Done."]
    command("run", "Work.", "--id", "a", "--dir", "work", "--review")
    with pytest.raises(NotForkable, match="Accept or discard"):
        command("run", "More.", "--after", "a")
    provider.script[1] = "Enough."
    command("fork", "a", "--at", "1", "--id", "b")
    assert sorted(files(f"{work}-b")) == ["a.txt"]
    command("accept", "b")
    assert (sorted(files(work)), sorted(files(f"{work}-b"))) == (["a.txt"], ["a.txt", "b.txt"])


def test_a_follow_up_in_a_worktree_needs_the_accepted_changes_committed(
    local, provider, work, monkeypatch
):
    monkeypatch.setenv("XDG_DATA_HOME", str(work.parent / "data"))
    commit = "git add . && git -c user.name=a -c user.email=a@example.org commit -qm x"
    subprocess.run(f"git init -q && {commit}", shell=True, cwd=work, check=True)
    provider.script = [write("b.txt", "mine"), "Done.", Call("read", file_path="b.txt"), "More."]
    command("run", "Work.", "--id", "a", "--dir", "work", "--worktree")
    command("accept", "a")
    with pytest.raises(UsageError, match="Commit them"):
        command("run", "More.", "--after", "a", "--id", "b")
    subprocess.run(commit, shell=True, cwd=work, check=True)
    assert command("run", "More.", "--after", "a", "--id", "b").stdout == "More.\n"
    assert "mine" in outcomes(local, "b", 1)[0][1]
    assert local.read_sync(launches.load, "b").origin == str(work)


def test_what_cannot_go_on_says_why(local, provider, work):
    provider.script = [Call("ask_user", question="Which?")]
    command("run", "Ask.", "--id", "waits", "--dir", "work")
    now(build(local, [Call("page", n=1), "done"], tools=[page]).run("go", run_id="python"))
    with pytest.raises(NotForkable, match=r"not done \(waiting\)"):
        command("run", "More.", "--after", "waits")
    with pytest.raises(UsageError, match="--agent"):
        command("run", "More.", "--after", "python")
    with pytest.raises(UsageError, match="its program has the options"):
        command("fork", "python", "--at", "1", "--model", "x:y")
    assert "same call with run_id='p'" in command("fork", "python", "--at", "1", "--id", "p").stdout


def test_all_of_it_is_in_the_api_for_the_runs_tenant(tmp_path):
    store = Store(tmp_path / "runs.db")
    script = [write("a.txt", "é\n" * 2_000), "First.", Call("read", file_path="a.txt"), "Second."]
    agent = build(store, script, name="x", tenant="acme")
    now(agent.run("go", run_id="a/1"))

    async def work(*ids):
        async with Worker(store, [agent]) as worker:
            return [(await worker.wait(id)).output for id in ids]

    with Console(store) as console:
        api, other = console.client(tenant="acme"), console.client()
        assert api.get("/api/steps/a/1?step=1").json()["calls"][0]["outcome"] == "ok"
        request = api.get("/api/sent/a/1?step=2").json()
        assert request == shown(store, "a/1", "--step", 2, "--request")
        assert [m["step"] for m in api.get("/api/search/a/1?q=first").json()] == [2]
        missing = api.get("/api/sent/a/1?step=3")
        assert (missing.status_code, missing.json()["code"]) == (404, "unknown_step")
        (tmp_path / "a.jsonl").write_bytes(api.get("/api/export/a/1").content)
        assert Recording.load(tmp_path / "a.jsonl").output == "First."

        asks = {
            "forks": {"at": 1, "id": "b", "hint": "Hm."},
            "follow-ups": {"text": "More.", "id": "c"},
        }
        for route, body in asks.items():
            assert other.post(f"/api/{route}/a/1", json=body).status_code == 404
            reader = console.client(tenant="acme", read_only=True)
            assert reader.post(f"/api/{route}/a/1", json=body).status_code == 403
            assert api.post(f"/api/{route}/a/1", json=body).json()["is_due"]
        assert now(work("b", "c")) == ["First.", "Second."]
        assert outcomes(store, "c", 1)[0][0] == "ok"
        assert api.get("/api/compare?a=a/1&b=b").json()["shared"] == 1
        for path in (
            "steps/b?step=1",
            "sent/b?step=1",
            "search/b?q=x",
            "export/b",
            "compare?a=b&b=c",
        ):
            assert other.get(f"/api/{path}").status_code == 404
