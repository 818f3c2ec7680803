"""Approvals beside streams, sub-agents, code and guards."""

import asyncio
import pickle

import pytest
from pydantic_ai import Tool

from backstay import (
    Approvals,
    Durable,
    RunPaused,
    Store,
    create_deep_agent,
)
from backstay.guards import Redact, ToolGuard
from backstay.store import events, runs
from backstay.testing import Call, ScriptedModel
from tests.approvals.support import TO_BOB, build, paused
from tests.support.helpers import results
from tests.support.leaks import watch


@pytest.mark.parametrize("gated", [[], ["delegate"]])
async def test_a_pause_inside_a_tool_lets_siblings_finish(store, mail, gated):
    child = build(store, [TO_BOB, Call("mail", to="ann")], mail)
    child_paused, slow_runs = asyncio.Event(), []

    async def delegate() -> str:
        try:
            return (await child.run("help")).output
        finally:
            child_paused.set()

    async def slow() -> str:
        if "delegate" not in gated:
            await child_paused.wait()
        slow_runs.append(1)
        return "slow"

    agent = build(
        store, [[Call("delegate"), Call("slow")]], delegate, slow, approvals=Approvals(gated)
    )
    for tool in ["delegate"] * ("delegate" in gated) + ["mail", "mail"]:
        [request] = await paused(agent)
        assert (request.tool, request.root_id, await store.pending("r")) == (tool, "r", [request])
        assert store.read_sync(runs.get, "r").status == "waiting"
        await store.approve(request.id, by="alice")
    for _ in range(2):
        assert sorted(results(await agent.run("go", run_id="r"))) == ["done", "slow"]
    assert (mail.sent, slow_runs, child.model.played) == (["bob", "ann"], [1], [0, 1, 2])


async def test_a_streamed_run_pauses_and_a_real_client_takes_the_history(provider, protocol, mail):
    provider.script = [[TO_BOB, Call("ls"), Call("ask_user", question="Sure?")], "done"]
    store = Store()
    agent = create_deep_agent(
        provider.model(protocol), tools=[mail], capabilities=[Approvals(["mail"])], durable=True
    )

    async def stream():
        async with agent.run_stream("go", run_id="r") as run:
            return await run.get_output()

    with pytest.raises(RunPaused) as caught:
        await stream()
    approval, question = pickle.loads(pickle.dumps(caught.value)).requests
    await store.approve(approval.id, by="alice", args={"to": "ann"})
    await store.answer(question.id, "Yes", by="alice")
    assert (await stream(), mail.sent, provider.served) == ("done", ["ann"], [0, 1])


@pytest.mark.parametrize("inline", [False, True])
async def test_calls_from_code_are_asked_about_too(local, mail, inline):
    harness = pytest.importorskip("pydantic_ai_harness")
    code = "import asyncio\nawait asyncio.gather(mail(to='bob'), mail(to='ann'))"
    approvals = Approvals(["mail"], handler=lambda request: inline or None)
    turns = [Call("run_code", code=code)]
    agent = build(local, turns, mail, approvals=approvals, also=[harness.CodeMode()])
    approved = 0
    while not inline and approved < 2:
        for request in await paused(agent):
            assert request.args["to"] not in mail.sent
            await local.approve(request.id, by="alice")
            approved += 1
    for _ in range(2):
        assert results(await agent.run("go", run_id="r")) == [["sent to bob", "sent to ann"]]
    assert sorted(mail.sent) == ["ann", "bob"]


@pytest.mark.parametrize(("to", "sent"), [("ann", ["ann"]), ("eve", [])])
async def test_a_tool_guard_judges_before_asking_and_after_an_edit(local, mail, to, sent):
    guard = ToolGuard(guard=lambda tool, args: args["to"] != "eve")
    agent = build(local, [Call("mail", to="eve"), TO_BOB], mail, also=[guard])
    [request] = await paused(agent)
    await local.approve(request.id, by="alice", args={"to": to})
    for _ in range(2):
        told = results(await agent.run("go", run_id="r"))
        assert ["guard blocked" in text for text in told] == [True, not sent]
    assert (request.args, mail.sent) == ({"to": "bob"}, sent)


async def test_what_people_type_is_redacted(local, mail):
    secret = "hunter2-hunter2-hunter2"
    turn = [TO_BOB, Call("mail", to=secret), Call("ask_user", question="Password?")]
    agent = build(local, [turn], mail, also=[Redact([secret])])
    edit, denial, question = await paused(agent)
    await local.approve(edit.id, by="alice", args={"to": f"ann {secret}"})
    await local.deny(denial.id, f"Never send {secret}", by="alice")
    await local.answer(question.id, secret, by="alice")
    for _ in range(2):
        history = (await agent.run("go", run_id="r")).all_messages_json().decode()
        assert (secret in history, "alice changed the arguments" in history) == (False, True)
    _, *others = await local.requests("r")
    assert secret not in str([others, local.read_sync(events.read, runs.stream("r"))])
    assert mail.sent == [f"ann {secret}"]


async def test_parallel_sub_agents_pause_their_parent_together(store, mail):
    tasks = {
        "one": [TO_BOB, Call("ask_user", question="More?"), "first"],
        "two": [Call("mail", to="ann"), "second"],
        "three": [Call("ls"), "third"],
    }
    model = ScriptedModel([[Call("task", prompt=prompt) for prompt in tasks], "done"], tasks=tasks)
    agent = create_deep_agent(
        model, tools=[mail], capabilities=[Approvals(["mail"])], durable=Durable(store)
    )
    asked = await paused(agent)
    assert {r.id for r in asked} == {r.id for r in await store.pending("r")}
    for request in asked:
        await store.approve(request.id, by="alice")
    [question] = await paused(agent)
    await store.answer(question.id, "No.", by="alice")
    for _ in range(2):
        assert results(await agent.run("go", run_id="r")) == ["first", "second", "third"]
    assert sorted(mail.sent) == ["ann", "bob"]
    assert [child.played for child in model.tasks.values()] == [[0, 1, 2], [0, 1], [0, 1]]


@pytest.mark.parametrize("gate", ["rule", "tool"])
async def test_run_stream_does_not_take_the_words_before_a_call_for_the_answer(local, mail, gate):
    agent = create_deep_agent(
        ScriptedModel([["I will send it.", TO_BOB], "It is sent."]),
        tools=[Tool(mail, requires_approval=gate == "tool")],
        capabilities=[Approvals(["mail"])] * (gate == "rule"),
        durable=Durable(local),
    )
    with pytest.raises(RunPaused) as caught:
        await watch(agent, "text", [], run_id="r")
    await local.approve(caught.value.requests[0].id, by="alice")
    for _ in range(2):
        seen = []
        assert await watch(agent, "text", seen, run_id="r") == seen[-1] == "It is sent."
    assert mail.sent == ["bob"]
