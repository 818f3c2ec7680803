"""A hook's or a tool's own request on the run's model is masked, counted and recorded."""

import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.messages import ModelRequest

from backstay import BudgetExceeded, CostTracking, Durable, create_deep_agent
from backstay.guards import Redact
from backstay.store import journal
from backstay.testing import Call

SECRET = "correct-horse-battery-staple"
ASK = [ModelRequest.user_text_prompt(f"Classify {SECRET}")]


async def plainly(model):
    await model_request(model, ASK)


async def streamed(model):
    async with model_request_stream(model, ASK) as stream:
        async for _ in stream:
            pass


async def by_an_agent(model):
    await Agent(model).run(f"Classify {SECRET}")


def hook(name, ask):
    async def before_run(self, ctx):
        await ask(ctx.model)

    async def process_history(self, ctx, messages):
        await ask(ctx.model)
        return messages

    async def before_model_request(self, ctx, request_context):
        await ask(request_context.model)
        return request_context

    async def after_run(self, ctx, *, result):
        await ask(ctx.model)
        return result

    return type("Classify", (AbstractCapability,), {name: locals()[name]})()


@pytest.mark.parametrize("ask", [plainly, streamed, by_an_agent])
@pytest.mark.parametrize(
    ("build", "name"),
    [
        *((create_deep_agent, n) for n in ("before_run", "process_history", "after_run")),
        *((build, "before_model_request") for build in (create_deep_agent, Agent)),
    ],
)
async def test_a_hooks_request(provider, local, build, name, ask):
    provider.script, cost = [f"It is {SECRET}."], CostTracking(5)
    capabilities = [hook(name, ask), Redact([SECRET]), cost, Durable(local)]
    agent = build(provider.model(), capabilities=capabilities)
    for _ in range(2):
        await agent.run("go", run_id="r")
    assert (cost.spend("r").requests, len(provider.exchanges)) == (2, 2)
    stored = [entry.content() for entry in await local.read(journal.load, "r")]
    assert SECRET not in str([stored, [exchange.body for exchange in provider.exchanges]])


@pytest.mark.parametrize("inner", [Agent, create_deep_agent])
async def test_an_agent_in_a_tool_is_counted_once(provider, inner):
    async def classify(ctx: RunContext) -> str:
        return (await inner(ctx.model).run(f"Classify {SECRET}", usage=ctx.usage)).output

    provider.script = [
        lambda body: "ok" if "Classify " in str(body["messages"]) else Call("classify"),
        "done",
    ]
    cost = CostTracking(5)
    await create_deep_agent(
        provider.model(), tools=[classify], capabilities=[Redact([SECRET]), cost]
    ).run("go")
    assert (cost.spend().requests, cost.total_usd) == (3, provider.bill)
    assert SECRET not in str([exchange.body for exchange in provider.exchanges])


async def test_a_hooks_request_cannot_pass_the_budget(provider):
    capabilities = [hook("before_run", plainly), CostTracking("0.00001")]
    with pytest.raises(BudgetExceeded):
        await create_deep_agent(provider.model(), capabilities=capabilities).run("go")
    assert provider.exchanges == []
