"""Input, output and tool guards: alone, streamed, durable and inherited."""

from contextlib import suppress

import pydantic_ai_shields as shields
import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    BinaryContent,
    DeferredToolRequests,
    DeferredToolResults,
    NativeOutput,
    PromptedOutput,
    RunContext,
    TextOutput,
    Tool,
    ToolReturn,
)
from pydantic_ai.capabilities import Hooks
from pydantic_ai.messages import TextContent, ThinkingPart
from pydantic_ai.profiles import ModelProfile

from backstay import (
    Approvals,
    ArtifactWorkspace,
    ContextManagerCapability,
    Decision,
    Durable,
    GuardBlocked,
    Session,
    StateBackend,
    Store,
    create_deep_agent,
)
from backstay.guards import InputGuard, OutputGuard, Redact, ToolGuard, Verdict
from backstay.store import events, journal, runs, timeline
from backstay.testing import Call, ScriptedModel
from tests.support.faults import DyingStore, Killed, lapse_leases
from tests.support.helpers import Crash, backstay, crash_once, play, results
from tests.support.leaks import SECRET, STREAMINGS, Spy, dripping, holds, raw, watch
from tests.support.wire import Thought

BAD = "forbidden"
IMAGE = BinaryContent(b"\x89PNG", media_type="image/png")


class Report(BaseModel):
    text: str


def clean(value):
    return BAD not in str(value)


def counted(judge):
    async def guard(value):
        guard.asked.append(value)
        return judge(value)

    guard.asked = []
    return guard


def ping(text: str = ""):
    return f"pong {text}"


def shown(store, run_id):
    """What `backstay show` and the console read."""
    log = store.read_sync(events.read, runs.stream(run_id))
    steps = timeline.steps_of(store.read_sync(journal.load, run_id))
    return repr((steps, log, store.read_sync(runs.detail, run_id, "outcome")))


@pytest.fixture
def local(tmp_path):
    return Store(tmp_path / "runs.db")


@pytest.fixture(params=["plain", "deep and durable"])
def build(request, local):
    def build(model, *guards, **options):
        if request.param == "plain":
            return Agent(model, capabilities=guards, **options)
        return create_deep_agent(model, capabilities=guards, durable=Durable(local), **options)

    return build


@pytest.mark.parametrize(
    ("guard", "reason"),
    [
        (lambda text: False, "no reason"),
        (lambda ctx, text: Verdict.block(f"Step {ctx.run_step}."), "Step 0."),
        (lambda text: int(text), "failed with ValueError"),
        (lambda text: None, "returned NoneType"),
        (lambda text: Verdict.rewrite(3), "other than text"),
    ],
)
async def test_a_blocked_prompt_costs_nothing(guard, reason, caplog):
    model = ScriptedModel(["hi"])
    with pytest.raises(GuardBlocked, match=reason) as blocked:
        await Agent(model, capabilities=[InputGuard(guard=guard)]).run(BAD)
    assert (model.played, blocked.value.stage) == ([], "input")
    assert clean((blocked.value, blocked.value.messages, caplog.text))


def test_a_guard_of_the_wrong_shape_is_refused_at_once():
    with pytest.raises(TypeError, match=r"must take \(tool, args\)"):
        ToolGuard(guard=lambda call: True)


async def test_a_prompt_of_many_parts_is_judged_whole_and_once(build):
    guard, model = counted(lambda text: Verdict.rewrite("polite")), Spy([Call("ping"), "ok"])
    prompt = ["a", IMAGE, TextContent("b"), BinaryContent(BAD.encode(), media_type="text/csv")]
    result = await build(model, InputGuard(guard), tools=[ping]).run(prompt)
    assert guard.asked == [f"a\nb\n{BAD}"]
    assert result.all_messages()[0].parts[-1].content == ["polite", IMAGE]
    assert clean(model.sent)


