"""Resuming, undoing, forking and starting runs through the API, and who may."""

import html
from contextlib import suppress
from decimal import Decimal

import pytest
from pydantic_ai import RunContext

from backstay import (
    ArtifactWorkspace,
    Batch,
    BudgetExceeded,
    CostTracking,
    DeepAgentDeps,
    Durable,
    LocalBackend,
    Session,
    Store,
    Verify,
    Waits,
    Worker,
    create_deep_agent,
)
from backstay.cli import launches
from backstay.cli.commands import worker as workers
from backstay.core import limits
from backstay.store import runs, schedule
from backstay.testing import Call, ScriptedModel
from tests.console.support import PRICED, W, agent_of, ids, run, say, turns
from tests.support.console import Console, now
from tests.support.helpers import Crash, backstay, command, crash_once, results, wait_until

pytestmark = pytest.mark.parametrize(
    "store", ["sqlite", pytest.param("postgres", marks=pytest.mark.exhaustive)], indirect=True
)

ONCE = {"Idempotency-Key": "1"}
WRITES = [Call("write", file_path=name, content="theirs\n") for name in ("a", "b")]


def echo(messages):
    return messages[-1].parts[-1].content


def named(script, name="ops", **options):
    return create_deep_agent(ScriptedModel(script, model=PRICED), name=name, **options)


def reaches(api, run_id, status):
    """The run's report, once it has this status and no worker is about to change that."""

    def has_reached():
        report = api.get(f"/api/runs/{run_id}").json()
        is_due = (report["way_on"] or {}).get("due_at") and not report["waits"]
        return report["run"]["status"] == status and not is_due

    wait_until(has_reached, 20)
    return api.get(f"/api/runs/{run_id}").json()


def give(api, text="Go.", **options):
    return api.post("/api/tasks", json={"text": text}, **options).raise_for_status().json()["id"]


def page(api, address):
    return html.unescape(api.get(address).raise_for_status().text)


def in_folder(store, folder, run_id, script, **options):
    folder.mkdir()
    agent = agent_of(store, script, **options)
    now(agent.run("go", run_id=run_id, deps=DeepAgentDeps(LocalBackend(folder))))
    return folder


def test_a_task_starts_once_in_the_callers_tenant_and_resumes_once_with_its_hint(store):
    with Console(store, worker=Worker(store, [named([crash_once(Call("ls")), echo])])) as console:
        api, other = console.client(tenant="acme"), console.client()
        assert api.post("/api/tasks", json={"text": " "}).status_code == 422
        assert api.post("/api/tasks", json={"text": "x", "agent": "nobody"}).status_code == 422
        run_id = give(api, headers=ONCE)
        assert give(api, headers=ONCE) == run_id
        way = reaches(api, run_id, "failed")["way_on"]
        assert (way["cause"], way["is_here"], way["can_resume"]) == ("error", True, True)
        assert (ids(api.get("/api/runs")), ids(other.get("/api/runs"))) == ([run_id], [])

        resume = f"/api/runs/{run_id}/resume"
        assert other.post(resume).status_code == 404
        for _ in range(2):
            api.post(resume, json={"hint": "Look first."}, headers=ONCE).raise_for_status()
            reaches(api, run_id, "done")
        kinds = [event["kind"] for event in api.get(f"/api/timeline/{run_id}").json()["events"]]
        assert [kinds.count(kind) for kind in ("submitted", "message", "resume_asked")] == [1] * 3
        assert api.post(resume).json()["code"] == "run_finished"
        assert give(other, headers=ONCE) != run_id


def test_the_operator_raises_a_runs_own_budget_but_never_an_accounts(store):
    own = named(["Done."], cost_tracking=CostTracking("0.0001"))
    shared = named(["Done."], "team", cost_tracking=CostTracking("0.0001", account="team"))
    with Console(store, worker=Worker(store, [own, shared])) as console:
        api, acme = console.client(), console.client(tenant="acme")

        def stopped(api, agent):
            run_id = api.post("/api/tasks", json={"text": "Go.", "agent": agent}).json()["id"]
            return run_id, reaches(api, run_id, "stopped")["way_on"]

        for caller, agent, said in ((acme, "ops", "agent's code"), (api, "team", "account `team`")):
            run_id, way = stopped(caller, agent)
            assert (way["takes_budget"], said in way["advice"]) == (False, True)
            refused = caller.post(f"/api/runs/{run_id}/resume", json={"budget_usd": 5})
            assert refused.status_code == 403
            assert now(store.run(run_id)).due_at is None

        run_id, way = stopped(api, "ops")
        for wrong in ("0.0001", "-1", "NaN", "1e30", "lots"):
            refused = api.post(f"/api/runs/{run_id}/resume", json={"budget_usd": wrong})
            assert refused.status_code == 422
        api.post(f"/api/runs/{run_id}/resume", json={"budget_usd": way["suggested_usd"]})
        assert reaches(api, run_id, "done")["budget"]["usd"] == 1
        stopped(api, "ops")  # the next run has the agent's own cap again


