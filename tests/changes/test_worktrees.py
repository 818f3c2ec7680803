"""`run --worktree`, and settling it with `accept` and `discard`."""

import json
import os
from pathlib import Path

import pytest

from backstay.core.rejections import NotFound, VersionConflict
from backstay.testing import Call
from tests.changes.support import execute, sh, state
from tests.support.helpers import backstay, command

COMMIT = "git add -A; git -c user.name=a -c user.email=a@b commit -qm work"


@pytest.fixture(autouse=True)
def _repository():
    sh("seq 20 > a.txt; mkdir src; echo x > src/old.py; echo .env > .gitignore")
    sh(f"git init -q -b main; {COMMIT}")


def start(provider, *script, run_id="r", options=()):
    provider.script = [*script, "done"]
    arguments = "run", "go", "--id", run_id, "--worktree", "--allow-all", *options
    return backstay(*arguments, env=provider.env())


def worktree():
    return sh("git worktree list --porcelain").split("worktree ")[-1].partition("\n")[0]


def test_two_runs_and_a_person_work_on_one_repository(provider):
    sh("sed -i s/^10$/ten/ a.txt")
    first = execute(f"sed -i s/^1$/one/ a.txt; mv src lib; {COMMIT}"), execute("echo e > .env")
    done = start(provider, *first)
    assert done.returncode == 0, done.stderr
    assert "without your uncommitted changes" in done.stderr
    assert "backstay accept r" in done.stderr
    sh("echo mine >> src/old.py")
    before = state()
    Path(worktree(), "by-hand").write_text("fixed up\n")
    assert "Another run" not in start(provider, execute("echo x > a.txt"), run_id="s").stderr
    assert state() == before
    assert "+x" in command("diff").stdout
    assert json.loads(command("prune", "--days", "0", "--json").stdout)["runs"] == []

    assert "stay on the branch backstay/r" in command("accept", "r").stderr
    assert Path("a.txt").read_text().split()[:10:9] == ["one", "ten"]
    assert sorted(os.listdir()) == [".env", ".git", ".gitignore", "a.txt", "by-hand", "lib"]
    assert Path("lib/old.py").read_text() == "x\nmine\n"
    with pytest.raises(VersionConflict, match=r"a\.txt"):
        command("accept", "s")
    assert "backstay discard s" in command("pending").stdout
    command("discard", "s")
    assert (worktree(), sh("git branch").split()) == (os.getcwd(), ["backstay/r", "*", "main"])
    with pytest.raises(NotFound, match="were discarded"):
        command("accept", "s")
    command("undo", "r")
    os.remove("by-hand")
    assert state() == before


@pytest.mark.exhaustive
def test_it_resumes_in_its_worktree_and_keeps_to_its_subfolder(provider):
    script = execute("echo y > old.py"), Call("ask_user", question="More?"), execute("touch z")
    assert start(provider, *script, options=["--dir", "src"]).returncode == 3
    command("deny", "r")
    assert start(provider, *script, options=["--dir", "src"]).returncode == 0
    command("undo", "r", "z")
    command("accept", "r")
    assert sh("git status --short; git branch") == " M src/old.py\n* main\n"


def test_a_checked_refactor_takes_the_persons_edit_along_and_no_caches(provider):
    refactor = execute("git mv a.txt b.txt; sed -i s/^1$/one/ b.txt")
    check = "--verify", "test -f b.txt && mkdir __pycache__ && touch __pycache__/b.pyc"
    assert start(provider, refactor, options=check).returncode == 0
    assert worktree() in command("prune", "--days", "0", "--unfinished", "--dry-run").stderr
    sh("sed -i s/^10$/ten/ a.txt")
    command("accept", "r")
    assert Path("b.txt").read_text().split()[:10:9] == ["one", "ten"]
    assert sorted(os.listdir()) == [".git", ".gitignore", "b.txt", "src"]
    assert command("diff", "r").stderr == ""


@pytest.mark.exhaustive
def test_a_discarded_run_waits_for_nobody_and_says_why_it_cannot_go_on(provider):
    assert start(provider, Call("ask_user", question="Which?")).returncode == 3
    command("discard", "r")
    assert "Which?" not in command("pending").stdout
    assert "worktree is gone" in backstay("resume", "r", env=provider.env()).stderr


def test_a_run_that_cannot_begin_leaves_no_worktree(provider, tmp_path_factory):
    assert start(provider, options=["--model", "nobody:nothing"]).returncode == 2
    assert (worktree(), sh("git branch")) == (os.getcwd(), "* main\n")
    refused = start(provider, options=["--dir", tmp_path_factory.mktemp("plain")])
    assert (refused.returncode, "needs a git repository" in refused.stderr) == (2, True)
