"""The console's API, over real HTTP."""

import base64
import json
import socket
from contextlib import suppress
from itertools import islice

import pytest
from fastapi import FastAPI, Header, HTTPException
from pydantic_ai.models.function import FunctionModel

from backstay import (
    Approvals,
    Artifact,
    ArtifactWorkspace,
    CostTracking,
    Durable,
    RunPaused,
    Session,
    StoppedByPerson,
    Store,
    create_deep_agent,
)
from backstay.console import Caller, router
from backstay.core import limits
from backstay.core.errors import RunMismatch
from backstay.guards import InputGuard, OutputGuard, Redact
from backstay.store import tokens
from backstay.store.links import run_url
from backstay.testing import Call, ScriptedModel
from backstay.workspace import Edit
from tests.support.console import Console, Hold, Served, client, frames, later, now
from tests.support.helpers import Crash, crash_once, results, wait_until

PRICED = "anthropic:claude-sonnet-4-6"
W = {"workspace": "launch"}


class Release(Artifact):
    name: str


@pytest.fixture
def console(store):
    with Console(store, types={"releases/*": Release}) as console:
        yield console


@pytest.fixture
def one(tmp_path):
    """For what does not depend on the database."""
    with Console(Store(tmp_path / "runs.db")) as console:
        yield console


def pay(amount: int) -> str:
    return f"paid {amount}"


def agent_of(store, script, *, tenant="default", tasks=None, **options):
    return create_deep_agent(
        ScriptedModel(script, model=PRICED, tasks=tasks),
        tools=[pay],
        durable=Durable(store, tenant=tenant),
        **{"capabilities": [Approvals(ask=["pay"])], **options},
    )


def run(store, run_id, script=("done",), task="go", **options):
    with suppress(RunPaused, Crash):
        return now(agent_of(store, script, **options).run(task, run_id=run_id))


def ids(response):
    return [each["id"] for each in response.json()]


def operations(api):
    for path, methods in api.get("/api/openapi.json").json()["paths"].items():
        yield from ((method.upper(), path.format(id=1, path="a", name="t")) for method in methods)


PAGES = ["/", "/runs", "/runs/r", "/spend", "/workspaces", "/workspace?name=launch"]


def test_nothing_works_without_a_live_token(one):
    revoked, expired = one.token(), one.token(days=1)
    one.store.write_sync(tokens.revoke, revoked)
    calls = [*operations(one.client()), *(("GET", p) for p in [*PAGES, "/api/openapi.json"])]
    assert len(calls) > 30
    a_day_passes = "UPDATE backstay_tokens SET expires_at = expires_at - 86401"
    one.store.write_sync(lambda tx: tx.execute(a_day_passes))
    for given in ({}, *({"Authorization": f"Bearer {t}"} for t in ("wrong", revoked, expired))):
        api = client(one.url, **given)
        assert {api.request(*call).status_code for call in calls} == {401}


def test_a_link_becomes_a_cookie_and_only_a_hash_is_stored(one, tmp_path):
    secret, browser = one.token(), client(one.url, Accept="text/html")
    response = browser.get("/runs", params={"token": secret, "q": "a b"})
    assert response.headers["location"] == "/runs?q=a+b"
    assert "HttpOnly" in response.headers["set-cookie"]
    assert browser.get("/api/runs").json() == []
    assert not any(secret[-20:].encode() in file.read_bytes() for file in tmp_path.iterdir())


def test_a_read_only_token_changes_nothing(one):
    reader = one.client(read_only=True)
    writes = [call for call in operations(reader) if call[0] != "GET"]
    assert {reader.request(*call, params=W, json={}).status_code for call in writes} == {403}
    assert reader.get("/api/inbox").status_code == 200


def test_host_and_origin_are_checked(one):
    api = one.client()

    def write(**headers):
        return api.put("/api/artifacts/a", params=W, json={"text": "x"}, headers=headers)

    for headers in ({"Host": "other.test"}, {"Host": "[x"}, {"Host": "other.test@localhost"}):
        assert write(**headers).json()["code"] == "bad_host"
    for origin in ("http://other.test", "null", "http://127.0.0.1:1"):
        assert write(Origin=origin).status_code == 403
    assert api.get("/api/workspaces").json() == []
    assert write(Origin=one.url).status_code == 200