def test_a_chat_turn_is_resumed_and_forked_unless_a_later_one_has_overtaken_it(store):
    script = [Call("write", file_path="a.md", content="a"), "Written.", "Again."]
    with Console(store, agent=named(script, cost_tracking=CostTracking("0.0001"))) as console:
        api = console.client()
        for count in (1, 2):
            say(api, "Write.")
            wait_until(lambda: turns(api) == [("stopped", None)] * count)  # noqa: B023
        later, earlier = ids(api.get("/api/runs"))
        assert "A later turn" in api.post(f"/api/runs/{earlier}/resume").json()["error"]
        assert "same id" not in page(api, f"/runs/{later}")
        api.post(f"/api/runs/{later}/resume", json={"budget_usd": 1}).raise_for_status()
        assert reaches(api, later, "done")["output"] == "Written."

        fork = api.post(f"/api/forks/{later}", json={"at": 1}).json()["fork"]
        reaches(api, fork["id"], "stopped")  # what was granted to its source is not its own
        api.post(f"/api/runs/{fork['id']}/resume", json={"budget_usd": 1})
        assert reaches(api, fork["id"], "done")["output"] == "Written."
        assert len(turns(api)) == 2


def test_a_task_for_the_chats_agent_gets_a_thread_of_its_own(store):
    def whose(ctx: RunContext[Session]) -> str:
        return ctx.deps.workspace.tenant

    model = ScriptedModel([Call("whose"), echo])
    agent = create_deep_agent(model, tools=[whose], capabilities=[ArtifactWorkspace()])
    with Console(store, agent=agent) as console:
        api = console.client(tenant="acme")
        run_id = give(api, headers=ONCE)
        assert reaches(api, run_id, "done")["output"] == "acme"
        assert [give(api, headers=ONCE)] == ids(api.get("/api/runs")) == [run_id]


def test_a_page_says_who_can_drive_a_run_that_this_server_cannot(store):
    run(store, "unnamed", [crash_once("Done.")])
    run(store, "named", [crash_once("Done.")], name="ops")
    with Console(store) as console:
        api = console.client()
        assert api.post("/api/tasks", json={"text": "Go."}).status_code == 404
        assert "Only its program" in api.post("/api/runs/unnamed/resume").json()["error"]
        assert "No worker for the agent <code>ops</code> is alive" in page(api, "/")
        way = api.post("/api/runs/named/resume").json()
        assert (way["goes_on"], way["has_worker"]) == (True, False)
        with Console(store, worker=Worker(store, [named([Call("ask_user", question="?")])])):
            wait_until(lambda: "alive elsewhere" in page(api, "/runs/named"))


def test_a_commands_budget_and_price_are_signed_again_only_if_they_were_its_users(store, tmp_path):
    for run_id in ("own", "altered"):
        store.write_sync(launches.register, run_id, launches.Launch("go", str(tmp_path)))
        with suppress(BudgetExceeded):
            run(store, run_id, cost_tracking=CostTracking("0.0001"))
    altered = store.read_sync(runs.detail, "altered", "launch") | {"allow_all": True}
    store.write_sync(runs.set_detail, "altered", "launch", altered)
    more = {"budget_usd": "2.5", "input_price": 3, "output_price": "15"}
    with Console(store) as console:
        api = console.client()
        assert api.post("/api/runs/own/resume", json=more).status_code == 403
        assert "backstay resume own --budget 1.00 --store" in page(api, "/runs/own")

    async def never(_):
        return False

    worker = workers.build(store, [], notify=[])
    worker.drivers[launches.driver()].accepts = never
    with Console(store, worker=worker) as console:
        api = console.client()
        refused = api.post("/api/runs/altered/resume", json=more)
        assert "not set by this user" in refused.json()["error"]
        assert not store.read_sync(schedule.is_active, "altered")
        assert api.post("/api/runs/own/resume", json={"input_price": 3}).status_code == 422
        api.post("/api/runs/own/resume", json=more).raise_for_status()
    launch = store.read_sync(launches.load_own, "own")
    assert (launch.budget, launch.price) == ("2.5", ["3", "15"])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_commands_run_gets_its_price_and_then_its_budget_from_the_console(store, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from backstay import create_deep_agent, testing\n"
        "agent = create_deep_agent(testing.ScriptedModel(['Done.'], model='local:mine'))\n"
    )
    options = ["--agent", "mine:agent", "--budget", "0.0001", "--store", store.address]
    backstay("run", "Go.", "--id", "r", *options, cwd=tmp_path)
    with Console(store) as console:
        shown = page(console.client(), "/runs/r")
        assert ("--price 3,15" in shown, "IN,OUT" in shown) == (True, False)
    with Console(store, worker=workers.build(store, [], notify=[])) as console:
        api = console.client()
        assert 'name="input_price"' in page(api, "/runs/r")
        api.post("/api/runs/r/resume", json={"input_price": 3, "output_price": 15})
        budget = reaches(api, "r", "stopped")["way_on"]["suggested_usd"]
        api.post("/api/runs/r/resume", json={"budget_usd": budget})
        assert reaches(api, "r", "done")["output"] == "Done."


