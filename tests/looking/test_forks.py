"""`store.fork`, from Python."""

import random
from contextlib import suppress
from decimal import Decimal

import pytest
from pydantic_ai import RunContext
from pydantic_ai.capabilities import Hooks
from pydantic_ai.durable_exec import conversation_id_from_run_id

from backstay import (
    Approvals,
    ArtifactBackend,
    ArtifactWorkspace,
    CostTracking,
    DeepAgentDeps,
    LocalBackend,
    RunPaused,
    Session,
    StateBackend,
    Store,
    Worker,
    idempotency_key,
)
from backstay.core import limits
from backstay.core.errors import NotForkable, RunMismatch, UnknownStep
from backstay.guards import Redact
from backstay.store import archive, branching, ledger, pruning
from backstay.testing import Call
from tests.looking.support import build, edit, outcomes, page, parts_of, said, shown, write
from tests.store.test_formats import specimen
from tests.support import leaks
from tests.support import specimen as old_runs
from tests.support.helpers import Crash, results


def prune(store, run_id):
    store.write_sync(
        lambda tx: tx.execute("UPDATE backstay_runs SET updated_at = 0 WHERE id = ?", run_id)
    )
    assert pruning.prune(store, 10**6, unfinished=True) == [run_id]


def rows(store):
    return leaks.raw(store, without=("backstay_commits",))


def rows_of(store, run_id):
    return shown(store, run_id, "--last", 0)


async def test_a_fork_shares_steps_for_nothing_and_goes_its_own_way(store):
    keys = []

    def pay(ctx: RunContext, amount: int) -> str:
        keys.append((amount, idempotency_key(ctx)))
        return f"paid {amount}"

    script = [Call("pay", amount=1), Call("task", prompt="dig"), Call("pay", amount=2), "first"]
    options = {"tools": [pay], "tasks": {"dig": [Call("pay", amount=9), "dug"]}}
    await build(store, script, **options).run("go", run_id="a")
    before, paid = rows_of(store, "a"), keys[:]
    fork = await store.fork("a", at=2, id="b", hint="Pay twice.", by="ann")
    assert fork.conversation_id == conversation_id_from_run_id("b")
    assert rows_of(store, "b")["cost"]["requests"] == 0

    agent = build(store, [*script[:3], "second"], **options)
    result = await agent.run("go", run_id="b")
    assert (result.output, agent.model.played) == ("second", [2, 3])
    assert "Pay twice." in str(result.all_messages()[4])
    [(amount, key)] = keys[len(paid) :]
    assert amount == 2
    assert key not in dict(paid).values()
    assert rows_of(store, "a") == before
    assert rows_of(store, "b")["cost"]["requests"] == 2
    assert sum(s.requests for s in (await store.read(ledger.totals, "model")).values()) == 8

    compared = said(store, "compare", "a", "b")
    assert "the same up to step 2. They part at step 3" in compared
    assert ["Answer", "first", "second"] in [line.split() for line in compared.splitlines()]

    await store.fork("b", at=3, id="c")
    prune(store, "a")
    prune(store, "b")
    agent = build(store, [*script[:3], "third"], **options)
    result = await agent.run("go", run_id="c")
    assert (result.output, agent.model.played) == ("third", [3])
    assert "Pay twice." in str(result.all_messages())
    assert rows_of(store, "c")["subagents"][0]["timeline"][0]["calls"][0]["result"] == "paid 9"


async def test_files_in_memory_are_as_they_were_after_any_step(store):
    chance, given = random.Random(17), {"seed.txt": "given", "never.txt": "same"}
    backend, states = StateBackend(given), []

    async def change(ctx: RunContext, n: int) -> str:
        for path in chance.sample(["seed.txt", "a/b.txt", "c.txt"], 2):
            if chance.random() < 0.3 and await ctx.workspace.exists(path):
                await ctx.workspace.remove(path)
            else:
                text = f"{'long ' * 99}{n} {leaks.SECRET * (chance.random() < 0.3)}"
                await ctx.workspace.write_bytes(path, text.encode())
        states.append(backend.files)
        return str(n)

    script = [Call("change", n=n) for n in range(8)]
    options = {"tools": [change], "capabilities": [Redact([leaks.SECRET])]}
    await build(store, [*script, "done"], **options).run(
        "go", run_id="a", deps=DeepAgentDeps(backend)
    )
    await store.fork("a", at=6, id="between")
    for step, source in [(1, "a"), (3, "between"), (6, "between"), (8, "a")]:
        fork = await store.fork(source, at=step)
        deps = DeepAgentDeps(backend if step == 3 else StateBackend(given))  # new, or used before
        await build(store, [*script[:step], "ok"], **options).run("go", run_id=fork.id, deps=deps)
        assert deps.backend.files == states[step - 1]
    assert not leaks.holds(leaks.raw(store))


