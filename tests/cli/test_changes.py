"""What a run did to a folder: `diff`, `undo`, and `run --review`."""

import json
import os
import subprocess
from itertools import count

import pytest

from backstay import DeepAgentDeps, Durable, LocalBackend, Store, create_deep_agent
from backstay.core.rejections import NotAllowed, NotFound, VersionConflict
from backstay.guards import Redact
from backstay.testing import Call, ScriptedModel
from tests.support.faults import DyingStore, Killed, lapse_leases
from tests.support.helpers import backstay, command
from tests.support.sessions import PLAN, edit, then

NEW = Call("write", file_path="docs/deep/new.md", content="New\n")


@pytest.fixture(autouse=True)
def plan(tmp_path):
    (tmp_path / "plan.md").write_text(PLAN)
    return tmp_path / "plan.md"


async def run(*script, store=None, **options):
    agent = create_deep_agent(ScriptedModel([*script, "done"]), durable=Durable(store), **options)
    await agent.run("go", deps=DeepAgentDeps(LocalBackend(".", commands=True)), run_id="r")


def change(file, old, new):
    file.write_text(file.read_text().replace(old, new))


async def test_diff_shows_what_the_run_did_and_undo_takes_it_back(store, plan):
    plan.write_bytes(exact := b"\xef\xbb\xbf" + PLAN.replace("\n", "\r\n").encode() + b"end")
    plan.chmod(0o750)
    await run([edit("item 1", "first"), edit("first", "done"), NEW], store=store)
    patch = command("diff", "r", "--store", store.location).stdout_bytes
    assert b"first" not in patch
    subprocess.run(["git", "apply", "--reverse", "--check"], input=patch, check=True)
    assert "new.md" in command("undo", "r", "--store", store.location).stdout
    assert (plan.read_bytes(), plan.stat().st_mode & 0o777) == (exact, 0o750)
    assert os.listdir() == ["plan.md"]
    with pytest.raises(NotFound, match="were taken back"):
        command("undo", "r", "--store", store.location)


async def test_a_persons_edits_are_not_the_runs_and_are_kept(plan):
    async def meanwhile():
        change(plan, "item 3", "during")

    await run(edit("item 1", "one"), then(meanwhile, edit("item 2", "two")))
    change(plan, "item 5", "after")
    assert "+during" not in command("diff", "r").stdout
    command("undo", "r")
    assert plan.read_text() == "item 1\nitem 2\nduring\nitem 4\nafter\n"


async def test_what_a_person_saves_during_an_undo_is_kept(plan, monkeypatch):
    await run(edit("item 1", "one"))
    monkeypatch.setattr(os, "fsync", lambda _: change(plan, "item 5", "during"))
    with pytest.raises(NotAllowed, match="Someone changed it just now"):
        command("undo", "r")
    assert plan.read_text() == "one\nitem 2\nitem 3\nitem 4\nduring\n"


@pytest.mark.parametrize("clashing", ["plan.md", "docs/deep/new.md"])
async def test_a_clash_changes_nothing(plan, clashing):
    await run([edit("item 1", "New"), NEW])
    change(plan.parent / clashing, "New", "Mine")
    before = {file: file.read_bytes() for file in plan.parent.rglob("*.md")}
    with pytest.raises(VersionConflict, match=clashing):
        command("undo", "r")
    assert {file: file.read_bytes() for file in plan.parent.rglob("*.md")} == before


async def test_undo_follows_no_link(plan, tmp_path_factory):
    await run(edit("item 1", "done"))
    outside = plan.rename(tmp_path_factory.mktemp("outside") / "plan.md")
    plan.symlink_to(outside)
    with pytest.raises(VersionConflict, match="now a link"):
        command("undo", "r")
    assert outside.read_text().startswith("done")


async def test_a_running_run_cannot_be_undone():
    async def too_early():
        with pytest.raises(NotAllowed, match="still running"):
            command("undo", "r")

    await run(edit("item 1", "done"), then(too_early, Call("ls")))


async def test_diffs_are_masked_and_undo_is_exact(plan):
    await run(edit("item 1", "done"), capabilities=[Redact(secrets=["item 2\nitem 3"])])
    assert "item 2" not in command("diff", "r", "--json").stdout
    command("undo", "r")
    assert plan.read_text() == PLAN


@pytest.mark.slow
@pytest.mark.parametrize("after_commit", [False, True])
async def test_a_killed_run_can_be_undone_wherever_the_kill_fell(
    plan, tmp_path_factory, after_commit
):
    for at in count(1):
        store = Store(tmp_path_factory.mktemp("store") / "runs.db")
        dying = DyingStore(store.name, at, after_commit=after_commit)
        try:
            await run([edit("item 1", "a"), edit("a\n", "b\n"), NEW], store=dying)
        except* Killed:
            lapse_leases(store)
        if plan.read_text() != PLAN:
            command("undo", "r", "--store", store.name)
        assert (os.listdir(), plan.read_text()) == (["plan.md"], PLAN)
        if not dying.dead:
            break


def review(provider, *script, options=()):
    provider.script = [*script, "done"]
    return backstay("run", "go", "--id", "r", "--review", *options, env=provider.env())


def test_a_reviewed_run_leaves_the_folder_alone_until_it_is_accepted(provider, plan):
    done = review(provider, [edit("item 1", "done"), NEW], Call("grep", pattern="done|New"))
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert "backstay accept r" in done.stderr
    found = json.dumps(provider.exchanges[-1].body["messages"][-1])
    assert "plan.md:1: done" in found
    assert "docs/deep/new.md:1: New" in found
    assert "execute" not in [tool["name"] for tool in provider.exchanges[0].body["tools"]]
    assert (os.listdir(), plan.read_text()) == (["plan.md"], PLAN)
    assert "+done" in command("diff", "r").stdout
    assert "backstay accept r" in command("pending").stdout
    change(plan, "item 5", "mine")
    command("accept", "r")
    assert "Nothing waits" in command("pending").stdout
    assert plan.read_text() == "done\nitem 2\nitem 3\nitem 4\nmine\n"
    assert (plan.parent / "docs/deep/new.md").read_text() == "New\n"
    command("undo", "r")
    assert (os.listdir(), plan.read_text()) == (["plan.md"], PLAN.replace("item 5", "mine"))


def test_a_reviewed_run_resumes_with_its_changes_and_can_be_discarded(provider, plan):
    script = [edit("item 1", "one"), Call("ask_user", question="More?"), edit("one", "two")]
    assert review(provider, *script).returncode == 3
    command("deny", "r")
    assert backstay("resume", "r", env=provider.env()).returncode == 0
    assert "+two" in command("diff", "r").stdout
    change(plan, "item 1", "mine")
    with pytest.raises(VersionConflict):
        command("accept", "r")
    command("discard", "r")
    with pytest.raises(NotFound, match="were discarded"):
        command("accept", "r")
    assert plan.read_text() == PLAN.replace("item 1", "mine")


def test_nothing_that_an_agent_brings_reaches_a_reviewed_folder(provider, plan):
    assert "--review" in review(provider, options=["--allow-all"]).stderr
    spec = plan.parent / "agent.yaml"
    spec.write_text("capabilities:\n- LocalWorkspace: {working_dir: .}\n")
    refused = review(provider, edit("item 1", "done"), options=["--spec", spec])
    assert "its own workspace" in refused.stderr
    assert plan.read_text() == PLAN