async def test_guards_take_one_turn_each(build):
    guards = [InputGuard(lambda text, end=end: Verdict.rewrite(text + end)) for end in "12"]
    result = await build(ScriptedModel(["ok"]), *guards).run("go")
    assert result.all_messages()[0].parts[-1].content == "go12"


async def test_the_prompt_is_judged_before_an_approved_tool_runs():
    ran = []
    agent = Agent(
        ScriptedModel([Call("pay"), "ok"]),
        tools=[Tool(lambda: ran.append(1), name="pay", requires_approval=True)],
        output_type=[str, DeferredToolRequests],
        capabilities=[InputGuard(clean)],
    )
    history = (await agent.run("go")).all_messages()
    approval = DeferredToolResults(approvals={"call_0_0": True})
    with pytest.raises(GuardBlocked):
        await agent.run(BAD, message_history=history, deferred_tool_results=approval)
    assert ran == []


@pytest.mark.parametrize("source", ["asap", "when_idle", "hook"])
async def test_queued_messages_are_judged(build, source):
    def tell(ctx: RunContext):
        if source != "hook":
            ctx.enqueue(BAD, priority=source)
        return ToolReturn("told", content="attached by the tool")

    def late(ctx, request):
        if source == "hook" and ctx.run_step == 2:
            ctx.enqueue(BAD)
        return request

    guard, model, seen = counted(clean), Spy([Call("tell"), "ok", "ok"]), []
    agent = build(model, InputGuard(guard), Hooks(before_model_request=late), tools=[tell])
    with pytest.raises(GuardBlocked, match="a message") as blocked:
        await watch(agent, "handler", seen)
    assert guard.asked == ["go", BAD]
    assert clean((model.sent, seen, blocked.value.messages))
    assert results(blocked.value.messages) == ["told"]


async def test_a_blocked_message_stops_the_run_once_and_is_then_left_out(store):
    guard, model = counted(clean), Spy([Call("ping"), crash_once(Call("ping")), "done"])
    agent = Agent(model, tools=[ping], capabilities=[InputGuard(guard), Durable(store)])
    with pytest.raises(Crash):
        await agent.run("go", run_id="r")
    for text in (BAD, "welcome"):
        await store.say("r", text, by="alice")
    with pytest.raises(GuardBlocked):
        await agent.run("go", run_id="r")
    for _ in range(2):
        assert (await agent.run("go", run_id="r")).output == "done"
    assert len(guard.asked) == 3
    assert clean(model.sent)
    assert "welcome" in model.sent


async def test_a_blocked_message_does_not_jam_its_thread(local):
    ws, model = local.workspace("w", actor="alice"), Spy(["one", "two"])
    agent = Agent(model, capabilities=[ArtifactWorkspace(), InputGuard(clean)])
    session = await Session.start(ws, thread="t")
    for text in (BAD, "welcome"):
        await ws.post("t", text)
    with pytest.raises(GuardBlocked):
        await agent.run("go", deps=session)
    assert (await agent.run("again", deps=session)).output == "one"
    assert clean(model.sent)
    assert "welcome" in model.sent


@pytest.mark.parametrize("how", STREAMINGS)
async def test_no_stream_shows_text_that_has_not_passed(build, how):
    guard, seen = counted(clean), []
    with pytest.raises(GuardBlocked, match="output guard") as blocked:
        await watch(build(dripping(f"Well, {BAD}."), OutputGuard(guard)), how, seen)
    assert clean((seen, blocked.value.messages))
    assert "Well" not in repr(seen)
    assert guard.asked == [f"Well, {BAD}."]


@pytest.mark.parametrize("how", STREAMINGS)
async def test_streams_show_the_text_as_the_guards_left_it(how):
    guards = [OutputGuard(lambda text: Verdict.rewrite(text.replace(BAD, "fine") + "!"))]
    agent, seen = Agent(dripping(f"It is {BAD}"), capabilities=[*guards, OutputGuard(clean)]), []
    assert await watch(agent, how, seen) == "It is fine!"
    assert "It is fine!" in repr(seen)
    assert clean(seen)


