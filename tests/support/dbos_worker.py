"""A worker process on a DBOS queue: `dbos_worker.py STORE DBOS_DATABASE LOG VERSION`."""

import asyncio
import os
import signal
import sys
from uuid import uuid4

from dbos import DBOS
from pydantic_ai import RunContext

from backstay import Store, create_deep_agent
from backstay.dbos import QueueWorker
from backstay.testing import Call, ScriptedModel


def launch(database, **config):
    own = {"name": "test", "executor_id": uuid4().hex, "log_level": "ERROR"}
    DBOS(config={**own, "system_database_url": database, **config})
    DBOS.launch()


def clerk(log):
    """Each call is a line in the log. `hold` lasts until a file `LOG.go` exists."""

    async def note(ctx: RunContext, text: str) -> str:
        with open(log, "a") as file:
            print(f"{ctx.run_id}:{text}:{os.getpid()}", file=file)
        while text == "hold" and not os.path.exists(f"{log}.go"):
            await asyncio.sleep(0.02)
        return "noted"

    def die(attempt: int) -> str:
        os.kill(os.getpid(), signal.SIGKILL)

    tasks = {
        "quick": [Call("note", text="only"), "done"],
        "held": [*(Call("note", text=text) for text in ("first", "hold", "last")), "done"],
        "deadly": [*(Call("die", attempt=n) for n in range(20)), "done"],
    }
    return create_deep_agent(ScriptedModel([], tasks=tasks), name="clerk", tools=[note, die])


if __name__ == "__main__":
    location, database, log, version = sys.argv[1:]
    launch(database, application_version=version)
    worker = QueueWorker(Store(location), [clerk(log)], global_concurrency=3, concurrency=2)
    asyncio.run(worker.run())
    DBOS.destroy()
