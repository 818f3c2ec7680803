"""Calls that a person denies or answers, in a workspace's log and in a run's timeline."""

from contextlib import suppress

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
    await store.approve(bob.id, by="alice")
    await store.answer(question.id, "Because.", by="alice")
    refused = "Denied by alice. The call was not run. Reason: No."
    for _ in range(2):
        assert await attempt() == [("denied", refused), ("ok", "sent"), ("ok", "Because.")]
    returned = [event.data for event in await alice.events() if event.kind == "tool.returned"]
    assert [each["ok"] for each in sorted(returned, key=lambda each: each["call"])] == [0, 1, 1]
