"""A provider that fails while it is asked for a summary."""

import pytest

from backstay import ContextManagerCapability, CostTracking, create_deep_agent
from backstay.testing import Call, ScriptedModel
from tests.support.provider import Fault


@pytest.mark.parametrize("fault", ["cut", 429])
async def test_a_summary_is_asked_for_again_and_each_try_is_counted(provider, fault):
    def noise(n: int) -> str:
        return f"{n} words here " * 60

    provider.faults.append(Fault(fault, {"retry-after": "0"}))
    provider.summary, cost = "The gist.", CostTracking()
    script = [["I will look. " * 20, Call("noise", n=n)] for n in range(25)]
    agent = create_deep_agent(
        ScriptedModel([*script, "done"]),
        tools=[noise],
        cost_tracking=cost,
        context_manager=ContextManagerCapability(4_000, summary_model=provider.model()),
    )
    result = await agent.run("go")
    counted = cost.by_model()["claude-sonnet-4-6"]
    assert counted.requests == sum(exchange.usage is not None for exchange in provider.exchanges)
    assert counted.usd >= provider.bill > 0
    assert "The gist." in repr(result.all_messages())
