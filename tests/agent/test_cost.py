"""`CostTracking`: the count, and the cap."""

import asyncio
import json
import time
from decimal import Decimal

import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.usage import RequestUsage

from backstay import BudgetExceeded, CostTracking, Durable, Price, UnpricedModel, create_deep_agent
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import backstay, drain, public_data, python, wait_until
from tests.support.provider import Fault, Provider
from tests.support.recorded import priced, reporting
from tests.support.spender import spend, talking

SHORT = [Call("ls"), Call("ls", path="a"), "done"]


@pytest.mark.parametrize("stream", [False, True])
async def test_it_counts_by_request_run_and_model(provider, stream):
    provider.script, cost = SHORT, CostTracking()
    agent = create_deep_agent(provider.model(), cost_tracking=cost)
    options = {"event_stream_handler": drain} if stream else {}
    first, second = await asyncio.gather(agent.run("a", **options), agent.run("b", **options))
    assert cost.total_usd == provider.bill == first.usage.cost + second.usage.cost
    responses = [m for m in first.all_messages() if isinstance(m, ModelResponse)]
    assert [spent.usd for spent in cost.by_request(first.run_id)] == [
        r.usage.cost for r in responses
    ]
    assert cost.spend(first.run_id).input_tokens == first.usage.input_tokens
    assert cost.by_model()["claude-sonnet-4-6"].cache_read_tokens == sum(
        e.usage.read for e in provider.exchanges
    )


@pytest.mark.parametrize("prices", [{}, {"claude-sonnet-4-5": Price(3, 15, 0.3, 3.75, 6)}])
async def test_cache_reads_and_both_kinds_of_write(prices):
    usage = RequestUsage(
        input_tokens=10_000,
        cache_read_tokens=4_000,
        cache_write_tokens=5_000,
        cache_write_1h_tokens=2_000,
        output_tokens=100,
    )
    cost = CostTracking(prices=prices)
    await Agent(reporting([usage]), capabilities=[cost]).run("go")
    assert (
        cost.total_usd == Decimal(1000 * 3 + 4000 * 0.3 + 3000 * 3.75 + 2000 * 6 + 100 * 15) / 10**6
    )


@pytest.mark.slow
async def test_it_matches_a_real_bill():
    counted, recorded = await priced(public_data("runs-coding")[0]["turns"])
    assert counted == pytest.approx(recorded, rel=0.005)


async def test_a_failed_run_counts_and_a_replayed_step_counts_once(provider, store):
    provider.script, cost = SHORT, CostTracking()
    provider.faults.extend([None, None, Fault(400)])
    agent = create_deep_agent(provider.model(), cost_tracking=cost, durable=Durable(store))
    with pytest.raises(ModelHTTPError):
        await agent.run("go", run_id="r")
    assert cost.total_usd == provider.bill > 0
    fresh = CostTracking()
    for again in (
        agent,
        create_deep_agent(provider.model(), cost_tracking=fresh, durable=Durable(store)),
    ):
        await again.run("go", run_id="r")
    assert cost.total_usd == fresh.total_usd == provider.bill


@pytest.mark.parametrize("child", ["deep", "deep with usage", "plain with usage", "same instance"])
async def test_sub_agents_count_once(provider, child):
    cost = CostTracking()
    with Provider(["child done"]) as other:

        async def delegate(ctx: RunContext, n: int) -> str:
            flag = cost if child == "same instance" else True
            agent = (
                Agent(other.model())
                if "plain" in child
                else create_deep_agent(other.model(), cost_tracking=flag)
            )
            return (await agent.run("sub", usage=ctx.usage if "usage" in child else None)).output

        provider.script = [[Call("delegate", n=n) for n in range(2)], "done"]
        await create_deep_agent(provider.model(), tools=[delegate], cost_tracking=cost).run("go")
    assert cost.total_usd == provider.bill + other.bill


async def test_a_sub_agent_cannot_pass_its_parents_budget(provider, store):
    with Provider(talking(50)) as other:

        async def delegate() -> str:
            return (await create_deep_agent(other.model()).run("sub")).output

        provider.script = [Call("delegate"), "done"]
        cost = CostTracking(0.2, store=store)
        with pytest.raises(BudgetExceeded):
            await create_deep_agent(provider.model(), tools=[delegate], cost_tracking=cost).run(
                "go"
            )
    assert 0.1 < cost.total_usd == provider.bill + other.bill <= 0.2