@pytest.mark.parametrize("on_disk", [False, True])
async def test_the_model_knows_only_what_it_had_read(local, tmp_path, on_disk):
    given = {"early.txt": "one", "late.txt": "two"}
    (folder := tmp_path / "work").mkdir()
    for name, text in given.items():
        (folder / name).write_text(text)

    def deps(at):
        return DeepAgentDeps(LocalBackend(at) if on_disk else StateBackend(given))

    script = [Call("read", file_path="early.txt"), Call("read", file_path="late.txt")]
    script += [write("early.txt", "mine"), write("new.txt", "x"), "done"]
    await build(local, script).run("go", run_id="a", deps=deps(folder))
    fork = await local.fork("a", at=1, id="b")
    both = [write("early.txt", "fork"), write("late.txt", "unread")]
    await build(local, [script[0], both, "ok"]).run("go", run_id="b", deps=deps(fork.folder))
    assert [outcome for outcome, _ in outcomes(local, "b", 2)] == ["ok", "tool failed"]
    if on_disk:
        assert fork.folder == f"{folder}-b"
        contents = [
            {f.name: f.read_text() for f in at.iterdir()} for at in sorted(tmp_path.iterdir())
        ]
        assert contents == [
            {"early.txt": "mine", "late.txt": "two", "new.txt": "x"},
            {"early.txt": "fork", "late.txt": "two"},
        ]
        await local.fork("a", at=1, id="c")
        with pytest.raises(RunMismatch, match="work-c"):
            await build(local, script).run("go", run_id="c", deps=deps(folder))


async def test_after_folds_and_from_a_checkpoint_the_next_request_is_the_same(store, monkeypatch):
    monkeypatch.setattr(limits, "CHECKPOINT_STEPS", 5)
    monkeypatch.setattr(limits, "RESUMED_CHECKPOINT_STEPS", 5)
    replayed = []

    class Counts(Hooks):
        checkpointed = ()

        async def before_model_request(self, ctx, request_context):
            replayed.append(ctx.run_step)
            return request_context

    script = [Call("page", n=n) for n in range(22)]
    options = {"tools": [page], "window": 4_500, "capabilities": [Counts()]}
    await build(store, [*script, "done"], **options).run("go", run_id="a")
    expected = shown(store, "a", "--step", 13, "--request")["messages"]
    await store.fork("a", at=17, id="b")
    prune(store, "a")
    fork = await store.fork("b", at=12, id="c")
    prune(store, "b")
    greps = [Call("grep", pattern=f"page {n}, line 9:", path=".backstay") for n in (1, 14)]
    agent = build(store, [*script[:12], greps, "ok"], **options)
    agent.model._name = "claude-haiku-4-5"
    replayed.clear()
    result = await agent.run("go", run_id="c")
    assert replayed == [1, 11, 12, 13, 14]
    assert shown(store, "c", "--step", 13, "--request")["messages"] == expected
    found, missing = (text for _, text in outcomes(store, "c", 13))
    assert "page 1, line 9" in found
    assert "page 14, line 9:" not in missing.replace("'page 14, line 9:'", "")
    assert {(m.run_id, m.conversation_id) for m in result.all_messages()} == {
        ("c", fork.conversation_id)
    }
    prune(store, "c")
    assert await store.read(archive.sizes, fork.conversation_id) == {}


async def test_no_approval_carries_over(store):
    paid = []

    def pay(amount: int) -> str:
        paid.append(amount)
        return "paid"

    script = [Call("pay", amount=1), Call("pay", amount=2), Call("pay", amount=3), "done"]
    agent = build(store, script, tools=[pay], capabilities=[Approvals(ask=["pay"])])
    for verdict in (store.approve, store.deny, store.approve):
        with pytest.raises(RunPaused):
            await agent.run("go", run_id="a")
        await verdict((await store.pending("a"))[0].id, by="ann")
    with pytest.raises(NotForkable, match=r"Step 3 of run 'a' is not finished\. Fork at step 2"):
        await store.fork("a", at=3)
    await agent.run("go", run_id="a")
    await store.fork("a", at=2, id="b")
    with pytest.raises(RunPaused):
        await agent.run("go", run_id="b")
    assert paid == [1, 3]
    assert [request.args for request in await store.pending()] == [{"amount": 3}]
    assert outcomes(store, "b", 2)[0][0] == "denied"