def test_bad_requests_get_a_clear_refusal(console):
    api, as_json = console.client(), {"Content-Type": "application/json"}
    bodies = [b"{", b"\xff\xfe\xfd", b"[" * 100_000, b"{}", b'{"txt": ""}', b'{"text": "\\ud800"}']
    responses = [api.put("/api/artifacts/a", params=W, content=b, headers=as_json) for b in bodies]
    addresses = ["runs?limit=0", "runs?since=x", "runs/%00", "requests/%00", "events?after=-1"]
    addresses += ["artifacts?workspace=%00", "artifacts/a?workspace=w&version=" + "9" * 30, "nope"]
    addresses += ["threads/%00?workspace=w", "runs?before=x", "events?run=a&workspace=b"]
    for response in [*responses, *(api.get(f"/api/{address}") for address in addresses)]:
        assert 400 <= response.status_code < 500, response.url
        assert set(response.json()) == {"error", "code"}
    assert api.get("/api/runs?q=%00").json() == []


def test_an_oversized_request_is_refused_before_it_is_read(one, monkeypatch):
    with socket.create_connection(("127.0.0.1", one.port)) as connection:
        connection.sendall(
            b"PUT /api/artifacts/a?workspace=w HTTP/1.1\r\nHost: localhost\r\n"
            b"Content-Length: 9000000000\r\nAuthorization: Bearer %s\r\n\r\n" % one.token().encode()
        )
        assert b" 413 " in connection.recv(100)
    monkeypatch.setattr(limits, "REQUEST_BYTES", 100)
    chunked = one.client().put("/api/artifacts/a", params=W, content=iter([b" " * 60] * 2))
    assert chunked.json()["code"] == "too_large"


def test_a_tenant_sees_and_touches_only_its_own(console):
    store, script = console.store, [Call("task", prompt="sub"), "done"]
    run(store, "theirs", script, tenant="acme", tasks={"sub": [Call("pay", amount=1), "ok"]})
    ws = store.workspace("launch", actor="bob", tenant="acme")
    now(ws.write("a.md", "secret"))
    now(ws.propose(Edit("a.md", "secret", "x"), rationale="why"))
    turn = agent_of(store, ["hello"], capabilities=[ArtifactWorkspace()])
    now(turn.run("hi", deps=now(Session.start(ws, thread="t")), run_id="turn"))
    [request] = now(store.pending())

    acme, other = console.client(tenant="acme"), console.client()
    assert ids(acme.get("/api/runs")) == ["turn", "theirs"]
    assert acme.get("/api/spend").json()["total"]["requests"] == 3
    assert acme.get(f"/api/runs/{request.run_id}").json()["run"]["parent"] == "theirs"
    assert other.get("/api/runs").json() == other.get("/api/runs?q=sub").json() == []
    assert other.get("/api/spend").json()["total"]["requests"] == 0
    assert not any(other.get("/api/inbox").json().values())
    assert other.get("/api/threads/t", params=W).json()["turns"] == []
    refused = [other.get("/api/artifacts/a.md", params=W), other.get(f"/api/requests/{request.id}")]
    refused += [other.post(f"/api/requests/{request.id}/{verb}") for verb in ("approve", "deny")]
    for name in ("theirs", request.run_id):
        reads = ["/runs/", "/api/runs/", "/api/timeline/", "/api/changes/", "/api/events?run="]
        refused += [other.get(address + name) for address in reads]
        for verb in ("messages", "stop", "dismiss"):
            refused.append(other.post(f"/api/runs/{name}/{verb}", json={"text": "x"}))
    assert {response.status_code for response in refused} == {404}
    with pytest.raises(RunMismatch, match="another tenant"):
        run(store, "theirs", script)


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


def test_artifacts_merge_clash_and_revert(console):
    api, bob = console.client(), console.store.workspace("launch", actor="bob")

    def write(text, base, **headers):
        body = {"text": text, "base": base}
        return api.put("/api/artifacts/a/b.md", params=W, json=body, headers=headers).json()

    write("1\n2\n3\n4\n5\n", None)
    now(bob.write("a/b.md", "one\n2\n3\n4\nfive\n", base=1))
    clash = write("uno\n2\ntres\n4\n5\n", 1)
    assert (clash["code"], clash["current"], clash["actors"]) == ("version_conflict", 2, ["bob"])
    assert "".join(each["yours"] for each in clash["passages"]) == "uno\n2\ntres\n4\nfive\n"
    assert "".join(each["theirs"] for each in clash["passages"]) == "one\n2\ntres\n4\nfive\n"
    merged = write("1\n2\ntres\n4\n5\n", 1, **{"Idempotency-Key": "k"})
    assert (merged["version"], merged["actor"], merged["merged"]) == (3, "alice", True)
    assert write("again", 1, **{"Idempotency-Key": "k"}) == merged
    assert "+tres" in api.get("/api/diff/a/b.md", params=W).json()["diff"]
    api.post("/api/artifacts/a/b.md/revert", params=W, json={"to": 1})
    api.post("/api/artifacts/a/b.md/archive", params=W, json={})
    assert api.get("/api/artifacts", params=W).json() == []
    api.post("/api/artifacts/a/b.md/restore", params=W)
    assert api.get("/api/artifacts/a/b.md", params=W).json()["text"] == "1\n2\n3\n4\n5\n"
    assert len(api.get("/api/history/a/b.md", params=W).json()) == 6
    invalid = api.put("/api/artifacts/releases/1", params=W, json={"text": "{}"})
    assert "name: Field required" in invalid.json()["error"]


