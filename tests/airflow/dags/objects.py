"""Every way to hand a task objects that have an address, or a key, in their repr."""

from dataclasses import dataclass

from airflow.sdk import DAG, task
from pydantic_ai import FunctionToolset, ToolOutput
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelRequest

from backstay.airflow import AgentOperator, SQLToolset


@dataclass
class Keyed(AbstractCapability):
    api_key: str = "very-secret"
    check: object = None


def objects():
    return {
        "capabilities": [Keyed(check=lambda: None)],
        "toolsets": [SQLToolset("shop"), FunctionToolset()],
        "agent_params": {"model_settings": {"extra_headers": {"x-key": "very-secret"}}},
        "deps": Keyed(),
        "output_type": ToolOutput(lambda text: text),
        "message_history": [ModelRequest.user_text_prompt("Stamped with the time.")],
    }


def prompt(text):
    return text


with DAG("objects") as dag:
    given = {"llm_conn_id": "llm"}
    AgentOperator(task_id="plain", prompt="Go.", **given, **objects())
    AgentOperator(task_id="inside", prompt="Go.", **given, agent_params={"capabilities": [Keyed()]})
    AgentOperator.partial(task_id="mapped", **given, **objects()).expand(prompt=["a"])
    AgentOperator.partial(task_id="values", prompt="Go.", **given).expand(capabilities=[[Keyed()]])
    AgentOperator.partial(task_id="kwargs", prompt="Go.", **given).expand_kwargs([objects()])
    task.backstay(**given, **objects())(prompt)("a")
    task.agent(**given, **objects())(prompt).expand(text=["a"])
    task.agent(**given)(prompt).override(**objects()).expand(text=["a"])

with DAG("defaults", default_args=objects()) as defaults:
    AgentOperator(task_id="plain", prompt="Go.", **given)

with DAG("mapped_defaults", default_args=objects()) as mapped_defaults:
    AgentOperator.partial(task_id="mapped", **given).expand(prompt=["a"])
