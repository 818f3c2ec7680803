"""Runs that spend until their account is empty: `spender.py STORE RUNS`."""

import asyncio
import sys

from backstay import BudgetExceeded, CostTracking, create_deep_agent
from backstay.testing import Call


def talking(steps, words=900):
    """Requests of about two cents."""
    return [*(["word " * words, Call("ls", path=f"{n}")] for n in range(steps)), "done"]


async def spend(model, store, runs):
    def agent():
        return create_deep_agent(model, cost_tracking=CostTracking(1, account="team", store=store))

    ends = await asyncio.gather(*(agent().run("go") for _ in range(runs)), return_exceptions=True)
    assert all(isinstance(end, BudgetExceeded) for end in ends), ends


if __name__ == "__main__":
    asyncio.run(spend("anthropic:claude-sonnet-4-6", sys.argv[1], int(sys.argv[2])))
