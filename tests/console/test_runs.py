"""Runs and the inbox, over real HTTP."""

import asyncio
import html
import json
import re

import pytest

from backstay import (
    Approvals,
    CostTracking,
    StoppedByPerson,
    ToolsetUnavailable,
    Worker,
)
from backstay.guards import Redact
from backstay.store import schedule, workers
from backstay.store.links import run_url
from backstay.testing import Call
from tests.console.support import PRICED, agent_of, ids, run
from tests.support.console import Hold, later, now
from tests.support.helpers import crash_once, results


def test_runs_are_searched_filtered_and_paged(console):
    store, api, odd = console.store, console.client(), "dag/task #1?%2F/stop"
    run(store, "a", task="Über 100% of the logs")
    run(store, odd, [crash_once("done")], task="Ship 1000 things")
    run(store, "c", task="ship the_logs")

    def found(**params):
        return ids(api.get("/api/runs", params=params))

    assert found(limit=2) == ["c", odd]
    assert found(before=odd) == found(q="100%") == found(q="über") == ["a"]
    assert found(q="SHIP logs") == found(q="the_") == ["c"]
    assert found(status="failed") == found(q="dag/") == [odd]
    assert found(since="2999-01-01") == []
    assert "Ship 1000 things" in api.get(run_url(odd, console.url)).text


def test_a_run_has_its_timeline_usage_and_budget(console):
    script = [*(["looking", Call("ls", path=f"d{n}")] for n in range(4)), "done"]
    run(console.store, "r", script, cost_tracking=CostTracking(budget_usd=2, account="team"))
    api = console.client()
    report = api.get("/api/runs/r").json()
    assert (report["output"], report["model"], len(report["usage"])) == ("done", PRICED, 5)
    spent = report["cost"]["usd"]
    assert report["budget"] == {"usd": 2, "spent_usd": spent}
    assert report["usage"][-1]["usd"] == report["run"]["usd"] == spent > 0
    spend = api.get("/api/spend").json()
    assert spend["by_account"]["team"] == spend["by_model"]["claude-sonnet-4-6"] == report["cost"]
    pages = [api.get(f"/api/timeline/r?limit=2&last={last}").json() for last in (1, 3, 99)]
    assert [[step["step"] for step in page["steps"]] for page in pages] == [[1], [2, 3], [4, 5]]
    assert [[e["kind"] for e in page["events"]] for page in pages] == [["started"], [], ["done"]]
    assert pages[0]["steps"][0]["calls"][0]["title"] == "ls d0"


def test_decisions_are_attributed_and_the_first_one_stands(console):
    calls = [Call("pay", amount=900), Call("pay", amount=5), Call("ask_user", question="Which?")]
    store, alice, bob = console.store, console.client(), console.client("bob")
    run(store, "r", [calls, "done"])
    big, small, question = (
        f"/api/requests/{each['request']['id']}"
        for each in alice.get("/api/inbox").json()["requests"]
    )
    assert alice.post(f"{big}/approve", json={"arguments": {"amount": 9}}).status_code == 422
    nested = {"args": {"amount": json.loads("[" * 400 + "]" * 400)}}
    assert "nested" in alice.post(f"{big}/approve", json=nested).json()["error"]
    edited = alice.post(f"{big}/approve", json={"args": {"amount": 9}}).json()
    assert edited["decision"]["by"] == "alice"
    assert "approved by alice" in bob.post(f"{big}/deny").json()["error"]
    bob.post(f"{small}/deny", json={"reason": "Too small."})
    bob.post(f"{question}/answer", json={"text": "The blue one."})
    assert [each["id"] for each in alice.get("/api/inbox").json()["ready"]] == ["r"]
    told = str(results(run(store, "r", [calls, "done"])))
    assert all(text in told for text in ("paid 9", "Too small.", "The blue one."))
    assert "paid 900" not in told


def test_a_run_is_steered_stopped_and_dismissed(console):
    hold, api = Hold("never"), console.client()
    agent = agent_of(console.store, [hold, "done"])
    for attempt in (1, 2):
        hold.reached.clear()
        result = later(agent.run("go", run_id="r"))
        hold.reached.wait()
        assert api.post("/api/runs/r/messages", json={"text": "Be brief."}).status_code == 204
        assert api.post("/api/runs/r/stop").json() == {"was_running": True}
        with pytest.raises(StoppedByPerson):
            result()
        [stalled] = api.get("/api/inbox").json()["stalled"]
        assert "alice" in stalled["error"]
        assert stalled["attempts"] == attempt
        api.post("/api/runs/r/dismiss")
        assert api.get("/api/inbox").json()["stalled"] == []


def test_what_utf8_cannot_hold_is_shown_as_escapes(one):
    run(one.store, "r", [["a\ud800", Call("ls", path="b\ud800\u202e")], "c\ud800"], task="d\ud800")
    api = one.client()
    assert api.get("/api/timeline/r").json()["steps"][0]["text"] == "a\\ud800"
    assert "b\\ud800\\u202e" in api.get("/runs/r").text


def test_a_long_task_is_shown_and_searched_whole_but_masked(console):
    task, api = (
        "Check the export.\n" * 30 + "Customer: Zebra, with hunter2-hunter2",
        console.client(),
    )
    run(console.store, "r", task=task, capabilities=[Redact(secrets=["hunter2-hunter2"])])
    shown = api.get("/api/runs/r").json()["run"]["task"]
    assert shown.startswith(task.removesuffix("hunter2-hunter2"))
    assert "hunter2" not in shown
    assert "Customer: Zebra" in api.get("/runs/r").text
    assert [ids(api.get("/api/runs", params={"q": q})) for q in ("zebra", "hunter2")] == [["r"], []]


def test_an_approval_shows_characters_that_have_no_width(one):
    written = "👩\u200d💻 ❤\ufe0f 1\ufe0f\u20e3 می\u200cخواهم"
    args = {"file_path": "a\u200bb\u200dc\U000e0041", "content": written}
    run(one.store, "r", [Call("write", **args)], capabilities=[Approvals(ask=["write"])])
    page = one.client().get("/").text
    assert "a\\u200bb\\u200dc\\udb40\\udc41</span>" in page
    assert written in page
    assert json.loads(html.unescape(re.search(r'JSON">(.*?)</textarea>', page, re.S)[1])) == args


def test_runs_that_no_worker_is_there_for_are_in_the_inbox(console):
    def down(_):
        raise ToolsetUnavailable("The database is down.")

    store, api = console.store, console.client()
    worker = Worker(store, [agent_of(store, [down], name="clerk")])

    async def park():
        async with worker:
            await worker.submit("clerk", "Early.", run_id="parked")
            while (await store.run("parked")).status != "waiting":
                await asyncio.sleep(0.01)
        await worker.submit("clerk", "Late.", run_id="new")

    def stranded():
        return [each["id"] for each in api.get("/api/inbox").json()["stranded"]]

    now(park())
    assert stranded() == ["parked", "new"]
    assert api.get("/").text.count("No worker for the agent") == 2
    store.write_sync(workers.check_in, "w", [store.read_sync(schedule.driver_of, "new")])
    assert stranded() == []