@pytest.mark.parametrize("how", ["events", "output", "responses", "iter"])
@pytest.mark.parametrize("mode", ["tool", PromptedOutput, NativeOutput])
async def test_structured_output_is_judged_as_an_object(mode, how, local):
    async def stream(text, run_id):
        said = [BAD, Call("final_result", text=text)] if mode == "tool" else f'{{"text": "{text}"}}'
        model = ScriptedModel([said])
        model.profile.update(ModelProfile(supports_json_schema_output=True))
        output_type = Report if mode == "tool" else mode(Report)
        agent = Agent(
            model, output_type=output_type, capabilities=[OutputGuard(guard), Durable(local)]
        )
        return await watch(agent, how, seen, run_id=run_id)

    guard, seen = counted(lambda report: clean(report.text)), []
    with pytest.raises(GuardBlocked):
        await stream(BAD, "bad")
    for _ in range(2):
        assert await stream("fine", "good") == Report(text="fine")
    assert guard.asked == [Report(text=BAD), Report(text="fine")]
    assert clean((seen, shown(local, "bad"), shown(local, "good")))


async def test_a_model_that_is_sent_back_sees_what_it_said_and_nobody_else_does(build):
    model = Spy([Call("final_result", text=text) for text in (BAD, "fine")])
    guard = OutputGuard(lambda report: clean(report) or Verdict.retry("Say it otherwise."))
    result = await build(model, guard, output_type=Report).run("go")
    assert result.output == Report(text="fine")
    assert BAD in model.sent
    assert "Say it otherwise." in model.sent
    assert clean(result.all_messages())
    assert result.response.tool_calls[0].args == {"text": "fine"}


async def test_an_output_that_is_not_valid_is_not_quoted(build):
    model, seen = Spy([Call("final_result", text=text) for text in ([BAD], "fine")]), []
    agent = build(model, OutputGuard(clean), output_type=Report)
    assert await watch(agent, "events", seen) == Report(text="fine")
    assert clean((seen, seen[-1].result.all_messages()))
    assert "valid string" in model.sent


async def test_real_clients_accept_what_was_withheld_and_it_is_billed(provider, protocol, local):
    thought = [Thought(BAD)] * (protocol == "anthropic")
    answers = [Call("final_result", text=text) for text in (BAD, "fine")]
    provider.script, seen = [[*thought, BAD, Call("ping")], *answers], []
    agent = create_deep_agent(
        provider.model(protocol),
        tools=[ping],
        output_type=Report,
        capabilities=[OutputGuard(lambda it: clean(it) or Verdict.retry("No.")), Redact()],
        durable=Durable(local),
    )
    assert await watch(agent, "events", seen) == Report(text="fine")
    assert (provider.refusals, seen[-1].result.usage.cost > 0, clean(seen)) == ([], True, True)
    assert repr(provider.exchanges[-1].body).count(BAD) >= 2 + len(thought)


async def test_the_result_of_an_output_function_is_what_is_judged(build):
    def words(text: str) -> list[str]:
        return text.split()

    guard = OutputGuard(lambda output: Verdict.rewrite([output[0], "!"]))
    agent = build(ScriptedModel([f"a {BAD}"]), guard, output_type=TextOutput(words))
    result = await agent.run("go")
    assert (result.output, clean(result.all_messages())) == (["a", "!"], True)


async def test_text_beside_calls_is_withheld_without_ending_the_run(build):
    model = ScriptedModel([[ThinkingPart(BAD), BAD, Call("ping")], ["Fine.", Call("ping")], "done"])
    seen = []
    assert await watch(build(model, OutputGuard(clean), tools=[ping]), "events", seen) == "done"
    assert clean(seen)
    assert "Fine." in repr(seen)


