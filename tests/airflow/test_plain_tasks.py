"""Agents that a plain `@task` builds and runs."""

from dataclasses import dataclass
from datetime import date

import pytest
from airflow.sdk import BaseHook, get_current_context
from pydantic_ai import Agent

from backstay.airflow import ModelHook, TaskDurability, task
from backstay.airflow.decorators import DecoratedAgentOperator
from backstay.core.errors import InvalidConfig
from backstay.testing import Call, ScriptedModel
from tests.airflow.local import new_dag
from tests.support.provider import Fault


def plain_dag(work, **options):
    with new_dag() as dag:
        task(task_id="agent", **options)(work)()
    return dag


def test_a_retry_replays_with_secrets_masked_and_success_forgets(airflow, provider, log):
    airflow.connect("vault", "generic", password="open sesame/42")
    paid = []

    def pay():
        paid.append(1)
        provider.faults.append(Fault(400))
        return BaseHook.get_connection("vault").get_uri()

    def work():
        agent = ModelHook.get_hook("llm").create_agent(tools=[pay], durable=True)
        return agent.run_sync("Pay.").output

    provider.play([Call("write", file_path="a.md", content="a"), Call("pay"), "Done."])
    run = airflow.run(plain_dag(work, retries=1))
    assert (run.outcome(), run.xcom(), paid) == (("success", 2), "Done.", [1])
    assert (provider.served, run.state()) == ([0, 1, 2], {})
    assert "sesame" not in str(provider.exchanges[-1].body)
    assert [line for line in log if "1 file in memory will be discarded" in line]


@dataclass(slots=True)
class Deps:
    whom: object


def test_runs_are_known_again_by_what_they_are_asked_in_any_order(airflow, provider):
    asked = [("a", "x", 1), ("b", "x", 1), ("a", "y", 1), ("a", "x", 2)]
    asked += [("a", "x", Deps(Deps(date(2026, 9, day)))) for day in (1, 2)]

    def work():
        is_first = get_current_context()["ti"].try_number == 1
        model, outputs = ModelHook("llm").get_conn(), {}
        for prompt, instructions, deps in asked if is_first else reversed(asked):
            agent = Agent(model, instructions=instructions, capabilities=[TaskDurability()])
            outputs[f"{prompt}{instructions}{deps}"] = agent.run_sync(prompt, deps=deps).output
        if is_first:
            raise OSError("after the agents")
        return outputs | {"again": agent.run_sync(prompt, deps=deps).output}

    provider.play([lambda _: str(len(provider.exchanges))])
    run = airflow.run(plain_dag(work, retries=1))
    first = {"".join(map(str, each)): str(place) for place, each in enumerate(asked, 1)}
    assert run.xcom() == first | {"again": "7"}


def test_a_sub_agent_is_replayed_too(airflow, provider):
    def reply(body):
        if "Count" in str(body["messages"][0]):
            provider.faults.append(Fault(400))
            return "Three."
        return Call("task", prompt="Count.") if len(body["messages"]) == 1 else "Done."

    def work():
        return ModelHook("llm").create_agent(durable=True).run_sync("Go.").output

    provider.play([reply] * 3)
    run = airflow.run(plain_dag(work, retries=1))
    assert (run.outcome(), len(provider.served), run.state()) == (("success", 2), 3, {})


def test_durability_outside_a_task_says_what_to_use():
    agent = Agent(ScriptedModel(["Done."]), capabilities=[TaskDurability()])
    with pytest.raises(InvalidConfig, match="Use Durable"):
        agent.run_sync("Go.")


def test_our_task_gives_our_agent_whoever_has_registered_one(monkeypatch):
    from airflow.sdk.providers_manager_runtime import ProvidersManagerTaskRuntime

    monkeypatch.setattr(ProvidersManagerTaskRuntime, "taskflow_decorators", {"agent": None})
    decorated = task.agent(llm_conn_id="llm", hitl_poll_interval=5.0)(lambda: "Go.")
    with new_dag():
        assert isinstance(decorated.override(task_id="a")().operator, DecoratedAgentOperator)
