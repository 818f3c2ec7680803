"""Calls that wait for a person, and the answers that they get."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from pydantic_ai import Agent, ApprovalRequired, DeferredToolRequests, RunContext, Tool
from pydantic_ai.capabilities import Hooks
from pydantic_ai.exceptions import ToolFailed

from backstay import (
    AlreadyDecided,
    Approvals,
    Decision,
    DeepAgentDeps,
    Durable,
    LocalBackend,
    Rejected,
    RunPaused,
)
from backstay.store import events, requests, runs
from backstay.testing import Call, ScriptedModel
from tests.approvals.support import TO_BOB, build, paused
from tests.support.helpers import results, returns


def logged(store, *kinds):
    log = store.read_sync(events.read, runs.stream("r"))
    return [(event.kind, event.data.get("by")) for event in log if event.kind in kinds]


def let_expire(store):
    store.write_sync(lambda tx: tx.execute("UPDATE backstay_requests SET expires_at = {now} - 1"))


async def test_a_run_pauses_twice_and_nothing_runs_twice(store, mail):
    looked = []

    def look() -> str:
        looked.append(1)
        return "seen"

    agent = build(store, [[TO_BOB, Call("look")], Call("mail", to="eve")], mail, look)
    [first] = await paused(agent)
    assert (first.tool, first.args, first.kind) == ("mail", {"to": "bob"}, "approval")
    assert await paused(agent) == await store.pending() == await store.pending("r") == [first]
    assert store.read_sync(runs.get, "r").status == "waiting"
    await store.approve(first.id, by="alice")
    [second] = await paused(agent)
    await store.deny(second.id, "Not to her.", by="carol")
    for _ in range(2):
        told = {part.outcome: part.content for part in returns(await agent.run("go", run_id="r"))}
        assert told["denied"] == "Denied by carol. The call was not run. Reason: Not to her."
    assert (mail.sent, looked, agent.model.played) == (["bob"], [1], [0, 1, 2])
    assert logged(store, "approved", "denied") == [("approved", "alice"), ("denied", "carol")]
    assert all(r.decision.at >= r.created_at for r in await store.requests("r"))
    assert await store.pending() == []


@pytest.mark.parametrize("how", ["declared", "raised"])
async def test_tools_that_ask_by_themselves_need_only_durability(local, mail, how):
    async def careful(ctx: RunContext, to: str) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return await mail(to)

    tool = Tool(mail, requires_approval=True) if how == "declared" else Tool(careful, name="mail")
    agent = Agent(ScriptedModel([TO_BOB, "done"]), tools=[tool], capabilities=[Durable(local)])
    [request] = await paused(agent)
    await local.approve(request.id, by="alice")
    for _ in range(2):
        assert results(await agent.run("go", run_id="r")) == ["sent to bob"]
    assert mail.sent == ["bob"]


async def test_a_run_whose_own_output_type_lacks_deferred_requests_pauses(local, mail):
    agent = build(local, [TO_BOB], mail, output_type=[str, DeferredToolRequests])
    with pytest.raises(RunPaused):
        await agent.run("go", run_id="r", output_type=str)
    assert len(await local.pending()) == 1


async def test_an_agent_that_returns_deferred_requests_still_does(local, mail):
    agent = build(local, [TO_BOB], mail, output_type=[str, DeferredToolRequests])
    assert len((await agent.run("go", run_id="r")).output.approvals) == 1
    await local.approve((await local.pending())[0].id, by="alice")
    assert ((await agent.run("go", run_id="r")).output, mail.sent) == ("done", ["bob"])


@pytest.mark.parametrize(
    ("args", "told", "sent"),
    [
        ({"to": "ann"}, "sent to ann", ["ann"]),
        ({"to": "ann", "copies": "many"}, "valid integer", []),
        ({"to": "eve"}, "Never to eve.", []),
    ],
)
async def test_edits_are_checked_again_and_the_model_is_told(local, mail, args, told, sent):
    async def gate(ctx, *, call, tool_def, args):
        if args["to"] == "eve":
            raise ToolFailed("Never to eve.")
        return args

    agent = build(local, [TO_BOB], mail, also=[Hooks(before_tool_execute=gate)])
    [request] = await paused(agent)
    await local.approve(request.id, by="alice", args=args)
    for _ in range(2):
        history = (await agent.run("go", run_id="r")).all_messages_json().decode()
        assert told in history
        assert history.count("alice changed the arguments") == 1
    assert mail.sent == sent


async def test_of_conflicting_answers_one_wins_and_the_rest_are_told(store, mail):
    [request] = await paused(build(store, [TO_BOB], mail))
    together = threading.Barrier(6)

    def answer(number):
        together.wait()
        decision = Decision("approved" if number % 2 else "denied", f"person {number}")
        try:
            return True, store.write_sync(requests.decide, request.id, decision).decision
        except AlreadyDecided as lost:
            return False, lost.request.decision

    with ThreadPoolExecutor(6) as pool:
        won, standing = zip(*pool.map(answer, range(6)), strict=True)
    assert (sum(won), len(set(standing))) == (1, 1)
    assert logged(store, "approved", "denied") == [(standing[0].verdict, standing[0].by)]
    again = store.write_sync(requests.decide, request.id, standing[0])
    assert again.decision == standing[0]


async def test_a_request_expires_to_a_denial(store, mail):
    approvals = Approvals("ma*", expires_after=timedelta(days=2))
    agent = build(store, [TO_BOB], mail, approvals=approvals)
    [request] = await paused(agent)
    assert request.expires_at - request.created_at == pytest.approx(2 * 86_400, abs=1)
    let_expire(store)
    assert await store.pending() == []
    with pytest.raises(AlreadyDecided, match="has expired"):
        await store.approve(request.id, by="alice")
    told = results(await agent.run("go", run_id="r"))
    assert (told, mail.sent) == (["Nobody answered in time. The call was not run."], [])
    assert logged(store, "expired") == [("expired", None)]


async def test_answers_that_do_not_fit_are_refused(local, mail):
    agent = build(local, [[TO_BOB, Call("ask_user", question="Which?")]], mail)
    approval, question = await paused(agent)
    for attempt, cause in [
        (local.answer(approval.id, "yes", by="a"), "can be approved or denied"),
        (local.approve(question.id, by="a"), "can be answered or denied"),
        (local.answer(question.id, " ", by="a"), "The answer must be"),
        (local.approve(approval.id, by=""), "name of who decides"),
        (local.approve(approval.id, by="a", args=["x"]), "JSON object"),
        (local.approve(approval.id, by="a", args={"to": object()}), "JSON data"),
    ]:
        with pytest.raises(Rejected, match=cause):
            await attempt
    with pytest.raises(LookupError, match="no request"):
        await local.approve("nothing\0", by="a")
    assert await local.pending() == [approval, question]


async def test_questions(local):
    agent = build(
        local, [[Call("ask_user", question=q) for q in ("Colour?", "Size?")]], approvals=Approvals()
    )
    colour, size = await paused(agent)
    assert (colour.kind, colour.question) == ("question", "Colour?")
    await local.answer(colour.id, "Blue", by="alice")
    await local.deny(size.id, by="alice")
    for _ in range(2):
        told = results(await agent.run("go", run_id="r"))
        assert told == ["Blue", "No answer: declined by alice."]


async def test_a_later_change_does_not_overtake_a_held_one(local, tmp_path):
    turn = [
        Call("execute", command="echo 1 >> log"),
        Call("execute", command="echo 2 >> log"),
        Call("write", file_path="after", content=""),
        Call("execute", command="echo 3 >> log"),
    ]
    agent = build(local, [turn], approvals=Approvals(["execute"]))
    deps = DeepAgentDeps(LocalBackend(tmp_path, commands=True))
    for request in await paused(agent, deps=deps):
        await local.approve(request.id, by="alice")
    told = results(await agent.run("go", run_id="r", deps=deps))
    assert sum("was not run, because an earlier one" in text for text in told) == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["1\n2\n"]
