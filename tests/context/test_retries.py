"""A request that is tried again. pydantic-ai drops the fold of an attempt that fails."""

from dataclasses import replace

import pydantic_ai
import pytest
from pydantic_ai.capabilities import AbstractCapability, ModelFallback
from pydantic_ai.exceptions import (
    FallbackExceptionGroup,
    ModelContextWindowExceededError,
    ModelHTTPError,
    RetryModelRequest,
)
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from backstay import ContextManagerCapability, CostTracking, Durable, create_deep_agent
from backstay.store import events, runs
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import drain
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
    provider.script = ["done"]
    provider.fault_for = lambda body: len(str(body)) > 24_000 and Fault(413)
    assert (await agent_for(provider, None).run("go", message_history=history)).output == "done"
    sizes = [len(str(exchange.body)) for exchange in provider.exchanges if "tools" in exchange.body]
    assert sizes == sorted(set(sizes), reverse=True)
    assert len(sizes) > 3


class Limited(ScriptedModel):
    """Takes less than it may declare, and fails at the turns in `down`."""

    def __init__(self, name, declares=200_000, *, takes=None, down=(), steps=30):
        super().__init__(script(steps), model=f"backstay:{name}", context_window=declares)
        self.takes, self.down, self.overflows = takes or declares, down, 0

    async def request(self, *args):
        response = await super().request(*args)
        if response.usage.input_tokens > self.takes:
            self.overflows += 1
            raise ModelContextWindowExceededError(self.model_name, "The prompt is too long.")
        if self.played[-1] in self.down:
            raise ModelHTTPError(404, self.model_name)
        return response


ALWAYS = range(100)


def chat(turns):
    pair = [
        ModelRequest.user_text_prompt("word " * 100),
        ModelResponse([TextPart("Noted. " * 300)]),
    ]
    return [replace(message) for _ in range(turns) for message in pair]


async def assert_replays(store, model, *fallbacks, turns=0, handler=None, **when):
    paid = []
    summariser = ScriptedModel([lambda _: paid.append(1) or f"Gist {len(paid)}."])
    agent = create_deep_agent(
        model,
        tools=[fetch],
        capabilities=[ModelFallback(*fallbacks, **when)] if fallbacks else [],
        context_manager=ContextManagerCapability(summary_model=summariser),
        durable=Durable(store),
    )
    options = {"run_id": "r", "message_history": chat(turns), "event_stream_handler": handler}
    live = await agent.run("go", **options)
    summaries = len(paid)
    replayed = await agent.run("go", **options)
    assert live.output == "done"
    assert said(replayed) == said(live)
    assert [fold.part for fold in replayed.compactions] == [fold.part for fold in live.compactions]
    assert replayed.usage.input_tokens == live.usage.input_tokens
    assert len(paid) == summaries > 0


@pytest.mark.parametrize(("first", "second"), [(3_500, 200_000), (200_000, 3_500)])
async def test_a_run_that_fell_back_to_another_window_replays_as_it_was(store, first, second):
    down = Down(ScriptedModel([], context_window=first))
    await assert_replays(store, down, ScriptedModel(script(30), context_window=second))


async def test_the_window_that_a_fallback_showed_is_not_the_first_models_on_replay(local):
    second = Limited("second", takes=3_500)
    await assert_replays(local, Limited("first", down=range(22)), second)
    assert second.overflows == 1


async def test_replay_folds_for_the_smallest_of_several_fallbacks(local):
    first, second = Limited("first", down=ALWAYS), Limited("second", 5_000, down=ALWAYS)
    await assert_replays(local, first, second, Limited("third", 3_500))


async def test_replay_takes_the_summary_that_was_made_for_the_fallback(local):
    first = Limited("first", 4_500, down=ALWAYS, steps=0)
    await assert_replays(local, first, Limited("second", 3_500, steps=0), turns=12)


async def test_an_overflow_before_a_fallback_does_not_narrow_its_window_on_replay(local):
    first = Limited("first", takes=9_000, down=ALWAYS, steps=0)
    await assert_replays(local, first, Limited("second", 5_000, steps=0), turns=14)
    assert first.overflows == 1


@pytest.mark.parametrize("handler", [None, drain], ids=["whole", "streamed"])
@pytest.mark.parametrize("kind", [ModelFallback, FallbackModel])
async def test_overflows_of_the_last_fallback_fold_further(local, kind, handler):
    models = Limited("first", down=ALWAYS, steps=1), Limited("last", takes=3_500, steps=1)
    chain = models if kind is ModelFallback else [FallbackModel(*models)]
    await assert_replays(local, *chain, turns=40, handler=handler)
    assert models[-1].overflows > 1


@pytest.mark.parametrize(("turns", "requests"), [(0, 2), (40, 7)])
async def test_overflows_of_all_fallbacks_come_to_an_end(turns, requests):
    last = Limited("last", takes=10)
    agent = create_deep_agent(
        FallbackModel(Limited("first", takes=10), last),
        context_manager=ContextManagerCapability(summary_model=ScriptedModel(["The gist."])),
    )
    with pytest.raises(FallbackExceptionGroup):
        await agent.run("go", message_history=chat(turns))
    assert last.overflows == requests


async def test_the_fallback_writes_the_summary_that_the_first_model_could_not(local):
    second = ScriptedModel(["The gist."], model="backstay:second", context_window=3_500)
    agent = create_deep_agent(
        Down(ScriptedModel([], context_window=3_500)),
        capabilities=[ModelFallback(second)],
        durable=Durable(local),
    )
    history = chat(12)
    live = await agent.run("go", run_id="r", message_history=history)
    assert "The gist." in str(live.all_messages()[0])
    assert said(await agent.run("go", run_id="r", message_history=history)) == said(live)
    assert len(second.played) == 2


_streams_are_final = pytest.mark.skipif(
    [int(n) for n in pydantic_ai.__version__.split(".")[:2]] < [2, 85],
    reason="older releases of pydantic-ai cannot reject a streamed answer",
)
REJECTABLE = [
    pytest.param(None, id="whole"),
    pytest.param(drain, id="streamed", marks=_streams_are_final),
]


class Picky(AbstractCapability):
    async def after_model_request(self, ctx, *, request_context, response):
        if request_context.attempt == 1:
            raise RetryModelRequest
        return response


@pytest.mark.parametrize("handler", REJECTABLE)
async def test_a_request_whose_answer_is_rejected_is_not_folded_twice(handler):
    async def run(*capabilities):
        summariser = ScriptedModel(["The gist."])
        agent = create_deep_agent(
            Limited("only", 3_500),
            tools=[fetch],
            capabilities=capabilities,
            context_manager=ContextManagerCapability(summary_model=summariser),
        )
        result = await agent.run("go", event_stream_handler=handler)
        return said(result), len(result.compactions), summariser.played

    assert await run(Picky()) == await run()


@pytest.mark.parametrize("handler", REJECTABLE)
async def test_replay_follows_a_rejected_answer_to_a_smaller_window(local, handler):
    def is_seconds(response: ModelResponse) -> bool:
        return response.model_name == "second"

    models = Limited("first", down=ALWAYS), Limited("second", 4_500), Limited("third", 3_500)
    await assert_replays(local, *models, handler=handler, fallback_on=[ModelHTTPError, is_seconds])
    assert models[-1].overflows == 0
