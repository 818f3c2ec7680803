"""Pruning a store and backing it up."""

import json
import random
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from backstay import (
    ArtifactBackend,
    Batch,
    CostTracking,
    DeepAgentDeps,
    Durable,
    LocalBackend,
    RunMismatch,
    Session,
    Store,
    StoreError,
    create_deep_agent,
)
from backstay.core import limits
from backstay.guards import Redact
from backstay.store import (
    chats,
    ledger,
    migration_2,
    notifications,
    overview,
    runs,
    submissions,
    turn_queue,
    workers,
    workspaces,
)
from backstay.store.database import Transaction
from backstay.testing import Call, ScriptedModel
from backstay.workspace import worktrees
from tests.support import postgres, specimen
from tests.support.helpers import Crash, command, crash_once, results
from tests.support.leaks import PLACEHOLDER
from tests.support.sessions import answers, turn

NOISE = "".join(f"{hash((n, 1)):x}" for n in range(20_000))
SONNET = "anthropic:claude-sonnet-4-6"
KEPT = {
    *("format", "charges", "tokens", "workspaces", "artifacts", "revisions", "proposals"),
    *("policies", "keys", "threads", "inbox", "chats", "signals", "workers"),
}
THINNED = {
    "balances",
    "streams",
    "events",
    "turns",
    "histories",
    "views",
    "subscriptions",
    "seen_log",
}
"""These also hold rows of accounts, workspaces and threads."""


def dump() -> str:
    return f"{NOISE} needle {NOISE}"


def agent(store, *script, **options):
    model = ScriptedModel(script, model=SONNET)
    return create_deep_agent(model, tools=[dump], durable=Durable(store), **options)


def prune(store, *options):
    done = command("prune", "--store", store.location, "--json", *options)
    return json.loads(done.stdout)["runs"]


def tables(store):
    def read(tx):
        if tx.database.name.startswith("postgresql"):
            names = tx.rows("SELECT tablename FROM pg_tables WHERE tablename ~ '^backstay'")
        else:
            names = tx.rows("SELECT name FROM sqlite_master WHERE type = 'table'")
        return {n.removeprefix("backstay_"): tx.rows(f"SELECT * FROM {n}") for (n,) in names}

    return store.read_sync(read)


def size_of(store):
    if store.name.startswith("postgresql"):
        sizes = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
        return store.read_sync(lambda tx: tx.value(sizes))
    return sum(file.stat().st_size for file in Path(store.name).parent.iterdir())


async def mail(store, run_id, prompt, sent, **options):
    """A run that sends to the last placeholder in its history, with a `Redact` that is new."""

    def send(to: str) -> str:
        sent.append(to)
        return "sent"

    def reply(messages):
        if prompt != "Send it." or messages[-1].parts[-1].part_kind == "tool-return":
            return "done"
        return Call("send", to=PLACEHOLDER.findall(str(messages))[-1])

    sender = create_deep_agent(
        ScriptedModel([reply] * 9),
        tools=[send],
        capabilities=[Redact(pii=True, reveal="send")],
        durable=Durable(store),
    )
    return await sender.run(prompt, run_id=run_id, **options)


def age(store, *run_ids):
    for run_id in run_ids:
        sql = "UPDATE backstay_runs SET updated_at = 0 WHERE id = ?"
        store.write_sync(Transaction.execute, sql, run_id)


async def test_every_table_is_emptied_or_known_to_stay(store, monkeypatch, tmp_path):
    """A new table fails here until it is filled, and either pruned or named in `KEPT`."""
    monkeypatch.setattr(limits, "CHECKPOINT_STEPS", 10)
    await specimen.fill(store)
    await mail(store, "mail", "It is ann@corp.org.\nKeep it.", [])
    await store.write(notifications.subscribe, "agent:a", "a worker's target")
    await store.write(notifications.subscribe, notifications.run_topic("failed"), "a run's target")
    await store.signal("unawaited")
    await Batch(agent(store, "done"), [{"a": 1}], prompt="{a}", id="b").run()
    with suppress(Crash):
        await agent(store, crash_once("done"), name="a").run("go", run_id="failed")
    alice = store.workspace("launch", actor="alice", tenant="acme")
    await alice.propose_only(path="legal/**")
    reader = agent(store, Call("read", file_path="plan.md"), "done")
    await reader.run("go", deps=DeepAgentDeps(ArtifactBackend(alice)))

    def the_rest(tx):
        overview.dismiss(tx, "failed", by="alice")
        turn_queue.ask(tx, turn_queue.Address("acme", "launch", "t1"), 1)
        chats.begin_turn(tx, chats.Chat("talk"), "/project")
        runs.create(tx, "talk.1")
        workers.check_in(tx, "w", ["agent:a"])
        submissions.begin(tx, "s", [("failed", "1/model:0", "c")], 1)
        tx.execute("INSERT INTO backstay_commits VALUES ('long closed', 1, 0)")
        killed = ledger.Charge(
            "killed", "failed", "failed", None, "2026-01-01", "m", ["run:failed"]
        )
        ledger.reserve(tx, killed, {"run:failed": 10**12}, ledger.Ask(1, 1, 1, 1))

    store.write_sync(the_rest)
    (tmp_path / "a.txt").write_text("a")
    commands = agent(store, Call("execute", command="mv a.txt b.txt"), "done")
    await commands.run("go", deps=DeepAgentDeps(LocalBackend(tmp_path, commands=True)))
    store.write_sync(worktrees.save, "failed", worktrees.Worktree(*"abcde"))
    await store.fork("long", at=25)
    before = tables(store)
    assert [name for name, rows in before.items() if not rows] == ["pruned"]
    prune(store, "--days", "0", "--unfinished")
    after = tables(store)
    assert "long closed" not in str(after.pop("commits"))
    assert {name for name, rows in after.items() if rows} == KEPT | THINNED | {"pruned"}
    assert all(sorted(after[name], key=str) == sorted(before[name], key=str) for name in KEPT)
    assert {stream for stream, *_ in after["events"]} == {alice.id}
    assert {scope.partition(":")[0] for scope, *_ in after["balances"]} == {"account"}
    assert {reader for _, reader, *_ in after["views"]} == {workspaces.hashed([alice.id, "t1"])}