@pytest.mark.parametrize("budget", ["0.001", "0.03", "0.05", "0.11", "0.3"])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_budget_is_never_passed(provider, budget, stream):
    provider.script = talking(50)
    agent = create_deep_agent(provider.model(), cost_tracking=CostTracking(budget_usd=budget))
    with pytest.raises(BudgetExceeded) as stop:
        await agent.run("go", event_stream_handler=drain if stream else None)
    assert stop.value.spent_usd == provider.bill <= stop.value.budget_usd == Decimal(budget)
    assert stop.value.messages[0].parts[0].content == "go"


async def test_an_answer_that_the_budget_cut_short_is_not_the_result(provider):
    provider.script = ["word " * 5_000]

    def attempt(budget):
        agent = Agent(provider.model(), capabilities=[CostTracking(budget), Durable()])
        return agent.run("go", run_id="r")

    with pytest.raises(BudgetExceeded, match="whole answer"):
        await attempt(0.02)
    assert 1_000 < provider.exchanges[0].body["max_tokens"] < 1_334
    assert (await attempt(1)).output == "word " * 5_000


async def test_the_model_is_told_when_little_is_left_and_when_there_is_more(provider, store):
    provider.script = talking(20, words=200)

    def attempt(budget):
        agent = create_deep_agent(
            provider.model(), cost_tracking=CostTracking(budget), durable=Durable(store)
        )
        return agent.run("go", run_id="r")

    with pytest.raises(BudgetExceeded):
        await attempt(0.1)
    told = ["Wrap up now" in json.dumps(e.body) for e in provider.exchanges]
    assert told[:3] + told[-2:] == [False] * 3 + [True] * 2
    await attempt(5)
    last = json.dumps(provider.exchanges[-1].body)
    assert (last.count("Wrap up now"), last.count("The budget has grown")) == (1, 1)
    assert provider.served == list(range(21))


async def test_twenty_runs_share_an_account(provider, store):
    provider.script, provider.delay = talking(100), 0.02
    await spend(provider.model(), store, 20)
    assert 0.8 <= provider.bill <= 1


@pytest.mark.slow
def test_four_processes_share_an_account(provider, store):
    provider.script, provider.delay = talking(100), 0.02
    command = ("-m", "tests.support.spender", store.location, 5)
    processes = [python(*command, env=provider.env()) for _ in range(4)]
    assert [process.communicate()[1] for process in processes] == [""] * 4
    assert 0.8 <= provider.bill <= 1


async def test_runs_wait_for_each_other_rather_than_fail(provider):
    provider.script, provider.delay = ["done"], 0.05
    agent = Agent(provider.model(), capabilities=[CostTracking(0.03, account="waiting")])
    assert [run.output for run in await asyncio.gather(*(agent.run("go") for _ in range(6)))] == [
        "done"
    ] * 6
    assert {e.body["max_tokens"] for e in provider.exchanges} <= {512, 1_024}


@pytest.mark.parametrize(("period", "later"), [("day", "2031-01-02"), ("month", "2031-02-01")])
@pytest.mark.slow
async def test_a_budget_for_a_period_starts_afresh(provider, store, monkeypatch, period, later):
    provider.script = talking(50)
    cost = CostTracking(0.1, account="team", period=period, store=store)
    bills = []
    for day in ("2031-01-01", "2031-01-01", later):
        monkeypatch.setattr("backstay.runtime.budget._today", lambda day=day: day)
        with pytest.raises(BudgetExceeded):
            await create_deep_agent(provider.model(), cost_tracking=cost).run("go")
        bills.append(provider.bill)
    assert bills[1] <= 0.1 < bills[2] <= 0.2


def test_a_request_lost_in_a_kill_stays_counted(provider, tmp_path):
    provider.script, provider.delay = ["done"], 60
    command = ("-m", "backstay", "run", "go", "--id", "r", "--budget", "1")
    with python(*command, env=provider.env(), cwd=tmp_path) as process:
        wait_until(lambda: provider.served)
        process.kill()
    provider.delay = 0
    time.sleep(0.1)
    assert backstay("resume", "r", env=provider.env()).stdout == "done\n"
    total = json.loads(backstay("cost", "--json").stdout)["total"]
    assert total["requests"] == 2
    assert provider.bill < total["unconfirmed_usd"] < total["usd"] < 1


