"""A durable run in a process of its own: `worker.py STORE FOLDER ANNOTATION`.

Its tool `pay` notes each start in FOLDER/log, and waits until FOLDER/go exists.
"""

import sys
import time
from pathlib import Path

from pydantic_ai import RunContext, Tool
from pydantic_ai.tools import ToolAnnotations

from backstay import DeepAgentDeps, Durable, StateBackend, create_deep_agent, idempotency_key
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import results

store, folder, annotation = sys.argv[1], Path(sys.argv[2]), sys.argv[3]


def pay(ctx: RunContext) -> str:
    with open(folder / "log", "a") as log:
        print(idempotency_key(ctx), file=log)
    while not (folder / "go").exists():
        time.sleep(0.01)
    return "paid"


script = [
    Call("write", file_path="note.txt", content="hi"),
    Call("pay"),
    Call("read", file_path="note.txt"),
    lambda messages: " | ".join(results(messages)[1:]),
]
tool = Tool(
    pay, annotations=None if annotation == "none" else ToolAnnotations(**{annotation: True})
)
agent = create_deep_agent(ScriptedModel(script), tools=[tool], durable=Durable(store))
print(agent.run_sync("go", run_id="r", deps=DeepAgentDeps(StateBackend())).output)
