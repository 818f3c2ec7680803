"""The agent's turns in a thread, over real HTTP."""

import pytest
from pydantic_ai.models.function import FunctionModel

from backstay import (
    Approvals,
    Store,
    create_deep_agent,
)
from backstay.core import limits
from backstay.guards import InputGuard, OutputGuard, Redact
from backstay.testing import Call, ScriptedModel
from tests.console.support import W, agent_of, ids, say, turns
from tests.support.console import Console, Hold, frames, now
from tests.support.helpers import wait_until


@pytest.mark.usefixtures("_short_handover")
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


def test_a_turn_goes_on_from_a_checkpoint(tmp_path, monkeypatch):
    def note_step(ctx):
        steps.append(ctx.run_step)
        return "Be brief."

    monkeypatch.setattr(limits, "CHECKPOINT_STEPS", 4)
    steps, store = [], Store(tmp_path / "runs.db")
    writes = (Call("write", file_path=f"{n}.md", content="hi") for n in range(4))
    model = ScriptedModel([*writes, Call("ls"), "Done."])
    agent = create_deep_agent(model, instructions=note_step, capabilities=[Approvals("ls")])
    with Console(store, agent=agent) as console:
        say(api := console.client(tenant="acme"), "Write them.")
        wait_until(lambda: turns(api) == [("waiting", None)])
        api.post(f"/api/requests/{now(store.pending())[0].id}/approve")
        wait_until(lambda: turns(api) == [("done", "Done.")])
    assert steps == [1, 2, 3, 4, 5, 1, 5, 6]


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
