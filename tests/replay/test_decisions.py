"""What happened, happened: replay does not decide again what a run decided once."""

import time
import uuid
from dataclasses import dataclass, field

import pytest
from pydantic import BaseModel
from pydantic_ai import DeferredToolResults, ModelRetry, Tool, ToolDenied
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks
from pydantic_ai.messages import ModelResponse, ToolCallPart

from backstay import NotReplayable, RunMismatch, create_deep_agent
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import Crash, crash_once, results


class Verdict(BaseModel):
    ok: bool


@pytest.fixture
def pay():
    def pay() -> str:
        pay.calls += 1
        return "paid"

    pay.calls = 0
    return pay


async def plainly(agent):
    return (await agent.run("go", run_id="r")).output


async def streaming(agent):
    async with agent.run_stream("go", run_id="r") as stream:
        return await stream.get_output()


@pytest.mark.parametrize("ways", [(plainly, streaming), (streaming, plainly)])
async def test_a_call_beside_the_answer_runs_once_whichever_attempt_streams(pay, ways):
    model = ScriptedModel([[Call("pay"), Call("final_result", ok=True)]])
    agent = create_deep_agent(model, tools=[pay], output_type=Verdict, durable=True)
    assert [await way(agent) for way in ways] == [Verdict(ok=True)] * 2
    assert pay.calls == 1


@pytest.mark.parametrize("verdicts", [[False, True, True, True], [False, True, False, False]])
async def test_a_validators_verdicts_stand(verdicts):
    model, verdicts = ScriptedModel(["premature", "right"]), iter(verdicts)
    agent = create_deep_agent(model, durable=True)

    @agent.output_validator
    def check(output: str) -> str:
        if not next(verdicts):
            raise ModelRetry("Not yet.")
        return output.upper()

    assert ([await plainly(agent), await plainly(agent)], model.played) == (["RIGHT"] * 2, [0, 1])


async def test_a_refused_call_is_not_run_on_replay(pay):
    allowed = iter([False, True, True, False])

    async def gate(ctx, *, call, tool_def, args):
        if not next(allowed):
            raise ModelRetry("Not now.")
        return args

    model = ScriptedModel([Call("pay"), Call("pay"), "done"])
    hooks = Hooks(before_tool_execute=gate)
    agent = create_deep_agent(model, tools=[pay], capabilities=[hooks], durable=True)
    assert results(await agent.run("go", run_id="r")) == ["Not now.", "paid"]
    refused, made = results(await agent.run("go", run_id="r"))
    assert (refused, made.startswith("This call was made"), pay.calls) == ("Not now.", True, 1)


@pytest.mark.parametrize(("answer", "told"), [(True, "paid"), (ToolDenied("No."), "No.")])
async def test_nobody_is_asked_twice(pay, answer, told):
    asked = []

    def handler(ctx, requests):
        asked.append(1)
        return DeferredToolResults(approvals={c.tool_call_id: answer for c in requests.approvals})

    agent = create_deep_agent(
        ScriptedModel([Call("pay"), "done"]),
        tools=[Tool(pay, requires_approval=True)],
        capabilities=[HandleDeferredToolCalls(handler)],
        durable=True,
    )
    for _ in range(2):
        assert results(await agent.run("go", run_id="r")) == [told]
    assert (asked, pay.calls) == ([1], int(answer is True))


async def test_values_that_validation_makes_up_do_not_repeat_a_call():
    @dataclass
    class Order:
        cents: int
        ref: str = field(default_factory=lambda: uuid.uuid4().hex)

    paid = []

    def pay(order: Order, note: str) -> None:
        paid.append((order.cents, note))

    async def tip(ctx, *, call, tool_def, args):
        args["order"].cents += 1
        return args

    def crash(_):
        raise Crash

    model = ScriptedModel([Call("pay", order={"cents": 5}, note="x"), crash])
    hooks = Hooks(before_tool_execute=tip)
    agent = create_deep_agent(model, tools=[pay], capabilities=[hooks], durable=True)
    for _ in range(2):
        with pytest.raises(Crash):
            await plainly(agent)
    assert paid == [(6, "x")]


async def test_a_response_that_a_hook_supplied_is_recorded(pay):
    def fail(_):
        raise Crash

    async def recover(ctx, *, request_context, error):
        return ModelResponse([ToolCallPart("pay")], provider_response_id="scripted-0")

    model, hooks = ScriptedModel([fail, "done"]), Hooks(model_request_error=recover)
    agent = create_deep_agent(model, tools=[pay], capabilities=[hooks], durable=True)
    assert [await plainly(agent), await plainly(agent)] == ["done"] * 2
    assert (pay.calls, model.played) == (1, [0, 1])


async def test_a_finished_run_never_pays_again():
    model = ScriptedModel(["done", "unused"])
    await plainly(create_deep_agent(model, durable=True))
    with pytest.raises(RunMismatch, match="another course at step 2"):
        await plainly(create_deep_agent(model, output_type=Verdict, durable=True))
    assert model.played == [0]


async def test_a_call_finishes_though_its_sibling_raised():
    failures = [Crash()]

    def slow() -> str:
        time.sleep(0.3)
        return "finished"

    def shaky() -> str:
        time.sleep(0.1)
        if failures:
            raise failures.pop()
        return "fine"

    model = ScriptedModel([[Call("slow"), Call("shaky")], "done"])
    agent = create_deep_agent(model, tools=[slow, shaky], durable=True)
    with pytest.raises(Crash):
        await plainly(agent)
    assert results(await agent.run("go", run_id="r")) == ["finished", "fine"]


async def test_an_override_cannot_switch_recording_off():
    agent = create_deep_agent(ScriptedModel(["done"]), durable=True)
    with agent.override(spec={"capabilities": ["Thinking"]}), pytest.raises(NotReplayable):
        await plainly(agent)


@pytest.mark.parametrize("handled", [False, True])
async def test_an_output_function_that_failed_is_not_run_again_once_the_run_went_on(handled):
    ran = []

    def publish(ok: str) -> bool:
        ran.append(ok)
        if handled and ok == "perhaps":
            raise Crash
        return Verdict(ok=ok).ok

    async def ask_again(ctx, **_):
        raise ModelRetry("Again.")

    model = ScriptedModel([Call("final_result", ok=ok) for ok in ("perhaps", "yes")])
    hooks = [Hooks(output_process_error=ask_again)] * handled
    agent = create_deep_agent(model, output_type=publish, capabilities=hooks, durable=True)
    first, again = [await agent.run("go", run_id="r") for _ in range(2)]
    assert (again.output, ran, results(again)) == (True, ["perhaps", "yes"], results(first))


async def test_a_tool_whose_error_was_handled_is_not_run_again_if_the_next_request_is_lost(pay):
    def pay_and_fail() -> str:
        raise RuntimeError(f"{pay()}, but no receipt")

    async def explain(ctx, *, error, **_):
        return str(error)

    agent = create_deep_agent(
        ScriptedModel([Call("pay_and_fail"), crash_once("done")]),
        tools=[pay_and_fail],
        capabilities=[Hooks(tool_execute_error=explain)],
        durable=True,
    )
    with pytest.raises(Crash):
        await plainly(agent)
    assert (results(await agent.run("go", run_id="r")), pay.calls) == (["paid, but no receipt"], 1)
