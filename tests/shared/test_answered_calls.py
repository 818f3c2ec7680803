"""Calls that a person denies or answers, in a workspace's log and in a run's timeline."""

from contextlib import suppress

from pydantic_ai import DeferredToolRequests, DeferredToolResults, Tool

from backstay import (
    Approvals,
    ArtifactWorkspace,
    Durable,
    RunPaused,
    Session,
    Store,
    create_deep_agent,
)
from backstay.store import timeline
from backstay.testing import Call, ScriptedModel


def send(to: str) -> str:
    return "sent"


async def test_each_has_its_result(tmp_path):
    store = Store(tmp_path / "runs.db")
    alice = store.workspace("launch", actor="alice")
    calls = [Call("send", to="ann"), Call("send", to="bob"), Call("ask_user", question="Why?")]
    agent = create_deep_agent(
        ScriptedModel([calls, "done"]),
        tools=[send],
        capabilities=[ArtifactWorkspace(), Approvals(ask=["send"])],
        durable=Durable(store),
    )

    async def attempt():
        with suppress(RunPaused):
            await agent.run("go", deps=await Session.start(alice, thread="t1"), run_id="r")
        step, *_ = await store.read(timeline.load, "r")
        return [(call["outcome"], call.get("result", "")) for call in step["calls"]]

    assert await attempt() == [("asked", "")] * 3
    ann, bob, question = await store.pending()
    await store.deny(ann.id, "No.", by="alice")
    await store.approve(bob.id, by="alice", args={"to": "cy"})
    await store.answer(question.id, "Because.", by="alice")
    refused = "Denied by alice. The call was not run. Reason: No."
    for _ in range(2):
        assert await attempt() == [("denied", refused), ("ok", "sent"), ("ok", "Because.")]
    step, *_ = await store.read(timeline.load, "r")
    assert step["calls"][1]["args"] == {"to": "cy"}
    returned = [event.data for event in await alice.events() if event.kind == "tool.returned"]
    assert [each["ok"] for each in sorted(returned, key=lambda each: each["call"])] == [0, 1, 1]


async def test_results_that_a_new_run_is_given_are_logged(tmp_path):
    alice = Store(tmp_path / "runs.db").workspace("launch", actor="alice")
    agent = create_deep_agent(
        ScriptedModel([[Call("send", to="ann"), Call("send", to="bob")], "done"]),
        tools=[Tool(send, requires_approval=True)],
        output_type=[str, DeferredToolRequests],
        capabilities=[ArtifactWorkspace()],
    )
    asked = await agent.run("go", deps=await Session.start(alice, thread="t1"))
    ann, bob = (call.tool_call_id for call in asked.output.approvals)
    answers = DeferredToolResults(approvals={ann: False, bob: True})
    await agent.run(deps=await Session.start(alice, thread="t1"), deferred_tool_results=answers)
    returned = [event.data for event in await alice.events() if event.kind == "tool.returned"]
    assert sorted((each["call"], each["ok"]) for each in returned) == [(ann, False), (bob, True)]


async def test_the_timeline_says_why_a_call_was_not_run(tmp_path):
    store = Store(tmp_path / "runs.db")
    model = ScriptedModel([[Call("mail"), Call("send")], "done"])
    await create_deep_agent(model, tools=[send], durable=Durable(store)).run("go", run_id="r")
    [step] = await store.read(timeline.load, "r", to_step=1)
    unknown, invalid = step["calls"]
    assert unknown["outcome"] == invalid["outcome"] == "not run"
    assert "Unknown tool name: 'mail'" in unknown["summary"]
    assert invalid["summary"] == "to: Field required"