async def test_changed_code_runs_no_shared_call(local):
    calls = []

    def send(to: str) -> str:
        calls.append(to)
        return "sent"

    script = [[Call("send", to="a"), Call("later", to="b")], "done"]
    await build(local, script, tools=[send]).run("go", run_id="a")
    await local.fork("a", at=1, id="b")
    agent = build(local, script, tools=[send], capabilities=[Approvals(ask=["send"])])
    agent.tool_plain(name="later")(send)
    assert (await agent.run("go", run_id="b")).output == "done"
    assert calls == ["a"]


async def test_secrets_can_be_revealed_in_a_fork_of_a_pruned_run(store):
    got = []

    def fetch() -> str:
        return "mail ann@example.org"

    def send(to: str) -> str:
        got.append(to)
        return "sent"

    def agent(*then):
        redact = Redact([leaks.SECRET], pii=True, reveal=["send"])
        return build(store, [Call("fetch"), *then], tools=[fetch, send], capabilities=[redact])

    await agent("done").run("go", run_id="a")
    await store.fork("a", at=1, id="b", hint=f"Use {leaks.SECRET}", by="ann")
    assert not leaks.holds(leaks.raw(store))
    prune(store, "a")
    await agent(lambda m: Call("send", to=leaks.placeholders(m)[0]), "ok").run("go", run_id="b")
    assert got == ["ann@example.org"]
    prune(store, "b")
    assert await store.read(lambda tx: tx.rows("SELECT * FROM backstay_sealed")) == []


async def test_at_the_last_step_a_hint_makes_it_go_on(local):
    await build(local, ["first"]).run("go", run_id="a")
    for hint, output in [(None, "first"), ("Again.", "second")]:
        fork = await local.fork("a", at=1, hint=hint, by="ann")
        assert (await build(local, ["-", "second"]).run("go", run_id=fork.id)).output == output
    # The hint came after step 1, so a fork of this fork does not get it.
    again = await local.fork(fork.id, at=1)
    assert (await build(local, ["-", "second"]).run("go", run_id=again.id)).output == "first"


async def test_a_fork_with_the_originals_history_keeps_out_of_its_conversation(local, tmp_path):
    (folder := tmp_path / "work").mkdir()
    (folder / "a.txt").write_text("one")
    deps = DeepAgentDeps(LocalBackend(folder))
    first = await build(local, ["hello"]).run("hi", run_id="turn-1", deps=deps)
    history, script = first.all_messages(), ["-", Call("ls"), Call("read", file_path="a.txt"), "ok"]
    options = {"message_history": history, "deps": deps}
    await build(local, script).run("go", run_id="turn-2", **options)
    fork = await local.fork("turn-2", at=1, id="b")
    options |= {"deps": DeepAgentDeps(LocalBackend(fork.folder)), "workspace": "new"}
    await build(local, [*script[:2], write("a.txt", "x"), "ok"]).run("go", run_id="b", **options)
    assert outcomes(local, "b", 2)[0][0] == "tool failed"
    assert await local.read(branching.conversation_of, "b") == fork.conversation_id


async def test_a_turn_is_forked_into_a_copy_of_its_workspace(store):
    ann = store.workspace("launch", actor="ann", tenant="acme")
    await ann.write("plan.md", "one\ntwo\nthree\nfour\n")

    async def ann_edits(_):
        await ann.write("plan.md", "one\ntwo\nthree\nFOUR\n", base=1)
        return write("notes.md", "first")

    def agent(*script):
        return build(store, ["hello", *script], capabilities=[ArtifactWorkspace()])

    read = Call("read", file_path="plan.md")
    session = await Session.start(ann, thread="main")
    await agent().run("hi", deps=session, run_id="turn-1")
    await agent(read, ann_edits, read, edit("notes.md", "first", "later"), "done").run(
        "go", deps=session, run_id="turn-2"
    )
    history = await session.messages()
    fork = await store.fork("turn-2", at=2, id="b")
    prune(store, "turn-2")
    copy = store.workspace(fork.workspace, actor="ann", tenant="acme")
    assert (await copy.read("notes.md")).text == "first"
    forked = await Session.start(copy, thread=fork.thread)
    result = await agent("-", "-", write("plan.md", "ONE\ntwo\nthree\nfour\n"), "ok").run(
        "go", deps=forked, run_id="b"
    )
    # By then the model had read only the first version, so Ann's change is kept.
    assert (await copy.read("plan.md")).text == "ONE\ntwo\nthree\nFOUR\n"
    assert len(await forked.messages()) == len(result.all_messages())
    assert ((await ann.read("notes.md")).text, await session.messages()) == ("later", history)
    assert (await store.run("b")).tenant == "acme"