async def test_a_summary_is_not_taken_for_the_output():
    calls = [[Call("ping", text=f"{step} {n} " * 30) for n in range(6)] for step in range(8)]
    guard, summaries = counted(clean), ScriptedModel([f"In short, {BAD}."])
    context = ContextManagerCapability(context_window=4000, summary_model=summaries)
    model = ScriptedModel([*calls, "done"])
    await Agent(model, tools=[ping], capabilities=[OutputGuard(guard), context]).run("go")
    assert summaries.played
    assert guard.asked == ["done"]


async def test_a_blocked_output_is_kept_for_a_mended_guard_and_a_hint_sends_it_back(store):
    model = Spy([BAD, "better"])

    def run(guard, run_id):
        return Agent(model, capabilities=[OutputGuard(guard), Durable(store)]).run(
            "go", run_id=run_id
        )

    for run_id in ("mended", "removed", "hinted", "hinted"):
        with pytest.raises(GuardBlocked):
            await run(clean, run_id)
    assert clean(shown(store, "hinted"))
    assert (await run(lambda text: True, "mended")).output == BAD
    unguarded = Agent(model, capabilities=[Durable(store)])
    assert (await unguarded.run("go", run_id="removed")).output == BAD
    assert model.played == [0, 0, 0]
    await store.say("hinted", "Leave that word out.", by="alice")
    for _ in range(2):
        assert (await run(clean, "hinted")).output == "better"
    assert "Leave that word out." in model.sent


async def test_blocked_calls_go_back_to_the_model_however_many(build):
    def guard(tool, args):
        if args["text"] == "crash":
            raise KeyError
        rewrites = {"loud": {"text": "quiet"}, "broken": {"text": 3}}
        if args["text"] in rewrites:
            return Verdict.rewrite(rewrites[args["text"]])
        return clean(args) or Verdict.block(f"Not with {tool}.")

    texts = [BAD, "crash", "broken", "loud", "fine"]
    model = ScriptedModel([*(Call("ping", text=text) for text in texts), "done"])
    answers = results(await build(model, ToolGuard(guard=guard), tools=[ping]).run("go"))
    assert [answer.removeprefix("A guard blocked this call. ") for answer in answers] == [
        "Not with ping.",
        "The guard failed with KeyError.",
        "The guard rewrote its arguments to ones that are not valid.",
        "pong quiet",
        "pong fine",
    ]


async def test_arguments_are_judged_before_approval_and_again_when_they_change():
    asked = []

    def reviewer(request):
        asked.append(request.args["text"])
        return Decision("approved", "alice", args={"text": BAD} if len(asked) == 1 else None)

    def meddle(ctx, *, call, tool_def, args):
        return {"text": BAD} if args["text"] == "hooked" and ctx.tool_call_approved else args

    capabilities = [
        ToolGuard(lambda tool, args: clean(args)),
        Approvals(ask=["ping"], handler=reviewer),
        Hooks(before_tool_execute=meddle),
    ]
    calls = [Call("ping", text=text) for text in (BAD, "edited", "hooked")]
    answers = await play(StateBackend(), *calls, tools=[ping], capabilities=capabilities)
    assert asked == ["edited", "hooked"]
    assert [answer.startswith("A guard blocked") for answer in answers] == [True] * 3


async def test_sub_agents_inherit_every_guard(local):
    child = Spy([Call("ping", text=BAD), BAD])
    guards = [InputGuard(clean), OutputGuard(clean), ToolGuard(lambda tool, args: tool != "ping")]
    answers = await play(
        StateBackend(),
        *(Call("task", prompt=prompt, agent="kid") for prompt in (BAD, "fine")),
        subagents=[{"name": "kid", "description": "Helps.", "model": child}],
        tools=[ping],
        capabilities=guards,
        durable=Durable(local),
    )
    assert "input guard" in answers[0]
    assert "output guard" in answers[1]
    assert clean(answers)
    assert "A guard blocked this call" in child.sent


