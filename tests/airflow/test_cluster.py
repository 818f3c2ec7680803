"""A real scheduler, API server and two Celery workers, on PostgreSQL and Redis."""

import json
import shutil
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import psutil
import pytest

from backstay import Decision, Store
from backstay.store import requests
from backstay.testing import Call
from tests.airflow.cluster import Cluster, kill_tree
from tests.support.helpers import missing
from tests.support.provider import KEY, Provider

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def store_url(postgres_server):
    return postgres_server.new_database()


@pytest.fixture(scope="module")
def cluster(provider, postgres_server, store_url, tmp_path_factory):
    if not shutil.which("redis-server"):
        missing("Redis is not installed")
    model = {"host": provider.url, "password": KEY, "extra": {"model": "openai-chat:gpt-4o"}}
    connections = {
        "AIRFLOW_CONN_LLM": json.dumps({"conn_type": "pydanticai", **model}),
        "AIRFLOW_CONN_CRM": json.dumps({"conn_type": "http", "password": "p@ss word/9.q"}),
        "AIRFLOW_CONN_STORE": store_url,
    }
    home, dags = tmp_path_factory.mktemp("airflow"), Path(__file__).parent / "dags/cluster"
    with Cluster(home, dags, postgres_server.new_database(), connections, workers=2) as cluster:
        yield cluster


def test_two_approvals_each_free_the_worker_and_show_their_own_text(cluster, provider):
    provider.play([Call("refund", order=7001), Call("refund", order=8002), "Done."])
    task = cluster.trigger("approved")
    for order, other in (("7001", "8002"), ("8002", "7001")):
        assert cluster.settled(task)["state"] == "deferred", cluster.output()
        page = cluster.call("GET", f"{task}/-1/hitlDetails")
        assert (order in page["body"], other in page["body"]) == (True, False)
        form = {name: field["value"] for name, field in page["params"].items()}
        answer = {"chosen_options": ["Approve"], "params_input": form}
        cluster.call("PATCH", f"{task}/-1/hitlDetails", answer)
    ended = cluster.settled(task)
    assert (ended["state"], ended["try_number"], provider.served) == ("success", 1, [0, 1, 2])
    log = json.dumps(cluster.log("approved"))
    assert ("Calling https://crm/?key=" in log, "9.q" in log) == (True, False)
    assert "9.q" not in json.dumps(provider.exchanges[-1].body)


def test_another_worker_finishes_a_killed_task_and_pays_for_no_step_again(cluster, provider):
    provider.play([*(Call("pay", invoice=number) for number in range(1, 6)), "Paid."])
    file = cluster.home / "payments"
    file.touch()

    def payments():
        return [tuple(map(int, line.split())) for line in file.read_text().splitlines()]

    task = cluster.trigger("killed")
    cluster.wait(lambda: len(payments()) == 3)
    [victim] = [w for w in cluster.workers if w in psutil.Process(payments()[0][1]).parents()]
    kill_tree(victim)

    ended = cluster.settled(task)
    assert (ended["state"], ended["try_number"]) == ("success", 2), cluster.output()
    assert [invoice for invoice, _ in payments()] == [1, 2, 3, 4, 5]
    assert provider.served == [0, 1, 2, 3, 4, 5]
    assert "outcome is unknown" in json.dumps(provider.exchanges[3].body["messages"][-1])
    assert cluster.call("GET", f"{task}/xcomEntries/return_value")["value"] == "Paid."
    usage = cluster.call("GET", f"{task}/xcomEntries/usage")["value"]
    assert (usage["requests"], Decimal(usage["cost"]) > 0) == (6, True)
    assert sum(line["event"].endswith("replayed") for line in cluster.log("killed")) == 2
    cluster.wait(lambda: cluster.call("GET", f"{task}/state-store")["total_entries"] == 0)


@pytest.mark.exhaustive
def test_a_triggerer_wakes_a_task_on_an_answer_in_the_store(cluster, provider, store_url):
    provider.play([Call("refund", order=7001), "Done."])
    cluster.start_triggerer()
    task = cluster.trigger("approved")
    assert cluster.settled(task)["state"] == "deferred", cluster.output()
    with closing(Store(store_url)) as store:
        [request] = store.read_sync(requests.pending)
        store.write_sync(requests.decide, request.id, Decision("approved", "bob"))
    cluster.wait(lambda: cluster.call("GET", task)["state"] != "deferred", 120)
    assert cluster.settled(task)["state"] == "success", cluster.output()
    assert provider.served == [0, 1]
    assert cluster.call("GET", f"{task}/-1/hitlDetails")["response_received"]
