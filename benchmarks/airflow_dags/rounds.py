"""One tool call a round, for whichever provider this environment has."""

import os
import random
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
from airflow.sdk import DAG, task
from pydantic_ai import FunctionToolset
from pydantic_ai.usage import UsageLimits

WORDS = [random.Random(number).randbytes(4).hex() for number in range(2000)]
PROMPT = "Read every page."


def fetch(page: int) -> str:
    """Fetch a page."""
    return " ".join(random.Random(page).choices(WORDS, k=228))[:2048]


def stamp(context):
    """The clock, and the CPU time of this task, its supervisor and the API server."""
    others = [psutil.Process().parent(), psutil.Process(int(os.environ["API_SERVER_PID"]))]
    cpu = time.process_time() + sum(sum(other.cpu_times()[:2]) for other in others)
    with open(Path(os.environ["AIRFLOW_HOME"], "times"), "a") as file:
        print(time.time(), cpu, file=file)


# From before the task's own work until after its clean-up.
timed = {"task_id": "agent", "on_execute_callback": stamp, "on_success_callback": stamp}
toolsets = [FunctionToolset([fetch], id="pages")]
common = {**timed, "prompt": PROMPT, "llm_conn_id": "llm", "toolsets": toolsets}

if find_spec("backstay"):
    from backstay import create_deep_agent
    from backstay.airflow import AgentOperator, ModelHook

    # The operator always keeps a journal in memory, so the baseline does without the operator.
    # Like the peer's, it masks secrets and logs tool calls.
    with DAG("plain"):

        @task(**timed)
        def plain():
            from backstay.airflow import masking, tool_log

            with masking.watching():
                model, extras = ModelHook("llm").get_conn(), [tool_log.ToolLog(), masking.redact()]
                create_deep_agent(model, toolsets=toolsets, capabilities=extras).run_sync(PROMPT)

        plain()
    with DAG("durable"):
        AgentOperator(**common, durable=True)
    with DAG("store"):
        AgentOperator(**common, store_conn_id="store")
else:
    from airflow.providers.common.ai.operators.agent import AgentOperator

    for name in ("plain", "durable"):
        with DAG(name):
            limits = UsageLimits(request_limit=None)
            AgentOperator(**common, durable=name == "durable", usage_limits=limits)