async def test_a_value_stays_until_its_last_conversation_goes(store):
    sent = []
    first = await mail(store, "first", "It is ann@corp.org.", sent)
    await mail(store, "other", "It is bob@corp.org.", sent)
    history = first.all_messages()
    fork = await mail(store, "fork", "Wait.", sent, message_history=history, conversation_id="new")
    age(store, "first", "other")
    assert prune(store) == ["first", "other"]
    assert len(tables(store)["sealed"]) == 1
    await mail(store, "later", "Send it.", sent, message_history=fork.all_messages())
    assert sent == ["ann@corp.org"]
    prune(store, "--days", "0")
    assert tables(store)["sealed"] == tables(store)["holders"] == []


async def test_a_value_from_format_1_stays(store):
    await mail(store, "earlier", "It is ann@corp.org.", [])
    store.write_sync(Transaction.execute, "DELETE FROM backstay_holders")
    store.write_sync(Transaction.execute, migration_2.SQL.split(";")[-1])
    await mail(Store(store.location), "later", "It is ann@corp.org.", [])
    age(store, "later")
    assert prune(store) == ["later"]
    assert len(tables(store)["sealed"]) == 1


async def test_a_chat_goes_with_its_latest_turn(store):
    chat = chats.Chat("talk")
    store.write_sync(chats.begin_turn, chat, "/project")
    await agent(store, Call("dump"), "done").run("go", run_id="talk.1", conversation_id="talk")
    chat = store.write_sync(chats.end_turn, chat, b"[1]")
    store.write_sync(runs.create, "talk.2")  # it was killed before it began
    assert prune(store, "--days", "0") == ["talk.1"]
    assert store.read_sync(chats.get, "talk") == chat
    assert tables(store)["archive"]
    prune(store, "--days", "0", "--unfinished")
    assert tables(store)["terminal_chats"] == tables(store)["archive"] == []


async def test_a_thread_sheds_its_old_histories_and_goes_on(store):
    alice = store.workspace("launch", actor="alice")
    steps, durable = [Call("ls"), Call("glob", pattern="*")], Durable(store)
    ids = [(await turn(alice, *steps, durable=durable)).run_id for _ in range(3)]
    start, now = await alice.turn_start("t1", ids[1]), await alice.thread("t1")
    before = len(tables(store)["histories"])
    age(store, ids[0], ids[2])
    prune(store)
    assert len(tables(store)["histories"]) < before / 2
    assert await alice.turn_start("t1", ids[0]) is None
    assert (await alice.turn_start("t1", ids[1]), await alice.thread("t1")) == (start, now)
    result = await turn(alice, *steps, durable=durable)
    session = await Session.start(alice, thread="t1")
    assert len(await session.messages()) == len(result.all_messages())


async def test_the_console_still_answers_in_a_thread_whose_turn_was_pruned(store):
    alice = store.workspace("launch", actor="alice")
    address, asked = turn_queue.Address("default", "launch", "t1"), []
    for _ in range(2):
        await store.write(turn_queue.ask, address, await alice.post("t1", "Hello"))
        assert await store.read(turn_queue.ready) == [address]
        await store.write(turn_queue.schedule_turn, address, str)
        asked += [run.id for run in await store.runs()]
        assert prune(store, "--days", "0", "--unfinished") == asked[-1:]


async def test_the_space_is_given_back(store):
    def noise() -> str:
        return random.randbytes(2_000_000).hex()

    model = ScriptedModel([Call("noise"), "done"])
    await create_deep_agent(model, tools=[noise], durable=Durable(store)).run("go", run_id="old")
    await agent(store, Call("dump"), "done").run("go")  # it lies behind the other in the files
    before = size_of(store)
    age(store, "old")
    prune(store)
    assert size_of(store) < before - 1_500_000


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
    assert {name for name, rows in tables(store).items() if "old-one" in str(rows)} == {
        "charges",
        "pruned",
    }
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
