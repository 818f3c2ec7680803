"""`OutputGuard`: nothing is shown before it has passed."""

import pytest
from pydantic_ai import (
    Agent,
    NativeOutput,
    PromptedOutput,
    TextOutput,
)
from pydantic_ai.messages import ThinkingPart
from pydantic_ai.profiles import ModelProfile

from backstay import (
    ContextManagerCapability,
    Durable,
    GuardBlocked,
    create_deep_agent,
)
from backstay.guards import OutputGuard, Redact, Verdict
from backstay.testing import Call, ScriptedModel
from tests.guards.judging import BAD, Report, clean, counted, ping, shown
from tests.support.leaks import STREAMINGS, Spy, dripping, watch
from tests.support.wire import Thought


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


async def test_a_held_response_is_not_paid_for_again_if_its_listener_fails():
    async def leave(ctx, events):
        async for _ in events:
            raise ConnectionResetError

    model = ScriptedModel(["Fine."])
    agent = create_deep_agent(model, capabilities=[OutputGuard(clean), Redact()], durable=True)
    with pytest.raises(ConnectionResetError):
        await agent.run("go", run_id="r", event_stream_handler=leave)
    assert ((await agent.run("go", run_id="r")).output, model.played) == ("Fine.", [0])
