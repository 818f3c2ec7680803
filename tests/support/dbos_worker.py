"""A deep agent in a DBOS workflow: `dbos_worker.py FOLDER BUDGET`. Running it again recovers.

Its model is the provider that the environment names. It prints how the workflow ended, as JSON.
"""

import asyncio
import json
import sys
from pathlib import Path

from dbos import DBOS, SetWorkflowID
from pydantic_ai.durable_exec.dbos import DBOSDurability

import backstay
from backstay.guards import Redact
from backstay.toolsets import SQLToolset

folder, budget = Path(sys.argv[1]), sys.argv[2]
DBOS(config={"name": "test", "system_database_url": f"sqlite:///{folder}/dbos.db"})


@DBOS.step()
async def fetch(page: int, words: int) -> str:
    return f"page {page}\n" + f"some words of page {page}\n" * (words // 5)


tracking = backstay.CostTracking(budget)
agent = backstay.create_deep_agent(
    "anthropic:claude-sonnet-4-6",
    name="worker",
    tools=[fetch],
    toolsets=[SQLToolset(f"sqlite:///{folder}/app.db", allow_writes=True)],
    cost_tracking=tracking,
    context_manager=backstay.ContextManagerCapability(context_window=4_000),
    eviction_token_limit=1_500,
    capabilities=[Redact(["hunter2-hunter2"]), DBOSDurability()],
)


@DBOS.workflow()
async def work() -> dict:
    backend = backstay.LocalBackend(folder / "files", commands=True, sandbox=False)  # to be killed
    deps = backstay.DeepAgentDeps(backend)
    try:
        ending = (await agent.run("go", deps=deps)).output
    except backstay.RunStopped as error:
        ending = error.code
    return {"ending": ending, "usd": str(tracking.total_usd), "requests": tracking.spend().requests}


async def main():
    DBOS.launch()
    if await DBOS.get_workflow_status_async("w") is None:
        with SetWorkflowID("w"):
            print(json.dumps(await work()))
    else:
        handle = await DBOS.retrieve_workflow_async("w")
        print(json.dumps(await handle.get_result(polling_interval_sec=0.05)))


asyncio.run(main())