def test_a_wait_is_shown_and_ended_and_a_late_signal_is_not_kept(store):
    wait = Call("wait_for_signal", key="paid", timeout_seconds=600)
    script = [wait, wait, lambda messages: repr(results(messages))]
    with Console(store, worker=Worker(store, [named(script, capabilities=[Waits()])])) as console:
        api = console.client()
        [first] = reaches(api, run_id := give(api), "waiting")["waits"]
        assert "At most until" in page(api, f"/runs/{run_id}")
        assert api.get("/api/inbox").json()["ready"] == []
        signal = f"/api/requests/{first['id']}/signal"
        assert console.client(tenant="acme").post(signal, json={}).status_code == 404
        api.post(signal, json={"payload": {"usd": 7}}).raise_for_status()
        assert api.post(signal, json={"payload": 8}).json()["code"] == "already_decided"
        assert "Signalled by alice" in page(api, f"/requests/{first['id']}")
        [second] = reaches(api, run_id, "waiting")["waits"]
        api.post(f"/api/requests/{second['id']}/deny")
        assert reaches(api, run_id, "done")["output"] == "[{'usd': 7}, 'alice ended the wait.']"


def test_changes_are_undone_redone_and_forked_once_and_only_by_the_operator(store, tmp_path):
    ours = in_folder(store, tmp_path / "ours", "r", [*WRITES, "Done."])
    theirs = in_folder(store, tmp_path / "theirs", "t", [*WRITES, "Done."], tenant="acme")
    with Console(store) as console:
        api, acme = console.client(), console.client(tenant="acme")
        for run_id, status in (("r", 404), ("t", 403)):
            verbs = ("undo", "redo", "accept", "discard")
            refused = [acme.post(f"/api/changes/{run_id}/{verb}") for verb in verbs]
            refused.append(acme.post(f"/api/forks/{run_id}", json={"at": 1}))
            assert {response.status_code for response in refused} == {status}
        assert (len(list(theirs.iterdir())), list(tmp_path.glob("theirs-*"))) == (2, [])
        assert "/undo" not in page(acme, "/runs/t?view=changes")
        assert [change["steps"] for change in api.get("/api/changes/r").json()] == [[1], [2]]

        def files_after(verb, key, **body):
            for _ in range(2):
                once = {"Idempotency-Key": key}
                api.post(f"/api/changes/r/{verb}", json=body, headers=once).raise_for_status()
            return sorted(file.name for file in ours.iterdir())

        assert files_after("undo", "1", to=1) == ["a"]
        assert files_after("undo", "2") == []
        assert files_after("redo", "3") == ["a"]
        assert "alice undid the changes after step 1." in page(api, "/runs/r")

        forks = [api.post("/api/forks/r", json={"at": 1}, headers=ONCE).json() for _ in range(2)]
        assert forks[0] == forks[1]
        assert [str(it) for it in tmp_path.glob("ours-*")] == [forks[0]["fork"]["folder"]]

        reads = "steps", "sent", "search", "export", "caveats", "images"
        refused = [acme.get(f"/api/{part}/r?step=1&q=a&call=a") for part in reads]
        refused.append(acme.post("/api/follow-ups/r", json={"text": "More."}))
        assert {response.json()["error"] for response in refused} == {"There is no run 'r'."}


