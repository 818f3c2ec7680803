"""Pruning a store and backing it up."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from backstay import CostTracking, Durable, RunMismatch, Store, StoreError, create_deep_agent
from backstay.testing import Call, ScriptedModel
from tests.support import postgres
from tests.support.helpers import Crash, command, crash_once, results
from tests.support.sessions import answers, turn

NOISE = "".join(f"{hash((n, 1)):x}" for n in range(20_000))
SONNET = "anthropic:claude-sonnet-4-6"


def dump() -> str:
    return f"{NOISE} needle {NOISE}"


def agent(store, *script, **options):
    model = ScriptedModel(script, model=SONNET)
    return create_deep_agent(model, tools=[dump], durable=Durable(store), **options)


def prune(store, *options):
    done = command("prune", "--store", store.location, "--json", *options)
    return json.loads(done.stdout)["runs"]


def rows_that_name(store, text):
    def tables(tx):
        if tx.database.name.startswith("postgresql"):
            return tx.rows("SELECT tablename FROM pg_tables WHERE tablename ~ '^backstay'")
        return tx.rows("SELECT name FROM sqlite_master WHERE type = 'table'")

    return store.read_sync(
        lambda tx: {name for (name,) in tables(tx) if text in str(tx.rows(f"SELECT * FROM {name}"))}
    )


async def test_only_old_finished_runs_go_unless_more_is_asked(store):
    await agent(store, "done").run("go", run_id="finished")
    with suppress(Crash):
        await agent(store, crash_once("done")).run("go", run_id="failed")

    def meanwhile(messages):
        assert prune(store) == []
        assert prune(store, "--days", "0", "--dry-run") == ["finished"]
        assert prune(store, "--days", "0") == ["finished"]
        assert prune(store, "--days", "0", "--unfinished") == ["failed"]
        return "done"

    assert (await agent(store, meanwhile).run("go", run_id="live")).output == "done"


async def test_a_pruned_run_leaves_its_cost_and_is_not_run_again(store):
    script = [Call("dump"), Call("write", file_path="a", content="a"), "done"]
    cost = CostTracking(budget_usd=5, account="team", store=store)
    await agent(store, *script, cost_tracking=cost).run("go", run_id="old-one")
    spent = command("cost", "--store", store.location, "--json").stdout
    prune(store, "--days", "0")
    assert command("cost", "--store", store.location, "--json").stdout == spent
    kept = {"backstay_balances", "backstay_charges", "backstay_events", "backstay_pruned"}
    assert rows_that_name(store, "old-one") <= kept
    assert not rows_that_name(store, "dump-")
    with pytest.raises(RunMismatch, match="pruned"):
        await agent(store, *script).run("go", run_id="old-one")


async def test_a_thread_keeps_what_was_evicted_in_its_pruned_turns(store):
    alice = store.workspace("launch", actor="alice")
    await turn(alice, Call("dump"), tools=[dump], durable=Durable(store))
    assert len(prune(store, "--days", "0")) == 1
    result = await turn(alice, Call("grep", pattern="needle", path=".backstay"))
    assert " needle " in answers(result)[0]


async def test_a_conversation_that_goes_on_keeps_it_too(store):
    search = Call("grep", pattern="needle", path=".backstay")

    def prune_first(messages):
        assert prune(store, "--days", "0") == ["first"]
        return search

    talk = agent(store, Call("dump"), "done", prune_first, "done")
    first = await talk.run("go", run_id="first")
    second = await talk.run("more", message_history=first.all_messages())
    assert " needle " in results(second.new_messages())[0]


async def test_the_file_shrinks(tmp_path):
    store = Store(tmp_path / "runs.db")
    store.location = store.name
    for number in range(10):
        await agent(store, Call("dump"), "done").run("go", run_id=str(number))
    before = sum(file.stat().st_size for file in tmp_path.iterdir())
    prune(store, "--days", "0")
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < before / 3


async def test_a_backup_of_a_live_store_resumes_its_run(store, tmp_path, request):
    def take_backup(messages):
        if store.name.startswith("postgresql"):
            copy.append(request.getfixturevalue("postgres_server").new_database())
            programs, file = Path(postgres.programs()), tmp_path / "dump"
            options = ["--format=custom", "--table=backstay_*", f"--file={file}"]
            subprocess.run([programs / "pg_dump", *options, store.location], check=True)
            subprocess.run([programs / "pg_restore", f"--dbname={copy[0]}", file], check=True)
        else:
            copy.append(tmp_path / "copy.db")
            command("backup", str(copy[0]), "--store", store.location)
            assert copy[0].stat().st_mode & 0o777 == 0o600
        return "done"

    copy = []
    await agent(store, Call("dump"), take_backup).run("go", run_id="r")
    restored = agent(Store(copy[0]), Call("dump"), "done")
    assert (await restored.run("go", run_id="r")).output == "done"
    assert restored.model.played == [1]


def test_a_backup_replaces_nothing(store, tmp_path):
    (tmp_path / "taken").write_text("mine")
    with pytest.raises(StoreError, match=r"exists|pg_dump"):
        store.backup(tmp_path / "taken")
    assert (tmp_path / "taken").read_text() == "mine"


@pytest.mark.parametrize("words", [["runs"], ["prune"], ["backup", "copy"], ["workspace", "list"]])
def test_a_mistyped_store_is_not_taken_for_an_empty_one(tmp_path, words):
    with pytest.raises(ValueError, match="no store at"):
        command(*words, "--store", str(tmp_path / "typo.db"))
    assert list(tmp_path.iterdir()) == []