async def test_a_workspace_without_a_thread_is_copied_too(local):
    def deps(name):
        return DeepAgentDeps(ArtifactBackend(local.workspace(name, actor="agent")))

    script = [write("a.md", "one"), write("a.md", "two"), "done"]
    await build(local, script).run("go", run_id="a", deps=deps("w"))
    fork = await local.fork("a", at=1, id="b")
    assert (await local.workspace("w-b", actor="ann").read("a.md")).text == "one"
    await build(local, script).run("go", run_id="b", deps=deps(fork.workspace))
    assert outcomes(local, "b", 2)[0][0] == "ok"


async def test_a_worker_takes_a_fork_once_it_is_asked_to(local):
    agent = build(
        local, [Call("page", n=1), lambda m: str(len(m[-1].parts))], tools=[page], name="x"
    )
    async with Worker(local, [agent]) as worker:
        await worker.wait(await worker.submit("x", "go", run_id="a", context={"user": 7}))
        await local.fork("a", at=1, id="b", hint="More.", by="ann")
        assert (await worker.wait("b")).status == "new"
        await local.resume("b")
        run = await worker.wait("b")
    assert (run.status, run.output, run.context) == ("done", "2", {"user": 7})


async def test_a_fork_has_the_whole_budget(local):
    script = [*(Call("page", n=n) for n in range(6)), "done"]
    await build(local, script, tools=[page]).run("go", run_id="a")
    spent = await local.read(ledger.run_usd, "a")
    await local.fork("a", at=6, id="b")
    tracking = CostTracking(spent * Decimal("0.9"))
    await build(local, script, tools=[page], cost_tracking=tracking).run("go", run_id="b")
    assert 0 < tracking.total_usd < spent / 2


async def test_what_cannot_be_forked_is_refused_and_leaves_nothing(local, tmp_path):
    def fail() -> str:
        raise Crash

    (folder := tmp_path / "work").mkdir()
    (folder / "a").touch()
    script, deps = [Call("task", prompt="dig"), Call("fail")], DeepAgentDeps(LocalBackend(folder))
    with suppress(Crash):
        await build(local, script, tools=[fail], tasks={"dig": ["dug"]}).run(
            "go", run_id="a", deps=deps
        )
    await build(local, ["done"]).run("go", run_id="memory")
    before = rows(local)
    for source, options, error, text in [
        ("a", {"at": 3}, UnknownStep, "no step 3. Its steps are 1 to 2"),
        ("a", {"at": 0}, UnknownStep, "no step 0"),
        ("a", {"at": "1"}, UnknownStep, "no step '1'"),
        ("a", {"at": 2}, NotForkable, "not finished. Fork at step 1"),
        ("a", {"at": 1, "id": "memory"}, RunMismatch, "is taken"),
        ("a", {"at": 1, "folder": folder}, NotForkable, "exists already"),
        ("a", {"at": 1, "folder": folder / "a" / "b"}, NotForkable, "cannot be made"),
        ("memory", {"at": 1, "folder": tmp_path / "x"}, NotForkable, "did not work in a folder"),
        (rows_of(local, "a")["subagents"][0]["id"], {"at": 1}, NotForkable, "sub-agent of run 'a'"),
    ]:
        with pytest.raises(error, match=text):
            await local.fork(source, **options)
    assert (rows(local), sorted(tmp_path.rglob("*"))) == (before, [folder, folder / "a"])


@pytest.mark.parametrize("version", [1, 2])
async def test_runs_of_earlier_formats_are_shown_and_forked(version, tmp_path):
    store, calls = Store(specimen(version, tmp_path)), []
    request = shown(store, "finished", "--step", 2, "--request")
    assert not request["is_exact"]
    assert "needle" in parts_of(request)[-1]["content"]
    assert "was not recorded" in said(store, "show", "finished", "--step", 1, "--request")
    fork = await store.fork("finished", at=2)
    result = await old_runs.agent(store, "finished", calls).run("go", run_id=fork.id)
    assert (result.output, results(result)[-1], calls) == ("Done.", "Seen.", [])
    assert shown(store, fork.id, "--step", 3, "--request")["is_exact"]
    with pytest.raises(NotForkable, match=r"did not keep its files by step\. .* from step 2 on"):
        await store.fork("finished", at=1)
    with pytest.raises(NotForkable, match="did not keep its files by step"):
        await _fork_before_a_call(store)
    turn = await store.fork("turn", at=1)
    copy = store.workspace(turn.workspace, actor="ann", tenant="acme")
    assert (await copy.read("plan.md")).text == "one\n2\nthree\n"


async def _fork_before_a_call(store):
    for request in await store.pending("waiting"):
        await store.approve(request.id, by="ann")
    await old_runs.agent(store, "waiting", []).run("go", run_id="waiting")
    await store.fork("waiting", at=1)
