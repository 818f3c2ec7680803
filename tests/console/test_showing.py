"""Over real HTTP: nothing is cut or wrong without saying so."""

import html
import json
import re
import shlex
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest
from pydantic_ai import Agent
from pydantic_ai.exceptions import ModelConnectionError

from backstay import (
    Approvals,
    DeepAgentDeps,
    Durable,
    LocalBackend,
    RunPaused,
    StoppedByPerson,
    Store,
    Worker,
    create_deep_agent,
)
from backstay.core import limits
from backstay.guards import Redact
from backstay.testing import Call, ScriptedModel
from backstay.workspace import Edit, Write
from tests.console.support import PRICED, W, agent_of, ids, run, turns
from tests.support.console import Console, Hold, later, now
from tests.support.helpers import backstay, command, crash_once, wait_until
from tests.support.provider import Fault

AGENT = f"""
from backstay import create_deep_agent
from backstay.testing import ScriptedModel
agent = create_deep_agent(ScriptedModel(["Done."], model={PRICED!r}))
"""


def in_folder(store, folder, script, **options):
    agent = create_deep_agent(ScriptedModel(script), durable=Durable(store), **options)
    return now(agent.run("go", run_id="r", deps=DeepAgentDeps(LocalBackend(folder, commands=True))))


def follow(api, page, label):
    """The page that the link with this label leads to."""
    link = re.search(rf'href="([^"]*)">{label}', page.text)
    return api.get(page.url.join(html.unescape(link[1]))).raise_for_status()


def test_a_long_result_keeps_its_end_and_a_failed_command_is_marked(one, tmp_path):
    commands = ["seq 2000; echo Traceback; exit 1", "echo '[Exit code 1]'"]
    in_folder(one.store, tmp_path, [[Call("execute", command=it) for it in commands], "done"])
    api = one.client()
    failed, passed = api.get("/api/timeline/r").json()["steps"][0]["calls"]
    assert re.fullmatch(r"1\n2\n.*are left out.*Traceback\n\[Exit code 1\]", failed["result"], re.S)
    assert [(it["is_cut"], it["failed"]) for it in (failed, passed)] == [(True,) * 2, (False,) * 2]
    page = api.get("/runs/r")
    assert re.findall(r'class="call (\w+)', page.text) == ["bad", "ok"]
    assert "\n1000\n" not in page.text
    assert "\n1000\n" in follow(api, page, "Show all of it").text


def test_a_write_is_approved_as_a_masked_diff_in_its_folder(one, tmp_path):
    old = "KEY=hunter2-hunter2\n" + "".join(f"line {n}\n" for n in range(1_200))
    (tmp_path / "a.txt").write_bytes(old.replace("\n", "\r\n").encode())
    new = old.replace("line 1\n", "line one\n").partition("\n")[2]
    guards = [Approvals("write"), Redact(secrets=["hunter2-hunter2"])]
    script = [Call("read", file_path="a.txt"), Call("write", file_path="a.txt", content=new), "ok"]
    with pytest.raises(RunPaused):
        in_folder(one.store, tmp_path, script, capabilities=guards)
    api = one.client()
    page = api.get("/").text
    assert f"Run <code>r</code>, in <code>{tmp_path}</code>" in page
    assert re.findall(r'<tr class="(added|removed)', page) == ["removed", "removed", "added"]
    assert "hunter2" not in page
    api.post(f"/api/requests/{now(one.store.pending())[0].id}/approve")
    assert in_folder(one.store, tmp_path, script, capabilities=guards).output == "ok"


@dataclass
class Fee:
    cents: int = 0


def test_edited_arguments_are_checked_while_the_request_is_open(one):
    def transfer(to: str, amount: int, fee: Fee, default: str = "a-secret-default") -> str:
        return to

    call = Call("transfer", to="ann", amount="5", fee={})
    agent = create_deep_agent(
        ScriptedModel([call]),
        tools=[transfer],
        capabilities=[Approvals("transfer"), Redact()],
        durable=Durable(one.store),
    )
    with pytest.raises(RunPaused) as paused:
        now(agent.run("go", run_id="r"))
    api, address = one.client(), f"/api/requests/{paused.value.requests[0].id}/approve"
    for args, fault in [
        ({**call.args, "amuont": 1}, "amuont"),
        ({**call.args, "amount": "many"}, "amount: 'many' is not of type"),
        ({**call.args, "fee": {"cnets": 1}}, "fee: 'cnets' is not one of"),
        ({"amount": 1, "fee": {}}, "'to' is a required"),
        (None, "not null"),
    ]:
        assert fault in api.post(address, json={"args": args}).json()["error"]
    edited = api.post(address, json={"args": {**call.args, "to": "bob", "default": "x"}})
    assert edited.json()["decision"]["verdict"] == "approved"


