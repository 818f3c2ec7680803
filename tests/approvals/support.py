"""An agent whose mail needs approval."""

import pytest

from backstay import (
    Approvals,
    Durable,
    RunPaused,
    create_deep_agent,
)
from backstay.testing import Call, ScriptedModel

TO_BOB = Call("mail", to="bob")


def build(store, turns, *tools, approvals=None, also=(), **options):
    capabilities = [*also, approvals or Approvals(ask=["mail"])]
    return create_deep_agent(
        ScriptedModel([*turns, "done"]),
        tools=tools,
        capabilities=capabilities,
        durable=store and Durable(store),
        **options,
    )


async def paused(agent, **options):
    with pytest.raises(RunPaused) as caught:
        await agent.run("go", run_id="r", **options)
    return caught.value.requests