async def test_a_guard_of_structured_output_is_not_given_a_childs_text():
    agent = create_deep_agent(
        ScriptedModel([Call("task", prompt="help", agent="kid"), Call("final_result", text="ok")]),
        subagents=[{"name": "kid", "description": "Helps.", "model": ScriptedModel(["helped"])}],
        output_type=Report,
        capabilities=[OutputGuard(lambda report: clean(report.text))],
    )
    assert results(await agent.run("go"))[0] == "helped"


async def test_code_mode_crosses_no_guard(local):
    harness = pytest.importorskip("pydantic_ai_harness")

    def fetch(name: str) -> str:
        return f"{name} {SECRET}"

    guard = ToolGuard(lambda tool, args: tool != "fetch" or Verdict.rewrite({"name": "b"}))
    model = ScriptedModel([Call("run_code", code="(await fetch(name='a'))[::-1]"), "ok"])
    capabilities = [harness.CodeMode(), guard, Redact([SECRET]), Durable(local)]
    [answer] = results(await Agent(model, tools=[fetch], capabilities=capabilities).run("go"))
    assert answer[::-1] == Redact([SECRET]).mask(f"b {SECRET}")


async def test_shields_work_beside_ours(build):
    theirs = shields.InputGuard(guard=lambda text: "theirs" not in text)
    agent = build(ScriptedModel(["ok"]), theirs, InputGuard(clean), OutputGuard(clean), Redact())
    assert (await agent.run("go")).output == "ok"
    with pytest.raises(shields.InputBlocked):
        await agent.run("theirs")
    with pytest.raises(GuardBlocked):
        await agent.run(BAD)


@pytest.mark.slow
@pytest.mark.parametrize("after_commit", [False, True])
async def test_all_guards_hold_wherever_the_process_dies(tmp_path, after_commit):
    def pay(to: str):
        paid.append(to)
        return SECRET

    async def attempt(store):
        guards = [
            Redact([SECRET]),
            InputGuard(lambda text: Verdict.rewrite(f"{text}!")),
            OutputGuard(lambda text: clean(text) or Verdict.retry("No.")),
            ToolGuard(lambda tool, args: args["to"] == "bob"),
        ]
        agent = Agent(model, tools=[pay], capabilities=[*guards, Durable(store)])
        return await watch(agent, "handler", seen, SECRET, run_id="r")

    for at in range(1, 100):
        paid, seen = [], []
        model = Spy([Call("pay", to="eve"), [BAD, Call("pay", to="bob")], BAD, "paid"])
        dying = DyingStore(tmp_path / f"{at}.db", at, after_commit=after_commit)
        with suppress(Killed, BaseExceptionGroup):
            await attempt(dying)
        lapse_leases(store := Store(tmp_path / f"{at}.db"))
        assert await attempt(store) == "paid"
        assert paid in ([], ["bob"])
        assert clean((seen, shown(store, "r")))
        assert not holds((seen, model.sent, raw(store)))
        if not dying.dead:
            break
    assert (at > 10, paid) == (True, ["bob"])


@pytest.mark.slow
def test_the_command_exits_with_4_and_shows_nothing(provider, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "guarded.py").write_text(
        "from backstay import create_deep_agent\n"
        "from backstay.guards import OutputGuard\n"
        f"agent = create_deep_agent(capabilities=[OutputGuard(lambda text: {BAD!r} not in text)])\n"
    )
    provider.script = [BAD, "Better."]
    arguments = ("go", "--agent", "guarded:agent", "--id", "r", "-v")
    stopped = backstay("run", *arguments, env=provider.env())
    assert stopped.returncode == 4
    assert clean((stopped.stdout, stopped.stderr, backstay("show", "r", "--json").stdout))
    assert backstay("resume", "r", "Be polite.", env=provider.env()).stdout == "Better.\n"
