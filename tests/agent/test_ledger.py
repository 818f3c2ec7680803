"""The ledger says what was bought: failures are free or estimated, and reservations are small."""

import asyncio
import json
import signal
from decimal import Decimal

import pytest

from backstay import BudgetExceeded, CostTracking, Price, create_deep_agent
from backstay.core import limits
from backstay.testing import Call
from tests.support.helpers import backstay, command, drain, python, wait_until
from tests.support.provider import Fault

LONG = "word " * 400
CLAUDE = ("-m", "anthropic:claude-sonnet-4-6")


@pytest.fixture(autouse=True)
def _no_long_waits(monkeypatch):
    monkeypatch.setattr(limits, "FIRST_RETRY_SECONDS", 0.001)


async def spend_with(provider, *faults, protocol="anthropic", handler=drain):
    provider.script = [LONG]
    provider.faults.extend(faults)
    cost = CostTracking(1, prices={"gpt-4o": Price(3, 15, 0.3, 3.75)})
    agent = create_deep_agent(provider.model(protocol), cost_tracking=cost)
    assert (await agent.run("go", event_stream_handler=handler)).output == LONG
    return cost.spend()


@pytest.mark.parametrize("handler", [None, drain])
async def test_overloads_that_generated_nothing_are_free(provider, protocol, handler):
    spend = await spend_with(provider, *[Fault("overload")] * 4, protocol=protocol, handler=handler)
    assert (spend.usd, spend.requests) == (provider.bill, 1)


@pytest.mark.parametrize("handler", [None, drain])
async def test_dropped_connections_hold_little_and_are_not_called_spent(provider, handler):
    spend = await spend_with(provider, *[Fault("drop")] * 8, handler=handler)
    assert spend.spent_usd == provider.bill
    assert 0 < spend.unconfirmed_usd < Decimal("0.25")


@pytest.mark.parametrize("kind", ["cut", "close", "error", "uncounted"])
async def test_what_is_not_counted_is_estimated_from_what_arrived(provider, protocol, kind):
    spend = await spend_with(provider, Fault(kind), protocol=protocol)
    assert spend.unconfirmed_usd == 0
    assert provider.bill * Decimal("0.6") < spend.usd <= provider.bill * Decimal("1.05")


@pytest.mark.parametrize(
    ("protocol", "name", "most"),
    [
        ("anthropic", "claude-sonnet-5-6", 128_000),
        ("anthropic", "claude-opus-4-8", 128_000),
        ("anthropic", "claude-haiku-4-5", 64_000),
        ("responses", "gpt-6.2-sol", 128_000),
        ("openai", "gpt-4o", 16_384),
    ],
)
async def test_an_ample_budget_gives_a_model_all_its_room(provider, protocol, name, most):
    provider.script = ["done"]
    model = provider.model(protocol, name=name)
    await create_deep_agent(model, cost_tracking=CostTracking(50)).run("go")
    assert [n for key, n in provider.exchanges[0].body.items() if key.startswith("max_")] == [most]


async def test_a_limit_that_a_refusal_names_is_kept_to(provider):
    said = {"error": {"message": "Invalid max_tokens value, the valid range is [1, 8192]"}}
    provider.fault_for = lambda body: (
        body["max_completion_tokens"] > 8_192 and Fault(400, body=said)
    )
    provider.script, cost = [Call("ls"), "done"], CostTracking(5, prices={"mine": Price(1, 1)})
    await create_deep_agent(provider.model("openai", name="mine"), cost_tracking=cost).run("go")
    assert [e.body["max_completion_tokens"] for e in provider.exchanges] == [16_384, 8_192, 8_192]


@pytest.mark.parametrize("handler", [None, drain])
async def test_an_answer_that_needs_more_room_is_asked_for_again_with_more(provider, handler):
    content, cost = "word " * 8_000, CostTracking(1)
    provider.script = [Call("write", file_path="a", content=content), content]
    result = await create_deep_agent(provider.model(), cost_tracking=cost).run(
        "go", event_stream_handler=handler
    )
    small, more, _ = (exchange.body["max_tokens"] for exchange in provider.exchanges)
    assert (small < 5_000, more, result.output) == (True, 4 * small, content)
    assert (cost.total_usd, len(result.all_messages())) == (provider.bill, 4)


TWENTY = """
import asyncio, sys
from backstay import CostTracking, create_deep_agent
cost = CostTracking(3, account="team", store=sys.argv[1])
agent = create_deep_agent("anthropic:claude-sonnet-4-6", cost_tracking=cost)
async def main():
    await asyncio.gather(*(agent.run("go") for _ in range(20)))
asyncio.run(main())
"""


@pytest.mark.slow
def test_a_kill_leaves_most_of_an_account_and_a_person_can_release_the_rest(provider, store):
    provider.script, provider.delay = ["done"], 60
    with python("-c", TWENTY, store.location, env=provider.env()) as process:
        wait_until(lambda: len(provider.served) == 20)
        process.kill()
    provider.delay, where = 0, ("--store", store.location)
    total = json.loads(command("cost", "--json", *where).stdout)["total"]
    assert (total["spent_usd"], 0 < total["unconfirmed_usd"] < 1.4) == (0, True)
    assert "unconfirmed" in command("cost", *where).stdout

    cost = CostTracking(total["unconfirmed_usd"], account="team", store=store)
    agent = create_deep_agent(provider.model(), cost_tracking=cost)
    with pytest.raises(BudgetExceeded, match=r"^\$0.00 of .* is spent.* unconfirmed.*--release"):
        asyncio.run(agent.run("go"))
    released = json.loads(command("cost", "--release", "--json", *where).stdout)
    assert released == {"released_usd": total["unconfirmed_usd"]}
    assert asyncio.run(agent.run("go")).output == "done"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("flags", [(), ("-v",)])
def test_requests_in_flight_land_after_a_first_signal(provider, tmp_path, number, flags):
    def turn(body):
        if "Another agent" in str(body["system"]):
            return Call("write", file_path="a", content="x") if len(body["messages"]) == 1 else "ok"
        return (
            [Call("task", prompt=f"{n}") for n in range(3)]
            if len(body["messages"]) == 1
            else "done"
        )

    provider.script, provider.delay = [turn] * 9, 0.5
    options = {"env": provider.env(), "cwd": tmp_path}
    with python(
        "-m", "backstay", "run", "go", *CLAUDE, "--budget", 3, *flags, **options
    ) as process:
        wait_until(lambda: len(provider.served) == 4)
        process.send_signal(number)
        assert process.wait() == 128 + number
    total = json.loads(command("cost", "--json").stdout)["total"]
    assert (total["usd"], total["unconfirmed_usd"]) == (float(provider.bill), 0)
    assert (len(provider.served), (tmp_path / "a").exists()) == (4, False)
    provider.delay = 0
    assert (backstay("resume", **options).stdout, len(provider.served)) == ("done\n", 8)
