"""Tokens, tenants and refusals, over real HTTP."""

import json
import socket

import pytest
from fastapi import FastAPI, Header, HTTPException

from backstay import (
    ArtifactWorkspace,
    CostTracking,
    Session,
    Store,
    create_deep_agent,
)
from backstay.console import Caller, router
from backstay.core import limits
from backstay.core.errors import RunMismatch
from backstay.store import tokens
from backstay.testing import Call, ScriptedModel
from backstay.workspace import Edit
from tests.console.support import W, agent_of, ids, run, say, turns
from tests.support.console import Served, client, now
from tests.support.helpers import wait_until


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


def test_a_link_sets_no_cookie_and_only_a_hash_is_stored(one, tmp_path):
    secret, browser = one.token(), client(one.url, Accept="text/html")
    assert browser.get("/runs", params={"token": secret}).status_code == 200
    assert not browser.cookies
    assert browser.get("/runs").status_code == 401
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
    bodies += [b'{"base64": "!!!"}', b'{"base64": "-_-_"}']
    responses = [api.put("/api/artifacts/a", params=W, content=b, headers=as_json) for b in bodies]
    addresses = ["runs?limit=0", "runs?since=x", "runs/%00", "requests/%00", "events?after=-1"]
    addresses += ["artifacts?workspace=%00", "artifacts/a?workspace=w&version=" + "9" * 30, "nope"]
    addresses += ["threads/%00?workspace=w", "runs?before=x", "events?run=a&workspace=b"]
    for response in [*responses, *(api.get(f"/api/{address}") for address in addresses)]:
        assert 400 <= response.status_code < 500, response.url
        assert set(response.json()) == {"error", "code"}
    assert api.get("/api/runs?q=%00").json() == []
    assert "Content-Type" in api.put("/api/artifacts/a", params=W, content=b"{}").json()["error"]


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


@pytest.mark.parametrize("across_tenants", [False, True])
def test_an_account_is_each_tenants_own_unless_it_is_across_them(console, across_tenants):
    spent = []
    for tenant in ("acme", "other"):
        cost = CostTracking(1, account="team", across_tenants=across_tenants)
        run(console.store, tenant, tenant=tenant, cost_tracking=cost)
        report = console.client(tenant=tenant).get(f"/api/runs/{tenant}").json()
        spent.append(report["cost"]["usd"])
    assert report["budget"]["spent_usd"] == pytest.approx(
        sum(spent) if across_tenants else spent[1]
    )


def test_signing_out_revokes_that_token_only(one):
    leaving = client(one.url, Authorization=f"Bearer {one.token(read_only=True)}")
    staying = one.client()
    assert leaving.delete("/api/token").status_code == 204
    assert [api.get("/api/runs").status_code for api in (leaving, staying)] == [401, 200]
