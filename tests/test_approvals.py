"""Calls that wait for a person."""

import asyncio
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from pydantic_ai import Agent, ApprovalRequired, DeferredToolRequests, RunContext, Tool
from pydantic_ai.capabilities import Hooks
from pydantic_ai.exceptions import ToolFailed, UserError
from pydantic_ai.toolsets import FunctionToolset

from backstay import (
    AlreadyDecided,
    Approvals,
    Decision,
    DeepAgentDeps,
    Durable,
    LocalBackend,
    NobodyToAsk,
    Rejected,
    RunPaused,
    Store,
    SubAgent,
    create_deep_agent,
)
from backstay.guards import Redact, ToolGuard
from backstay.store import events, requests, runs
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import Crash, crash_once, results, returns
from tests.support.leaks import watch

pytestmark = pytest.mark.anyio

TO_BOB = Call("mail", to="bob")


@pytest.fixture
def mail():
    async def mail(to: str, copies: int = 1) -> str:
        mail.sent.append(to)
        return f"sent to {to}"

    mail.sent = []
    return mail


@pytest.fixture
def local():
    """For behaviour that does not depend on the database."""
    return Store()


def build(store, turns, *tools, approvals=None, also=(), **options):
    capabilities = [*also, approvals or Approvals(ask=["mail"])]
    return create_deep_agent(
        ScriptedModel([*turns, "done"]),
        tools=tools,
        capabilities=capabilities,
        durable=store and Durable(store),
        **options,
    )


async def paused(agent, **options):
    with pytest.raises(RunPaused) as caught:
        await agent.run("go", run_id="r", **options)
    return caught.value.requests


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


async def test_an_agent_that_returns_deferred_requests_still_does(local, mail):
    agent = build(local, [TO_BOB], mail, output_type=[str, DeferredToolRequests])
    assert len((await agent.run("go", run_id="r")).output.approvals) == 1
    await local.approve((await local.pending())[0].id, by="alice")
    assert ((await agent.run("go", run_id="r")).output, mail.sent) == ("done", ["bob"])


async def test_an_approval_is_for_one_call(local, mail):
    agent = build(local, [[TO_BOB, TO_BOB], TO_BOB], mail)
    first, second = await paused(agent)
    await local.approve(first.id, by="alice")
    assert (await paused(agent), mail.sent) == ([second], [])
    await local.approve(second.id, by="alice")
    [third] = await paused(agent)
    assert (third.step, mail.sent) == (2, ["bob", "bob"])


async def test_a_rule_sees_validated_arguments(local, mail):
    async def rule(tool, args):
        return args["copies"] > 5

    turns = [TO_BOB, Call("mail", to="all", copies="9")]
    [request] = await paused(build(local, turns, mail, approvals=Approvals(rule)))
    assert (request.args["to"], mail.sent) == ("all", ["bob"])


@pytest.mark.parametrize("later", [[Approvals()], []])
async def test_a_denial_stands_though_the_rule_is_gone(local, mail, later):
    [request] = await paused(build(local, [TO_BOB], mail))
    await local.deny(request.id, by="alice")
    model = ScriptedModel([TO_BOB, "done"])
    agent = create_deep_agent(model, tools=[mail], capabilities=later, durable=Durable(local))
    assert "Denied by alice" in results(await agent.run("go", run_id="r"))[0]
    assert mail.sent == []


