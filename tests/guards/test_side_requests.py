"""A hook's or a tool's own request on the run's model is masked, counted and recorded."""

import asyncio

import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.exceptions import UserError
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from backstay import BudgetExceeded, CostTracking, Durable, create_deep_agent
from backstay.guards import Redact
from backstay.runtime.run import Run
from backstay.store import journal
from backstay.testing import Call

SECRET = "correct-horse-battery-staple"
ASK = [ModelRequest.user_text_prompt(f"Classify {SECRET}")]
heard = []


def echo(messages, info):
    heard.append(str(messages))
    return ModelResponse([TextPart("ok")])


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


@pytest.mark.parametrize("how", ["in a bare thread", "on the agent's model"])
async def test_other_ways_to_the_runs_model(how):
    class Classify(AbstractCapability):
        async def before_run(self, ctx):
            if how == "on the agent's model":
                return await plainly(ctx.agent.model)
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(None, asyncio.run, plainly(ctx.model))

    model, cost = FunctionModel(echo), CostTracking()
    agent = create_deep_agent(model, capabilities=[Redact([SECRET]), Classify(), cost])
    heard.clear()
    await agent.run("go")
    assert (cost.spend().requests, SECRET in str(heard), agent.model) == (2, False, model)


async def test_a_request_before_the_run_has_begun_is_refused():
    class Early(AbstractCapability):
        async def for_run(self, ctx):
            await plainly(ctx.model)
            return self

    with pytest.raises(UserError, match="Make it in before_run"):
        await create_deep_agent(FunctionModel(echo), capabilities=[Redact(), Early()]).run("go")
    assert (await create_deep_agent(FunctionModel(echo), capabilities=[Early()]).run("go")).output


async def test_an_old_message_is_masked_again_once_it_or_the_secrets_change():
    class Meddle(AbstractCapability):
        async def before_model_request(self, ctx, request_context):
            if ctx.run_step == 3:
                ctx.messages[1].parts[0].args["n"] = SECRET
            if ctx.run_step == 4:
                redact.add("the late one")
            return request_context

    def reply(messages, info):
        heard.append(str(messages))
        call = ToolCallPart("look", {"n": str(len(heard))})
        return ModelResponse([call if len(heard) < 4 else TextPart("Done.")])

    def look(n: str) -> str:
        return f"page {n}"

    heard.clear()
    redact = Redact([SECRET])
    await Agent(FunctionModel(reply), tools=[look], capabilities=[redact, Meddle()]).run(
        "the late one"
    )
    assert SECRET not in str(heard)
    assert ["the late one" in request for request in heard] == [True, True, True, False]


async def test_the_journal_masks_a_new_kind_of_step_by_itself(local):
    class Recording(AbstractCapability):
        async def before_run(self, ctx):
            async def work():
                return {SECRET: [{SECRET: f"It is {SECRET}."}]}

            await Run.of(ctx).journal.step(ctx.run_step, "new").run(work)

    added = [Redact([SECRET]), Recording(), Durable(local)]
    await Agent(FunctionModel(echo), capabilities=added).run("go", run_id="r")
    [entry] = [entry for entry in await local.read(journal.load, "r") if entry.kind == "new"]
    assert str(entry.content()).count("REDACTED") == 3