async def test_a_refusal_costs_nothing_and_a_broken_answer_stays_counted(provider):
    provider.script, cost = ["word " * 100], CostTracking(1)
    provider.faults.extend([Fault(429, {"retry-after": "0"}), Fault("cut")])
    await create_deep_agent(provider.model(), cost_tracking=cost).run("go")
    assert cost.spend().requests == 2
    assert provider.bill <= cost.total_usd


async def test_an_unpriced_model():
    model, cost = ScriptedModel(["done"], model="local:mine"), CostTracking()
    await Agent(model, capabilities=[cost]).run("go")
    assert (cost.total_usd, cost.spend().input_tokens > 0) == (None, True)
    for unpriced in (model, FallbackModel(ScriptedModel([], model="openai:gpt-4o"), model)):
        with pytest.raises(UnpricedModel, match="Price"):
            await Agent(unpriced, capabilities=[CostTracking(1)]).run("go")
    assert model.played == [0]
    declared = CostTracking(1, prices={"mine": Price(input=1, output=2)})
    usage = (await Agent(model, capabilities=[declared]).run("go")).usage
    assert (
        declared.total_usd
        == usage.cost
        == Decimal(usage.input_tokens + 2 * usage.output_tokens) / 10**6
    )


async def test_thinking_fits_in_what_is_left(provider):
    provider.script = talking(50)
    settings = {"anthropic_thinking": {"type": "enabled", "budget_tokens": 4_000}}
    agent = create_deep_agent(
        provider.model(), model_settings=settings, cost_tracking=CostTracking(0.2)
    )
    with pytest.raises(BudgetExceeded):
        await agent.run("go")
    assert (provider.refusals, len(provider.served) > 2) == ([], True)


@pytest.mark.parametrize(
    "options",
    [{"budget_usd": -1}, {"budget_usd": "lots"}, {"budget_usd": float("nan")}, {"period": "day"}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        CostTracking(**options)


@pytest.mark.parametrize("durable", [False, True])
async def test_a_runs_cap_and_an_accounts_cap_hold_together(provider, durable):
    provider.script = talking(50)
    own, shared = CostTracking(0.1), CostTracking(0.15, account=f"both-{durable}")
    agent = create_deep_agent(provider.model(), cost_tracking=shared, durable=durable)
    for cap in ("0.1", "0.15"):
        with pytest.raises(BudgetExceeded) as stop:
            await agent.run("go", capabilities=[own])
        assert stop.value.budget_usd == Decimal(cap) >= provider.bill
    assert own.total_usd == shared.total_usd == provider.bill
    assert json.dumps(provider.exchanges[-1].body).count("Wrap up now") == 1
    with pytest.raises(ValueError, match="one CostTracking"):
        create_deep_agent(cost_tracking=own, capabilities=[CostTracking(1)])


@pytest.mark.parametrize(
    ("name", "most"), [("gpt-4", 2_048), ("gpt-4-turbo", 4_096), ("gpt-4.1", 32_768)]
)
@pytest.mark.filterwarnings("ignore:Model .* is deprecated")
async def test_a_budget_asks_no_more_of_a_model_than_it_can_write(provider, name, most):
    provider.script = ["done"]
    await Agent(provider.model("openai", name=name), capabilities=[CostTracking(50)]).run("go")
    assert provider.exchanges[0].body["max_completion_tokens"] == most


@pytest.mark.parametrize(
    ("protocol", "name", "dear"),
    [
        ("responses", "gpt-6.2-sol", {"service_tier": "priority"}),
        ("anthropic", "claude-opus-4-8", {"anthropic_speed": "fast"}),
    ],
)
async def test_a_dearer_tier_buys_a_shorter_answer(provider, protocol, name, dear):
    agent = Agent(provider.model(protocol, name=name), capabilities=[CostTracking(5)])
    provider.script = ["done"] * 3
    for settings in ({}, dear, {"service_tier": "flex"}):
        await agent.run("go", model_settings=settings)
    usual, fast, flex = (
        e.body.get("max_tokens") or e.body["max_output_tokens"] for e in provider.exchanges
    )
    assert (fast <= usual / 2, flex > 0.99 * usual) == (True, True)
