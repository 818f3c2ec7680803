"""Runs and calls that the console's tests share."""

import base64
from contextlib import suppress

from backstay import (
    Approvals,
    Durable,
    RunPaused,
    create_deep_agent,
)
from backstay.testing import ScriptedModel
from tests.support.console import now
from tests.support.helpers import Crash

PRICED = "anthropic:claude-sonnet-4-6"
PLAN = "# Plan\n\nShip on Friday\n\nOwner: nobody\n\nBudget: none\n"
DOT = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")
W = {"workspace": "launch"}


def pay(amount: int) -> str:
    return f"paid {amount}"


def agent_of(store, script, *, tenant="default", tasks=None, **options):
    return create_deep_agent(
        ScriptedModel(script, model=PRICED, tasks=tasks),
        tools=[pay],
        durable=Durable(store, tenant=tenant),
        **{"capabilities": [Approvals(ask=["pay"])], **options},
    )


def run(store, run_id, script=("done",), task="go", **options):
    with suppress(RunPaused, Crash):
        return now(agent_of(store, script, **options).run(task, run_id=run_id))


def ids(response):
    return [each["id"] for each in response.json()]


def say(api, text):
    api.post("/api/threads/main/messages", params=W, json={"text": text}).raise_for_status()


def turns(api):
    listed = api.get("/api/threads/main", params=W).json()["turns"]
    return [(turn["run"]["status"], turn["output"]) for turn in listed]