def test_each_list_and_diff_leads_to_its_rest(one, monkeypatch):
    for name in ("INBOX_ROWS", "PAGE_ROWS", "DECIDED_PROPOSALS", "SHOWN_DIFF_LINES"):
        monkeypatch.setattr(limits, name, 2)
    ws, api = one.store.workspace("launch", actor="bob"), one.client()
    for n in range(1, 4):
        now(ws.write("a.md", f"{n}\n", base=n - 1 or None))
        now(ws.propose(Write(f"{n}.md", "start\nmiddle\nend\n"), rationale=f"Reason {n}"))
        now(ws.post("main", f"Message {n}"))
    page = api.get("/")
    assert ["end" in page.text, "middle<" in page.text, ">Accept<" in page.text] == [1, 0, 0]
    assert "Reason 3" in follow(api, page, "There are more").text
    assert re.search("middle<.*>Accept<", follow(api, page, "See all of it").text, re.S)
    for n in range(1, 4):
        api.post(f"/api/proposals/{n}/reject", params=W, json={"reason": "No."})
    page = api.get("/workspace?name=launch&view=proposals")
    assert "Reason 1" in follow(api, page, "Older proposals").text
    page = api.get("/workspace?name=launch&view=history&path=a.md")
    assert 'id="version-1"' in follow(api, page, "1 earlier version").text
    pages = [api.get("/api/threads/main", params={**W, "limit": 2, "skip": n}) for n in (0, 2)]
    assert [(len(p.json()["messages"]), p.json()["has_earlier"]) for p in pages] == [(2, 1), (1, 0)]


def test_cost_covers_sub_agents_and_leaves_out_reservations(console):
    hold, api = Hold("leaf"), console.client()
    tasks = {"child": [Call("task", prompt="leaf"), "ok"], "leaf": [Call("ls"), hold]}
    agent = agent_of(console.store, [Call("task", prompt="child"), "done"], tasks=tasks)
    result = later(agent.run("go", run_id="r"))
    hold.reached.wait()
    family = api.get("/api/runs?q=r").json()
    for listed in family:
        cost = api.get(f"/api/runs/{listed['id']}").json()["cost"]
        assert listed["usd"] == cost["spent_usd"] > 0
        assert listed["unconfirmed_usd"] == cost["unconfirmed_usd"] > 0
    assert len(family) == 3
    hold.released.set()
    result()
    before = api.get("/api/runs/r").json()
    now(agent.run("go", run_id="r", instructions="Changed since."))
    assert api.get("/api/runs/r").json() == before


def test_spend_is_given_for_any_days_down_to_the_dearest_runs(console):
    store, api = console.store, console.client()
    for run_id, steps, day in (("a", 2, "2020-01-02"), ("b", 0, "2020-01-02"), ("c", 1, None)):
        run(store, run_id, [*(Call("ls", path=str(n)) for n in range(steps)), "done"])
        move = "UPDATE backstay_charges SET day = coalesce(?, day) WHERE run = ?"
        store.write_sync(lambda tx, *values: tx.execute(*values), move, day, run_id)
    days = {"since": "2020-01-02", "until": "2020-01-02"}
    spent = api.get("/api/spend", params=days).json()
    assert [each["id"] for each in spent["dearest_runs"]] == ["a", "b"]
    options = [f"--{name}={value}" for name, value in {**days, "store": store.location}.items()]
    printed = json.loads(command("cost", "--json", *options).stdout)
    assert printed["total"]["usd"] == spent["total"]["usd"]
    assert [each["run"] for each in printed["by_run"]] == ["a", "b"]
    page = follow(api, api.get("/spend?since=&until=&days=0"), "2020-01-02")
    assert re.findall(r'/runs/(\w)"', page.text) == ["a", "b"]
    assert api.get("/api/spend?since=2020-01-02&until=2020-01-01").status_code == 422
    assert ids(api.get("/api/runs?sort=cost")) == ["a", "c", "b"]
    assert ids(api.get("/api/runs?sort=cost&before=c")) == ["b"]
    assert ids(api.get("/api/runs", params=days)) == []
    assert len(ids(api.get("/api/runs", params={"until": str(datetime.now(UTC).date())}))) == 3


def test_the_inbox_tells_expiry_from_an_answer_and_counts_failures(one):
    late = [Approvals("pay", expires_after=0.05)]
    run(one.store, "late", [Call("pay", amount=1)], capabilities=late)
    run(one.store, "broken", [crash_once("done")])
    wait_until(lambda: not now(one.store.pending()))
    page = one.client().get("/").text
    assert re.findall(r'<li id="([\w-]+)', page) == ["expired-late", "stalled-broken"]
    assert '<b class="badge">1</b>' in page