def test_a_run_shows_its_check_sandbox_caveats_and_requests(store, tmp_path):
    (tmp_path / "work").mkdir()
    script = [Call("execute", command="mkdir node_modules; echo '<b>' > node_modules/x"), "Done."]
    agent = create_deep_agent(
        ScriptedModel(script), capabilities=[Verify("echo '<i>fine'")], durable=Durable(store)
    )
    backend = LocalBackend(tmp_path / "work", commands=True)
    now(agent.run("Install <u>it", run_id="r", deps=DeepAgentDeps(backend)))
    with Console(store) as console:
        api = console.client(read_only=True)
        report, shown = api.get("/api/runs/r").json(), page(api, "/runs/r?view=changes")
        [caveat] = api.get("/api/caveats/r").json()
        for text in ("Done, checked", "<i>fine", report["sandbox"]["text"], caveat):
            assert text in shown
        assert "<form data-api" not in shown
        assert "Install <u>it" in page(api, "/runs/r?view=request&step=2").partition("To the")[2]
        views = ["/runs/r?view=request&step=2", "/runs/r?q=<b>", "/compare?a=r&b=r"]
        raw = "".join(api.get(address).raise_for_status().text for address in views)
        assert ("<u>" in raw, "<i>" in raw, "'<b>'" in raw) == (False, False, False)
        assert api.get("/runs/r?step=9").status_code == 404
        assert console.client(tenant="acme").get("/compare?a=r&b=r").status_code == 404


def test_a_threads_oldest_entry_stays_for_whoever_has_been_shown_it(store):
    with Console(store) as console:
        api = console.client()

        def texts(**query):
            found = api.get("/api/threads/main", params=W | {"limit": 2} | query).json()
            return "".join(message["text"] for message in found["messages"]), found["first"]

        for text in "abcde":
            say(api, text)
        (_, latest), (_, earlier) = texts(), texts(skip=2)
        say(api, "f")
        assert (texts()[0], texts(first=latest)[0]) == ("ef", "def")
        assert texts(skip=2, first=earlier)[0] == "bc"


def test_the_command_lists_a_reservation_beside_the_cost(store):
    run(store, "r")
    hold = "UPDATE backstay_charges SET confirmed = 0"
    store.write_sync(lambda tx: tx.execute(hold))
    held = now(Store(store.address).run("r")).usd.quantize(Decimal("0.0001"))
    assert f"$0.00 + ${held} unconfirmed" in command("runs", "--store", store.address).output


def test_a_batch_shows_its_progress_and_is_one_entry_in_the_inbox(store, monkeypatch):
    def answer(messages):
        if "<b>" in echo(messages):
            raise Crash(echo(messages))
        return "Fine."

    monkeypatch.setattr(limits, "PAGE_ROWS", 1)
    rows = [{"name": name} for name in ("a", "<b>1", "<b>2")]
    now(Batch(named([answer]), rows, prompt="Greet {name}", id="a/b", store=store).run())
    with Console(store) as console:
        api, acme = console.client(), console.client(tenant="acme")
        [batch] = api.get("/api/batches").json()
        assert (batch["status"], batch["ended"], batch["failed"]) == ("failed", 3, 2)
        assert "3 of 3 rows ended" in page(api, "/batches")
        shown = api.get("/batches/a%2Fb").text
        assert ("Greet &lt;b&gt;1" in shown, "--retry-failed" in shown) == (True, True)
        assert ("after=2" in shown, "Row 3" in shown) == (True, False)
        assert "Row 3" in page(api, "/batches/a%2Fb?rows=failed&after=2")
        [row] = api.get("/api/rows/a%2Fb?status=done").json()
        assert (row["number"], row["result"]) == (1, "Fine.")
        queries = "", "q=greet", "sort=cost", "status=failed"
        assert [len(ids(api.get(f"/api/runs?{it}"))) for it in queries] == [0, 3, 3, 2]
        assert "Run the batch again" in page(api, "/runs/a%2Fb:2")

        refused = [acme.get(f"/api/{part}/a%2Fb") for part in ("batches", "rows")]
        refused.append(acme.post("/api/batches/a%2Fb/dismiss"))
        assert {it.json()["error"] for it in refused} == {"There is no batch 'a/b'."}
        assert acme.get("/api/batches").json() == []
        inbox = api.get("/api/inbox").json()
        assert (inbox["stalled"], [it["rows"] for it in inbox["batches"]]) == ([], [2])
        assert "/batches/a%2Fb" in page(api, "/")
        api.post("/api/batches/a%2Fb/dismiss").raise_for_status()
        assert not any(api.get("/api/inbox").json().values())
