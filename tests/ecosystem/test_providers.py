"""The providers' own client libraries, against a strict server."""

import asyncio

import pytest
from pydantic_ai import Agent
from pydantic_ai.capabilities import RetryOnModelErrors
from pydantic_ai.exceptions import ModelAuthenticationError, ModelHTTPError
from pydantic_ai.messages import ModelRequest, ModelResponse, ToolCallPart, ToolReturnPart

from backstay import Durable, create_deep_agent
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import drain, results
from tests.support.provider import Fault
from tests.support.wire import Thought

SCRIPT = [
    [Thought("A note is wanted."), "Saving.", Call("write", file_path="a", content="hi")],
    [Call("read", file_path="a"), Call("ls")],
    "All done, and the note says hi.",
]


async def plainly(agent):
    return (await agent.run("go", run_id="r")).output


async def with_events(agent):
    return (await agent.run("go", run_id="r", event_stream_handler=drain)).output


async def by_node(agent):
    async with agent.iter("go", run_id="r") as run:
        async for node in run:
            if Agent.is_model_request_node(node):
                async with node.stream(run.ctx) as stream:
                    async for _ in stream:
                        pass
    return run.result.output


WAYS = [plainly, with_events, by_node]


@pytest.mark.parametrize("first", WAYS)
@pytest.mark.parametrize("second", WAYS)
async def test_either_attempt_may_stream(provider, protocol, first, second):
    provider.script = SCRIPT
    provider.faults.extend([None, None, Fault(400)])
    agent = create_deep_agent(provider.model(protocol), durable=True)
    with pytest.raises(ModelHTTPError):
        await first(agent)
    assert await second(agent) == SCRIPT[-1]
    assert (provider.served, provider.refusals) == ([0, 1, 2], [])
    failed, resumed = (exchange.body["messages"] for exchange in provider.exchanges[-2:])
    assert resumed == failed


async def test_a_stream_is_live_and_then_replays(provider, protocol):
    provider.script = ["word " * 50]
    agent = create_deep_agent(provider.model(protocol), durable=True)
    async with agent.run_stream("go", run_id="r") as live:
        assert len([text async for text in live.stream_text(delta=True, debounce_by=None)]) > 3
    async with agent.run_stream("go", run_id="r") as replayed:
        assert await replayed.get_output() == "word " * 50
    assert provider.served == [0]


async def test_a_call_in_the_last_streamed_response_is_not_repeated(provider):
    calls = []

    def pay() -> None:
        calls.append(len(provider.exchanges))
        if len(calls) == 1:
            raise ConnectionError

    provider.script = [["Paying.", Call("pay")], "done"]
    agent = create_deep_agent(provider.model(), tools=[pay], durable=True)
    with pytest.raises(ConnectionError):
        async with agent.run_stream("go", run_id="r") as stream:
            await stream.get_output()
    await agent.run("go", run_id="r")
    assert provider.served == [0, 1]


@pytest.mark.parametrize("fault", [Fault(429), Fault(500), Fault(529), Fault("drop")], ids=str)
async def test_passing_failures_are_retried(provider, protocol, fault, caplog):
    provider.script = ["done"]
    provider.faults.append(fault)
    agent = Agent(provider.model(protocol), capabilities=[Durable()])
    assert (await with_events(agent), await plainly(agent)) == ("done", "done")
    assert len(provider.exchanges) == 2
    assert caplog.text.count("Attempt 1 of 10") == 1


async def test_an_answer_that_breaks_off_is_asked_for_again(provider, protocol):
    provider.script = ["word " * 50]
    provider.faults.append(Fault("cut"))
    assert await plainly(create_deep_agent(provider.model(protocol))) == "word " * 50


async def test_half_a_stream_is_never_recorded(provider, protocol):
    provider.script = ["word " * 50]
    provider.faults.append(Fault("cut"))
    agent = create_deep_agent(provider.model(protocol), durable=True)
    assert await with_events(agent) == await plainly(agent) == "word " * 50
    assert len(provider.exchanges) == 2


async def test_retry_after_is_honoured(provider, protocol):
    provider.script = ["done"]
    provider.faults.append(Fault(429, {"retry-after": "2"}))
    await plainly(create_deep_agent(provider.model(protocol), durable=True))
    refused, served = provider.exchanges
    assert served.at - refused.at >= 2


async def test_a_users_own_retry_policy_replaces_ours(provider):
    provider.faults.extend([Fault(500)] * 5)
    policy = RetryOnModelErrors(max_attempts=2, initial_delay=0)
    with pytest.raises(ModelHTTPError):
        await plainly(create_deep_agent(provider.model(), capabilities=[policy], durable=True))
    assert len(provider.exchanges) == 2


async def test_a_bad_key_fails_at_once(provider, protocol):
    with pytest.raises(ModelAuthenticationError):
        await plainly(create_deep_agent(provider.model(protocol, key="wrong"), durable=True))
    assert len(provider.exchanges) == 1


async def test_the_server_is_strict(provider, protocol):
    def step(call_id):
        return [
            ModelResponse([ToolCallPart("ls", {}, call_id)]),
            ModelRequest([ToolReturnPart("ls", "", call_id)]),
        ]

    from pydantic_ai.direct import model_request

    start = ModelRequest.user_text_prompt("go")
    provider.window = 1_000
    for messages in ([start, *step("a"), *step("a")], [ModelRequest.user_text_prompt("x" * 5000)]):
        with pytest.raises(ModelHTTPError, match=r"not unique|maximum"):
            await model_request(provider.model(protocol), messages)


async def test_the_scripted_model_serves_concurrent_streams():
    agent = create_deep_agent(ScriptedModel([SCRIPT[0][1:], *SCRIPT[1:]]))

    async def stream():
        async with agent.run_stream_events("go") as events:
            return [event async for event in events][-1].result

    for result in await asyncio.gather(stream(), stream()):
        assert results(result) == ["Wrote 2 bytes to a", "hi", "a"]