def test_bytes_are_kept_and_never_served_as_a_page(one):
    api, data = one.client(), "é\r\nb\r\n".encode("utf-16")
    api.put("/api/artifacts/a.html", params=W, json={"base64": base64.b64encode(data).decode()})
    api.put("/api/artifacts/a.html", params=W, json={"text": "é\nc\n", "base": 1})
    raw = api.get("/api/raw/a.html", params=W)
    assert raw.content == "é\r\nc\r\n".encode("utf-16")
    assert raw.headers["content-type"] == "application/octet-stream"


def test_the_stream_resumes_with_nothing_lost_or_repeated(console):
    api, ws = console.client(), console.store.workspace("launch", actor="bob")

    async def write():
        for number in range(40):
            await ws.log("counted", {"n": number})

    writing, seen = later(write()), []
    while len(seen) < 40:
        resume = {"Last-Event-ID": seen[-1]["id"]} if seen else {}
        with api.stream("GET", "/api/events", params=W, headers=resume) as response:
            seen += islice(frames(response), 8)
    writing()
    assert [frame["data"]["data"]["n"] for frame in seen] == list(range(40))


def test_the_stream_of_all_runs_is_the_tenants_and_ends_with_its_token(one):
    run(one.store, "theirs", tenant="acme")
    run(one.store, "ours")
    secret = one.token()
    with client(one.url).stream("GET", "/api/events", params={"token": secret}) as response:
        stream = frames(response)
        seen = [(f["data"]["kind"], f["data"]["data"]["run"]) for f in islice(stream, 2)]
        assert seen == [("started", "ours"), ("done", "ours")]
        one.store.write_sync(tokens.revoke, secret)
        run(one.store, "later")
        assert list(stream) == []


def test_a_reader_that_has_stalled_holds_up_no_run(one):
    ws = one.store.workspace("launch", actor="bob")
    for _ in range(12):  # more than the sockets' buffers hold
        now(ws.log("large", {"text": "x" * 900_000}))
    with one.client().stream("GET", "/api/events", params=W):
        turn = agent_of(one.store, ["hello"], capabilities=[ArtifactWorkspace()])
        assert now(turn.run("hi", deps=now(Session.start(ws, thread="t")))).output == "hello"


def say(api, text):
    api.post("/api/threads/main/messages", params=W, json={"text": text}).raise_for_status()


def turns(api):
    listed = api.get("/api/threads/main", params=W).json()["turns"]
    return [(turn["run"]["status"], turn["output"]) for turn in listed]


def test_a_turn_is_started_steered_paused_and_goes_on_after_a_restart(store):
    hold, heard = Hold(Call("write", file_path="a.md", content="hi\n")), []
    script = [
        hold,
        Call("pay", amount=1),
        lambda sent: heard.append(str(sent)) or "First.",
        "Second.",
    ]
    with Console(store, agent=agent_of(store, script)) as console:
        api = console.client(tenant="acme")
        say(api, "Write it.")
        hold.reached.wait()
        say(api, "And pay.")
        with console.down():
            hold.released.set()
        wait_until(lambda: turns(api) == [("waiting", None)])
        [request] = now(store.pending())
        api.post(f"/api/requests/{request.id}/approve")
        wait_until(lambda: turns(api) == [("done", "First.")])
        assert [heard[0].count(text) for text in ("Write it.", "And pay.")] == [1, 1]
        [change] = api.get(f"/api/changes/{request.run_id}").json()
        assert (change["path"], change["diff"].endswith("+hi\n")) == ("a.md", True)
        say(api, "More.")
        wait_until(lambda: turns(api) == [("done", "First."), ("done", "Second.")])


