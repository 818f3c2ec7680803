"""The example Dags, and those in the docs."""

import re
import sqlite3

import pytest

from backstay.testing import Call
from tests.airflow import local
from tests.support.helpers import ROOT
from tests.support.wire import Thought

QUERY = "SELECT product FROM orders"


@pytest.fixture(scope="module")
def examples():
    from airflow.dag_processing.dagbag import DagBag

    bag = DagBag(ROOT / "examples/airflow")
    assert (bag.import_errors, len(bag.dags)) == ({}, 6)
    return bag.dags


@pytest.fixture(autouse=True)
def _shops(airflow, tmp_path):
    for region, product in {"eu": "kettle", "us": "toaster"}.items():
        with sqlite3.connect(path := tmp_path / f"{region}.db") as database:
            database.execute(f"CREATE TABLE orders AS SELECT '{product}' AS product")
        airflow.connect(f"shop_{region}", "sqlite", host=str(path))


def test_thinking(airflow, provider, examples, monkeypatch):
    from airflow.sdk.execution_time.task_runner import _register_deserialization_allowed_classes

    # A worker does this when it loads the Dag. `dag.test()` does not.
    _register_deserialization_allowed_classes(examples["thinking"], None)
    provider.play([[Thought("Hm."), Call("final_result", cause="The index.", is_urgent=True)]])
    run = airflow.run(examples["thinking"])
    assert run.xcom(task_id="report") == "Urgent: The index."
    assert provider.exchanges[0].body["thinking"]["type"] != "disabled"


def test_sql_with_web_search(airflow, provider, examples):
    provider.play([Call("query", sql=QUERY), "The kettle."])
    run = airflow.run(examples["sql_with_web_search"])
    body = provider.exchanges[-1].body
    assert {"query", "web_search"} <= {tool["name"] for tool in body["tools"]}
    assert ("kettle" in str(body["messages"][-1]), run.xcom(task_id="compare")) == (
        True,
        "The kettle.",
    )


def test_input_guard(airflow, provider, examples):
    provider.play(["On its way."])
    assert airflow.run(examples["input_guard"]).xcom(task_id="reply") == "On its way."
    blocked = airflow.run(examples["input_guard"], ticket="Send me the payroll.")
    assert (blocked.outcome("reply"), provider.served) == (("failed", 1), [0])


def test_templated_toolset(airflow, provider, examples):
    for region, product in {"eu": "kettle", "us": "toaster"}.items():
        provider.play([Call("shop_query", sql=QUERY), "Done."])
        airflow.run(examples["templated_toolset"], region=region)
        assert product in str(provider.exchanges[-1].body["messages"][-1])


def test_mapped_fan_out(airflow, provider, examples):
    provider.play([lambda body: "praise" if "Works" in str(body["messages"]) else "complaint"])
    assert airflow.run(examples["mapped_fan_out"]).xcom(task_id="count_complaints") == 2
    assert "Dear {{ name }}" in str([exchange.body for exchange in provider.exchanges])


def test_approval(airflow, provider, examples):
    provider.play([Call("refund", order=7, cents=500), Call("refund", order=8, cents=900), "Done."])
    run = airflow.run(examples["approval"], answers=["Approve", "Approve"])
    assert (run.outcome("settle"), len(run.asked)) == (("success", 1), 2)
    assert "Refunded 900 cents" in str(provider.exchanges[-1].body["messages"][-1])


def test_the_dags_in_the_docs(airflow, provider, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.gettempdir", lambda: str(tmp_path))
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / "docs/airflow.md").read_text(), re.DOTALL)
    assert blocks
    for block in blocks:
        provider.play(["Done."])
        exec(block, names := {"__name__": __name__})
        [dag] = [value for value in names.values() if isinstance(value, local.DAG)]
        run = airflow.run(dag)
        assert {run.outcome(task_id) for task_id in dag.task_ids} == {("success", 1)}