@pytest.mark.exhaustive
def test_a_run_that_an_outage_parked_is_not_listed_as_answered(one, monkeypatch):
    def outage(_):
        raise ModelConnectionError("model", "It is down.")

    monkeypatch.setattr(limits, "MODEL_ATTEMPTS", 1)
    api, script = one.client(), [Call("pay", amount=1), outage]
    run(one.store, "r", script, name="ops")
    now(one.store.approve(now(one.store.pending())[0].id, by="bob"))
    assert [each["id"] for each in api.get("/api/inbox").json()["ready"]] == ["r"]
    with Console(one.store, worker=Worker(one.store, [agent_of(one.store, script, name="ops")])):
        wait_until(
            lambda: "will try again" in str(api.get("/api/runs/r").json()["run"]["error"]), 20
        )
    assert now(one.store.run("r")).status == "waiting"
    assert api.get("/api/inbox").json()["ready"] == []


def test_a_hint_is_compared_as_it_was_written(one):
    script = [crash_once("Done.")]
    run(one.store, "hinted", script)
    run(one.store, "plain")
    api = one.client("o'brien")
    api.post("/api/runs/hinted/messages", json={"text": "Use <b> & {x}."})
    run(one.store, "hinted", script)
    parting = api.get("/api/compare?a=hinted&b=plain").json()["a"]["parting"]
    assert parting["messages"] == ["Message from o'brien: Use <b> & {x}."]


def test_a_sub_agent_that_was_left_behind_takes_no_message(one):
    script = [Call("task", prompt="sub"), Call("pay", amount=1)]
    run(one.store, "r", script, tasks={"sub": [crash_once("done")]})
    api = one.client()
    [child] = ids(api.get("/api/runs?q=sub"))
    assert "Its parent went on without it." in api.get(f"/runs/{child}").text
    assert api.post(f"/api/runs/{child}/messages", json={"text": "Hi."}).is_client_error


def test_stopping_a_run_as_it_asks_leaves_no_request_open(one):
    hold = Hold(None)
    agent = agent_of(
        one.store, [Call("pay", amount=1)], capabilities=[Approvals("pay", handler=hold)]
    )
    result = later(agent.run("go", run_id="r"))
    hold.reached.wait()
    one.client().post("/api/runs/r/stop")
    with pytest.raises(StoppedByPerson):
        result()
    assert now(one.store.pending()) == []


def test_a_providers_retries_are_in_the_timeline(one, provider, monkeypatch):
    monkeypatch.setattr(limits, "FIRST_RETRY_SECONDS", 0.01)
    provider.play(["Here."])
    provider.faults.append(Fault(529))
    now(create_deep_agent(provider.model(), durable=Durable(one.store)).run("go", run_id="r"))
    assert re.search("Attempt 1 of 10 failed.*529", one.client().get("/runs/r").text)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_command_to_resume_works_when_pasted(tmp_path):
    store, folder = Store(tmp_path / "my runs.db"), tmp_path / "my work"
    folder.mkdir()
    (folder / "mine.py").write_text(AGENT)
    options = ["--agent", "mine:agent", "--budget", "0.001", "--store", store.name]
    backstay("run", "Write.", "--id=-r", *options, cwd=folder)
    with Console(store) as console:
        api = console.client()
        resume = html.unescape(
            re.search("<code>backstay (resume .*?)</code>", api.get("/runs/-r").text)[1]
        )
        assert backstay(*shlex.split(resume)).returncode == 0


def test_a_proposal_for_an_archived_artifact_waits_for_its_restoring(one):
    ws, api = one.store.workspace("launch", actor="bob"), one.client()
    now(ws.write("a.md", "old\n"))
    now(ws.propose(Edit("a.md", "old", "new"), rationale="Why."))
    now(ws.archive("a.md"))
    refused = api.post("/api/proposals/1/accept", params=W).json()
    assert (refused["archived"], refused["passages"]) == (True, [])
    api.post("/api/artifacts/a.md/restore", params=W)
    api.post("/api/proposals/1/accept", params=W, json={"text": "mine\n"}).raise_for_status()
    assert re.findall(r'class="added">.*<td>(\w+)', api.get("/proposals/1", params=W).text) == [
        "mine"
    ]


def test_a_plain_durable_agent_is_told_which_artifact_is_open(tmp_path):
    store = Store(tmp_path / "runs.db")
    script = [lambda sent: re.findall(r'viewing="(.*?)"', str(sent))[-1]] * 2
    agent = Agent(ScriptedModel(script), capabilities=[Durable(store)])
    with Console(store, agent=agent) as console:
        api = console.client()
        for path in ("b.md", "a.md"):
            api.post("/api/threads/main/messages", params=W, json={"text": "Hi", "focus": [path]})
            wait_until(lambda path=path: turns(api)[-1:] == [("done", path)])