async def test_a_new_rule_does_not_ask_about_the_past(local, mail):
    turns = [TO_BOB, Call("ls"), crash_once("done")]
    with pytest.raises(Crash):
        await build(local, turns, mail, approvals=Approvals()).run("go", run_id="r")
    assert (await build(local, turns, mail).run("go", run_id="r")).output == "done"
    assert (mail.sent, await local.requests("r")) == (["bob"], [])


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


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize(
    ("answer", "told"),
    [
        (True, "sent to bob"),
        (False, "Denied by handler"),
        ("Too late.", "Reason: Too late."),
        (Decision("approved", "alice", args={"to": "ann"}), "sent to ann"),
    ],
)
async def test_a_handler_answers_inline(local, mail, durable, answer, told):
    asked = []

    def handler(request):
        asked.append(request.args)
        return answer

    approvals = Approvals(["mail"], handler=handler)
    agent = build(durable and local, [TO_BOB], mail, approvals=approvals)
    for _ in range(2):
        result = await agent.run("go", run_id="r")
        assert told in results(result)[0]
        assert (b"changed the arguments" in result.all_messages_json()) == ("ann" in told)
    assert asked == [{"to": "bob"}] * (1 if durable else 2)


async def test_a_waiting_handler_yields_to_an_answer_from_elsewhere(local, mail):
    async def handler(request):
        await local.approve(request.id, by="alice")
        await asyncio.Event().wait()

    agent = build(local, [TO_BOB], mail, approvals=Approvals(["mail"], handler=handler))
    assert results(await agent.run("go", run_id="r")) == ["sent to bob"]


async def test_a_handler_that_comes_second_loses(local, mail, caplog):
    async def handler(request):
        local.write_sync(requests.decide, request.id, Decision("denied", "alice"))
        return True

    await build(local, [TO_BOB], mail, approvals=Approvals(["mail"], handler=handler)).run("go")
    assert (mail.sent, "was already denied by alice" in caplog.text) == ([], True)


@pytest.mark.parametrize("durable", [False, True])
async def test_a_silent_handler_runs_out_of_time(local, mail, durable):
    async def handler(request):
        await asyncio.Event().wait()

    approvals = Approvals(["mail"], handler=handler, expires_after=0.01)
    result = await build(durable and local, [TO_BOB], mail, approvals=approvals).run("go")
    assert ("in time" in results(result)[0], mail.sent) == (True, [])


async def test_with_nobody_to_ask_the_call_does_not_run(mail):
    with pytest.raises(NobodyToAsk, match="handler"):
        await build(None, [TO_BOB], mail).run("go")
    assert mail.sent == []


async def test_rules_and_handlers_of_several_combine(local, mail):
    agent = build(local, [TO_BOB, Call("ls"), Call("ask_user", question="Sure?")], mail)
    added = Approvals(["ls"], handler=lambda request: "No.")
    result = await agent.run("go", capabilities=[added])
    assert [told.endswith("No.") for told in results(result)] == [True] * 3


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


@pytest.mark.parametrize("options", [{"ask": [print]}, {"expires_after": 0}])
def test_bad_options_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Approvals(**options)


@pytest.mark.parametrize(
    ("name", "said"), [("email", "mean 'mail'"), ("bash", "'bash'"), ("db_*", "no tool")]
)
async def test_a_name_that_fits_no_tool_stops_the_run_before_any_call(mail, name, said):
    with pytest.raises(UserError, match=said):
        await build(None, [TO_BOB], mail, approvals=Approvals([name])).run("go")
    assert not mail.sent


async def test_a_name_is_the_one_that_the_model_sees(mail):
    with pytest.raises(UserError, match="mean 'my_mail'"):
        await build(None, [], toolsets=[FunctionToolset([mail]).prefixed("my")]).run("go")


async def test_a_name_may_be_that_of_a_hidden_tool_or_of_a_childs(mail):
    later = Tool(lambda: "", name="later", prepare=lambda ctx, tool: None)
    turns = [[Call("task", prompt="Mail", agent="post"), Call("task", prompt="Idle")], "done"]
    agent = create_deep_agent(
        ScriptedModel(turns, tasks={"Mail": [TO_BOB, "no"], "Idle": ["ok"]}),
        tools=[later],
        subagents=[SubAgent("post", "Mails.", tools=[mail])],
        capabilities=[Approvals(["mail", "later", "execute", "ls*"], handler=lambda _: False)],
    )
    assert (results(await agent.run("go")), mail.sent) == (["no", "ok"], [])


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
