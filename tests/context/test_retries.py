"""A request that is tried again. pydantic-ai drops the fold of an attempt that fails."""

import pytest
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart
from pydantic_ai.models.wrapper import WrapperModel

from backstay import ContextManagerCapability, CostTracking, Durable, create_deep_agent
from backstay.store import events, runs
from backstay.testing import Call, ScriptedModel
from tests.support.provider import Fault, Provider


def fetch(n: int) -> str:
    return f"<{n}> " + "word " * 60


def script(steps):
    return [*([f"Step {n}. " * 12, Call("fetch", n=n)] for n in range(steps)), "done"]


class Unsteady(Provider):
    """Turns each of the agent's requests away once."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._is_retry = False

    def answer(self, protocol, body):
        if "tools" in body:
            if not self._is_retry:
                self.faults.append(Fault(429, {"retry-after": "0"}))
            self._is_retry = not self._is_retry
        return super().answer(protocol, body)


class Down(WrapperModel):
    async def request(self, *_):
        raise ModelHTTPError(404, self.model_name)


def agent_for(provider, window, **options):
    manager = ContextManagerCapability(window)
    return create_deep_agent(provider.model(), tools=[fetch], context_manager=manager, **options)


def answered(provider):
    return [exchange.body for exchange in provider.exchanges if exchange.usage]


def said(result):
    return [getattr(p, "content", None) for m in result.all_messages() for p in m.parts]


@pytest.mark.slow
@pytest.mark.parametrize("window", [3_500, None], ids=["known window", "overflows"])
async def test_retries_change_neither_what_is_sent_nor_the_bill_nor_the_replay(store, window):
    with Provider(script(30), window=3_500) as steady:
        await agent_for(steady, window).run("go")
    with Unsteady(script(30), window=3_500) as unsteady:
        agent = agent_for(
            unsteady, window, durable=Durable(store), cost_tracking=(cost := CostTracking())
        )
        live = await agent.run("go", run_id="r")
        replayed = await agent.run("go", run_id="r")
    assert any("tools" not in body for body in answered(steady)), "there was a summary"
    assert answered(unsteady) == answered(steady)
    assert live.usage.cost == cost.total_usd == steady.bill
    assert said(replayed) == said(live)
    log = await store.read(events.read, runs.stream("r"))
    folds = [str(event.data) for event in log if event.kind == "folded"]
    assert len(set(folds)) == len(folds) > 1


async def test_each_overflow_of_a_request_folds_further(provider):
    history = []
    for n in range(60):
        history.append(ModelRequest.user_text_prompt(f"{n} " + "word " * 800))
        history.append(ModelResponse([TextPart("Noted.")]))
    provider.script, provider.window = ["done"], 6_000
    assert (await agent_for(provider, None).run("go", message_history=history)).output == "done"
    assert len(set(provider.refusals)) == len(provider.refusals) > 2


@pytest.mark.parametrize(("first", "second"), [(3_500, 200_000), (200_000, 3_500)])
async def test_a_run_that_fell_back_to_another_window_replays_as_it_was(store, first, second):
    summaries = []
    summariser = ScriptedModel([lambda _: summaries.append(1) or "The gist."])
    agent = create_deep_agent(
        Down(ScriptedModel([], context_window=first)),
        tools=[fetch],
        capabilities=[ModelFallback(ScriptedModel(script(30), context_window=second))],
        context_manager=ContextManagerCapability(summary_model=summariser),
        durable=Durable(store),
    )
    live = await agent.run("go", run_id="r")
    paid = len(summaries)
    assert said(await agent.run("go", run_id="r")) == said(live)
    assert len(summaries) == paid > 0
