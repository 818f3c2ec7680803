"""What a Dag file costs to import, and what of it Airflow stores."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from airflow.serialization.serialized_objects import LazyDeserializedDAG
from pydantic_ai.capabilities import AbstractCapability

from backstay.airflow import AgentOperator
from tests.airflow.local import new_dag

OBJECTS = str(Path(__file__).parent / "dags/objects.py")
NAMES = ("dag", "defaults", "mapped_defaults")
IN_A_NEW_PROCESS = f"""
import json, runpy, sys
from airflow.sdk import DAG, task
from backstay.airflow import AgentOperator

with DAG("light"):
    AgentOperator(task_id="a", prompt="Go.", llm_conn_id="llm")
    AgentOperator.partial(task_id="b", llm_conn_id="llm").expand(prompt=["Go."])
    task.backstay(llm_conn_id="llm")(lambda: "Go.").override(task_id="c")()
from airflow.plugins_manager import ensure_plugins_loaded
ensure_plugins_loaded()
assert "pydantic_ai" not in sys.modules

from airflow.serialization.serialized_objects import LazyDeserializedDAG
found = runpy.run_path({OBJECTS!r})
with open(sys.argv[1], "w") as file:
    json.dump([LazyDeserializedDAG.from_dag(found[name]).data for name in {NAMES}], file)
"""


def test_parsing_is_light_and_serializes_the_same_without_objects(tmp_path):
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS, tmp_path / "dags"], check=True)
    found = runpy.run_path(OBJECTS)
    here = [LazyDeserializedDAG.from_dag(found[name]) for name in NAMES]
    text = (tmp_path / "dags").read_text()
    there = [LazyDeserializedDAG(data=data) for data in json.loads(text)]
    assert [dag.hash for dag in here] == [dag.hash for dag in there]
    assert [word for word in (" at 0x", "very-secret", "Keyed", "Toolset") if word in text] == []


def test_sealed_capabilities_still_reach_the_agent(airflow, provider):
    from airflow.models.renderedtifields import RenderedTaskInstanceFields
    from airflow.sdk import task
    from airflow.utils.session import create_session

    seen = []

    class Noting(AbstractCapability):
        def __init__(self, name):
            self.name = name

        def __repr__(self):
            return "very-secret"

        async def before_run(self, ctx):
            seen.append(self.name)

    provider.play(["Done."])
    given = {"llm_conn_id": "llm"}
    with new_dag(default_args={"capabilities": [Noting("default")]}) as dag:
        AgentOperator.partial(task_id="a", **given).expand(prompt=["Go."])
        values = [[Noting("value")]]
        AgentOperator.partial(task_id="b", prompt="Go.", **given).expand(capabilities=values)
        inside = {"capabilities": None, "agent_params": {"capabilities": [Noting("inside")]}}
        task.agent(task_id="c", **given, **inside)(lambda text: text).expand(text=["Go."])
    airflow.run(dag)
    assert sorted(seen) == ["default", "inside", "value"]
    with create_session() as session:
        rows = session.query(RenderedTaskInstanceFields).filter_by(dag_id=dag.dag_id).all()
        assert (len(rows), "very-secret" in str([r.rendered_fields for r in rows])) == (3, False)


def test_capabilities_both_ways_are_refused_for_a_mapped_task():
    both = {"capabilities": [1], "agent_params": {"capabilities": [2]}}
    with new_dag(), pytest.raises(ValueError, match="not both"):
        AgentOperator.partial(task_id="a", llm_conn_id="llm", **both).expand(prompt=["Go."])


def test_the_provider_is_registered():
    from airflow.sdk.providers_manager_runtime import ProvidersManagerTaskRuntime

    manager = ProvidersManagerTaskRuntime()
    assert {"agent", "backstay"} <= set(manager.taskflow_decorators)
    assert manager.hooks["backstay_llm"].hook_class_name.endswith("ModelHook")
    assert manager.hooks["backstay_mcp"].hook_class_name.endswith("MCPHook")


def test_the_connection_form_is_labelled():
    from airflow.providers_manager import ProvidersManager

    forms = ProvidersManager().field_behaviours
    assert forms["backstay_llm"]["relabeling"]["password"] == "API key"
    assert forms["backstay_mcp"]["relabeling"]["password"] == "Bearer token"
