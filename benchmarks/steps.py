"""CPU for each durable step beside deepagents, as users run them: through Anthropic's client.

    python -m benchmarks.steps DEEPAGENTS_PYTHON [STEPS]

Ours has `Redact` and a budget, as the command does. Each job is a process of its own, and the
tests' loopback server is in this one, so its work is not counted. The jobs take turns.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.speed_drivers import fetch as page

MODEL, ROUNDS = "anthropic:claude-sonnet-4-6", 3
clock = []


def fetch(n: int) -> str:
    """Fetch page n."""
    clock.append(time.process_time())
    return page(n)


def backstay(store, *, guarded=True):
    from backstay import CostTracking, Durable, create_deep_agent
    from backstay.guards import Redact

    added = [Redact([os.environ["ANTHROPIC_API_KEY"]]), CostTracking(1_000)] if guarded else []
    agent = create_deep_agent(MODEL, tools=[fetch], capabilities=added, durable=Durable(store))
    agent.run_sync("go")


def deepagents(store):
    from deepagents import create_deep_agent
    from langchain.chat_models import init_chat_model
    from langgraph.checkpoint.sqlite import SqliteSaver

    with SqliteSaver.from_conn_string(store) as saver:
        model = init_chat_model(MODEL, max_tokens=16_000)
        agent = create_deep_agent(model, tools=[fetch], checkpointer=saver)
        config = {"configurable": {"thread_id": "job"}, "recursion_limit": 10**6}
        agent.invoke({"messages": [("user", "go")]}, config, durability="sync")


JOBS = {
    "deepagents": deepagents,
    "backstay": backstay,
    "without Redact and a budget": lambda store: backstay(store, guarded=False),
}


def measure(python, name, steps):
    from backstay.testing import Call
    from tests.support.provider import Provider

    script = [*(Call("fetch", n=n) for n in range(steps)), "done"]
    with Provider(script, window=10**7, keep_bodies=False) as provider:
        environment = os.environ | provider.env() | {"ANTHROPIC_API_URL": provider.url}
        command = [python, "-m", "benchmarks.steps", "--job", name]
        root = Path(__file__).parents[1]
        return float(subprocess.check_output(command, cwd=root, env=environment))


def main(peer, steps=300):
    pythons = dict.fromkeys(JOBS, sys.executable) | {"deepagents": peer}
    rounds = [{n: measure(pythons[n], n, int(steps)) for n in JOBS} for _ in range(ROUNDS)]
    for name in JOBS:
        ratios = sorted(each[name] / each["deepagents"] for each in rounds)
        spread = f"{median(ratios):.2f} x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"{name:30}{median(each[name] for each in rounds):6.1f} ms  {spread}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        with tempfile.TemporaryDirectory() as folder:
            JOBS[sys.argv[2]](f"{folder}/runs.db")
        print(1000 * (clock[-1] - clock[0]) / (len(clock) - 1))
    else:
        main(*sys.argv[1:] or sys.exit(__doc__))