def test_text_streams_to_readers_as_it_comes(tmp_path):
    hold = Hold(" there.")

    async def stream(messages, info):
        for piece in ("Hel", "lo"):
            yield piece
        yield await hold(messages)

    agent = create_deep_agent(FunctionModel(stream_function=stream))
    with Console(Store(tmp_path / "runs.db"), agent=agent) as console:
        api = console.client()
        with api.stream("GET", "/api/events", params=W) as response:
            say(api, "Hi.")
            assert {"event": "live", "data": {"threads": {"main": "Hello"}}} in frames(response)
        hold.released.set()
        wait_until(lambda: turns(api) == [("done", "Hello there.")])


def test_a_stopped_or_broken_turn_waits_for_the_next_message(tmp_path):
    store, hold = Store(tmp_path / "runs.db"), Hold("Here.")
    with Console(store, agent=create_deep_agent()) as console:  # it has no model
        api = console.client()
        say(api, "Hello?")
        wait_until(lambda: turns(api) == [("failed", None)])
        assert "model" in api.get("/api/inbox").json()["stalled"][0]["error"]
    with Console(store, agent=create_deep_agent(ScriptedModel([hold]))) as console:
        api = console.client()
        say(api, "Again.")
        hold.reached.wait()
        say(api, "Never mind.")
        api.post(f"/api/runs/{ids(api.get('/api/runs'))[0]}/stop")
        wait_until(lambda: turns(api)[-1] == ("stopped", None))
        hold.released.set()
        say(api, "Now.")
        wait_until(lambda: turns(api)[-2:] == [("stopped", None), ("done", "Here.")])


def test_nothing_that_a_guard_holds_back_is_shown(tmp_path):
    store, secret, hold = Store(tmp_path / "runs.db"), "hunter2-hunter2", Hold("Also forbidden.")
    now(store.workspace("launch", actor="bob").write("a.env", f"KEY={secret}\nDEBUG=0\n"))
    edit = Call("edit", file_path="a.env", old_string="DEBUG=0", new_string="DEBUG=1")
    guards = [Redact(secrets=[secret]), OutputGuard(guard=lambda text: "forbidden" not in text)]
    agent = create_deep_agent(
        ScriptedModel([["Quite forbidden.", edit], hold]), capabilities=guards
    )
    with Console(store, agent=agent) as console:
        api = console.client()
        say(api, f"Is the key {secret}?")
        hold.reached.wait()
        assert "forbidden" not in api.get("/workspace?name=launch").text
        hold.released.set()
        wait_until(lambda: turns(api) == [("stopped", None)])
        [run_id] = ids(api.get("/api/runs"))
        pages = [
            "/",
            "/runs",
            f"/runs/{run_id}",
            f"/api/timeline/{run_id}",
            f"/api/changes/{run_id}",
        ]
        shown = "".join(api.get(page).text for page in pages)
    assert "+DEBUG=1" in shown
    assert "forbidden" not in shown
    assert secret not in shown


def test_a_blocked_message_does_not_block_the_next(tmp_path):
    store, guard = Store(tmp_path / "runs.db"), InputGuard(guard=lambda text: "bad" not in text)
    model = ScriptedModel([lambda sent: f"Heard bad: {'Very bad' in str(sent)}"])
    with Console(store, agent=create_deep_agent(model, capabilities=[guard])) as console:
        api = console.client()
        say(api, "Very bad.")
        wait_until(lambda: turns(api) == [("stopped", None)])
        say(api, "Good.")
        wait_until(lambda: turns(api)[1:] and turns(api)[1][0] not in ("new", "running"))
        assert turns(api)[1] == ("done", "Heard bad: False")


def test_the_router_mounts_under_an_applications_own_authentication(tmp_path):
    store, app = Store(tmp_path / "runs.db"), FastAPI()

    def signed_in(x_user: str = Header("")):
        if not x_user:
            raise HTTPException(401, "Sign in.")
        return Caller(x_user, tenant="acme")

    agent = create_deep_agent(ScriptedModel(["Hello."]))
    app.include_router(router(store, auth=signed_in, agent=agent), prefix="/agents")
    with Served(lambda: app) as served:
        assert client(served.url).get("/agents/api/runs").json() == {"detail": "Sign in."}
        api = client(f"{served.url}/agents", **{"X-User": "carol"})
        assert api.put("/api/artifacts/a", params=W, json={"text": ""}).json()["actor"] == "carol"
        assert now(store.workspaces(tenant="acme")) == ["launch"]
        assert 'href="/agents/static/' in api.get("/").text
        say(api, "Hi.")
        wait_until(lambda: turns(api) == [("done", "Hello.")])
        assert "/agents/api/runs" in json.dumps(app.openapi())
