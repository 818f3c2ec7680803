"""What durability adds to a step on a real Airflow, beside apache-airflow-providers-common-ai.

    python -m benchmarks.airflow_steps PEER_PYTHON [REPEATS]

Run it in the environment that `.ci/airflow` builds. PEER_PYTHON belongs to another, which has
apache-airflow, apache-airflow-providers-common-ai, pydantic-ai-slim[openai], psycopg2-binary and
asyncpg, and not Backstay.

Each provider has its own Airflow, with LocalExecutor on PostgreSQL with `fsync` off. A figure is
the median of the runs, clean-up included, less that of the same provider's agent with secret
masking and tool logging but no journal. CPU time is that of the task, its supervisor and the API
server, without PostgreSQL's.
"""

import json
import os
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from backstay.testing import Call
from tests.airflow.cluster import Cluster
from tests.support import postgres
from tests.support.provider import KEY, Provider

ROUNDS = 200
STEPS = 2 * ROUNDS
CASES = [("peer", "plain"), ("peer", "durable")]
CASES += [("ours", "plain"), ("ours", "durable"), ("ours", "store")]


def seconds(cluster, provider, dag_id):
    provider.play([*(Call("fetch", page=page) for page in range(ROUNDS)), "Done."])
    times = cluster.home / "times"
    times.write_text("")
    task = cluster.trigger(dag_id)
    # Polling the API would take the processor from what is being measured.
    cluster.wait(lambda: len(times.read_text().split()) == 4, 900)
    assert cluster.settled(task)["state"] == "success", cluster.output()
    assert provider.served == list(range(ROUNDS + 1))
    began, cpu_before, ended, cpu_after = map(float, times.read_text().split())
    return {"wall": ended - began, "CPU": cpu_after - cpu_before}


def main(peer_python, repeats="5"):
    with ExitStack() as stack:
        server = postgres.Server()
        stack.callback(server.remove)
        provider = stack.enter_context(Provider(window=10**6, keep_bodies=False))
        model = {"host": provider.url, "password": KEY, "extra": {"model": "openai-chat:gpt-4.1"}}
        env = {
            "AIRFLOW_CONN_LLM": json.dumps({"conn_type": "pydanticai", **model}),
            "AIRFLOW_CONN_STORE": server.new_database(),
        }
        dags, clusters = Path(__file__).parent / "airflow_dags", {}
        for name, python in {"peer": peer_python, "ours": sys.executable}.items():
            home = stack.enter_context(tempfile.TemporaryDirectory())
            cluster = Cluster(home, dags, server.new_database(), env, python=python)
            clusters[name] = stack.enter_context(cluster)
        runs = defaultdict(list)
        for _ in range(int(repeats)):
            for name, dag_id in CASES:
                runs[name, dag_id].append(took := seconds(clusters[name], provider, dag_id))
                both = ", ".join(f"{clock} {value:.1f} s" for clock, value in took.items())
                print(f"{name} {dag_id}: {both}, load {os.getloadavg()[0]:.1f}", flush=True)
    for clock in ("wall", "CPU"):
        report(clock, {case: median(took[clock] for took in runs[case]) for case in CASES})


def report(clock, medians):
    def added(name, dag_id):
        return 1000 * (medians[name, dag_id] - medians[name, "plain"]) / STEPS

    for name, dag_id in CASES:
        line = f"{clock:4} {name} {dag_id:8} {medians[name, dag_id]:6.1f} s"
        if dag_id != "plain":
            share = added(name, dag_id) / added("peer", "durable")
            line += f"  adds {added(name, dag_id):5.1f} ms a step, {share:.2f} x the peer's"
        print(line)


if __name__ == "__main__":
    main(*sys.argv[1:])
