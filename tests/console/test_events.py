"""The event stream, over real HTTP."""

from itertools import islice

from backstay import (
    ArtifactWorkspace,
    Session,
)
from backstay.core import limits
from backstay.store import tokens
from tests.console.support import W, agent_of, run
from tests.support.console import client, frames, later, now
from tests.support.helpers import wait_until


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
        seen = [(f["data"]["kind"], f["data"]["data"]["run"]) for f in islice(stream, 3)]
        assert seen == [("started", "ours"), ("done", "ours"), ("run.done", "ours")]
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


def test_only_so_many_streams_are_open_at_once(one, monkeypatch):
    monkeypatch.setattr(limits, "EVENT_STREAMS", 1)
    api = one.client()

    def status():
        with api.stream("GET", "/api/events") as response:
            return response.status_code

    with api.stream("GET", "/api/events") as first:
        assert (first.status_code, status()) == (200, 429)
        assert api.get("/api/runs").status_code == 200
    wait_until(lambda: status() == 200)
