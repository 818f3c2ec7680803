"""The operator's arguments, templates and results."""

import json
import signal
import threading
from datetime import timedelta
from decimal import Decimal
from enum import Enum

import anyio
import pytest
from airflow.sdk import task
from pydantic import BaseModel
from pydantic_ai import FunctionToolset, RunContext, ToolOutput
from pydantic_ai.capabilities import AbstractCapability, Toolset

from backstay import CostTracking, Store
from backstay.airflow import AgentOperator, SQLToolset
from backstay.guards import InputGuard, OutputGuard
from backstay.testing import Call
from tests.airflow.local import agent_dag, new_dag


class Verdict(BaseModel):
    score: int


class Appeal(BaseModel):
    score: int


def prompts(provider):
    return [e.body["messages"][0]["content"][0]["text"] for e in provider.exchanges]


def ping() -> str:
    return "pong"


def test_the_output_and_usage_go_to_xcom(airflow, provider):
    run = airflow.agent(
        [Call("ping"), "A NUL: \0."],
        "Day {{ params.get('day', 1) }}",
        system_prompt="Be brief, {{ task.task_id }}.",
        agent_params={"tools": [ping], "model_settings": {"max_tokens": 777}},
    )
    assert (run.outcome(), run.xcom()) == (("success", 1), "A NUL: \ufffd.")
    body = provider.exchanges[0].body
    assert (prompts(provider)[0], body["max_tokens"]) == ("Day 1", 777)
    assert "Be brief, agent." in str(body["system"])
    usage = run.xcom("usage")
    assert (usage["requests"], usage["tool_calls"], Decimal(usage["cost"])) == (2, 1, provider.bill)
    assert run.xcom("model_name") == "claude-sonnet-4-6"
    assert run.xcom("run_id").startswith(f"{run.dag.dag_id}.agent-")
    assert run.state() == {}


def test_structured_output_can_be_plain_data_and_caching_can_be_off(airflow, provider):
    options = {"output_type": Verdict, "serialize_output": True, "cache_prompt": False}
    run = airflow.agent([Call("final_result", score=3)], **options)
    assert run.xcom() == {"score": 3}
    assert "cache_control" not in str(provider.exchanges[0].body)


def test_with_multiple_outputs_each_field_is_an_xcom(airflow):
    run = airflow.agent([Call("final_result", score=3)], output_type=Verdict, multiple_outputs=True)
    assert (run.outcome(), run.xcom("score")) == (("success", 1), 3)


def test_text_stays_text_where_templates_give_native_objects(airflow, provider):
    options = {"system_prompt": "{{ 20240229 }}", "render_template_as_native_obj": True}
    run = airflow.agent(["Hi."], "{{ 6 * 7 }}", **options)
    assert (run.xcom(), prompts(provider)) == ("Hi.", ["42"])
    assert "20240229" in str(provider.exchanges[0].body["system"])


def test_agent_params_take_a_spec_file_and_instrumentation(airflow, provider, tmp_path):
    def is_traced(ctx: RunContext) -> str:
        return f"traced: {ctx.agent.instrument}"

    (spec := tmp_path / "agent.yaml").write_text("instructions: Speak Latin.")
    params = {"spec_file": str(spec), "instrument": True, "tools": [is_traced]}
    airflow.agent([Call("is_traced"), "Salve."], agent_params=params)
    body = provider.exchanges[-1].body
    assert "Speak Latin." in str(body["system"])
    assert "traced: True" in str(body["messages"][-1])


def test_any_structured_output_reaches_the_next_task(airflow, provider):
    class Local(BaseModel):
        score: Enum("Score", {"HIGH": 3})

    got = []
    provider.play([Call("final_result", score=3)])
    with new_dag(default_args={"llm_conn_id": "llm"}) as dag:

        @task
        def collect(marked, mapped, local):
            got.extend([marked, *mapped, local])

        collect(
            AgentOperator(task_id="a", prompt="Go.", output_type=ToolOutput(Verdict)).output,
            AgentOperator.partial(task_id="b", output_type=[Appeal]).expand(prompt=["Go."]).output,
            AgentOperator(task_id="c", prompt="Go.", output_type=Local).output,
        )
    airflow.run(dag)
    assert got == [Verdict(score=3), Appeal(score=3), {"score": 3}]


def test_a_conversation_goes_on_in_the_next_task(airflow, provider):
    provider.play(["Hello, Ada.", "Ada."])
    earlier = "{{ ti.xcom_pull(task_ids='first', key='message_history') }}"
    with new_dag(default_args={"llm_conn_id": "llm", "message_history": earlier}) as dag:
        first = AgentOperator(task_id="first", prompt="I am Ada.")
        first >> AgentOperator(task_id="agent", prompt="Who am I?")
    run = airflow.run(dag)
    assert [m["role"] for m in provider.exchanges[1].body["messages"]] == [
        *("user", "assistant", "user")
    ]
    assert len(json.loads(run.xcom("message_history"))) == 4


def test_upstream_data_is_never_a_template(airflow, provider):
    texts = ["{{ 6*7 }}", "{{ unclosed"]
    provider.play(["Done."])
    with new_dag(default_args={"llm_conn_id": "llm"}) as dag:
        one = task(lambda: texts[0], task_id="one")()
        many = task(lambda: texts[1:], task_id="many")()
        source = task(lambda: [{"prompt": "{{ 6*7 }}"}], task_id="kwargs")()

        @task.backstay(llm_conn_id="llm")
        def ask(prompt):
            return prompt

        ask(one)
        ask.expand(prompt=many)
        ask.expand_kwargs(source)
        AgentOperator(task_id="direct", prompt=one)
        AgentOperator(task_id="pulled", prompt="{{ ti.xcom_pull(task_ids='one') }}") << one
        AgentOperator.partial(task_id="mapped", llm_conn_id="llm").expand(prompt=many)
        AgentOperator.partial(task_id="by_kwargs", llm_conn_id="llm").expand_kwargs(source)
        AgentOperator(task_id="params", prompt="-", agent_params={"instructions": one})
    airflow.run(dag)
    assert sorted(prompts(provider)) == ["-", *[texts[0]] * 5, *[texts[1]] * 2]
    [params] = [e.body for e in provider.exchanges if "'-'" in str(e.body["messages"])]
    assert texts[0] in str(params["system"])


def test_capabilities_run_in_order_and_bring_their_tools(airflow, provider):
    order = []

    class Noting(AbstractCapability):
        def __init__(self, name):
            self.name = name

        async def before_run(self, ctx):
            order.append(self.name)

    def pong() -> str:
        return "ping"

    run = airflow.agent(
        [[Call("ping"), Call("pong")], "Done."],
        toolsets=[FunctionToolset([ping])],
        agent_params={"capabilities": [Noting("a"), Toolset(FunctionToolset([pong])), Noting("b")]},
    )
    assert (run.xcom("usage")["tool_calls"], order) == (2, ["a", "b"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capabilities": [InputGuard(bool)], "agent_params": {"capabilities": [1]}}, "not both"),
        ({"workspace": "plans"}, "needs store_conn_id"),
        ({"workspace": "plans", "store_conn_id": "store", "durable": False}, "is durable"),
        ({"on_tool_approval_timeout": "approve"}, "'fail' or 'deny'"),
        ({"tool_approval_assigned_users": ["alice"]}, '"id"'),
        ({"budget_usd": "two"}, "amount in USD"),
        ({"budget_period": "week"}, "'day' or 'month'"),
        ({"hitl_timeout": 60}, "timedelta"),
        ({"fallback_conn_ids": "spare"}, "list of connection ids"),
        ({"toolsets": FunctionToolset()}, "list of pydantic-ai toolsets"),
        ({"capabilities": [FunctionToolset()]}, "list of pydantic-ai capabilities"),
        ({"agent_params": ["planning"]}, "is a dict"),
    ],
)
def test_bad_arguments_are_refused_when_the_dag_is_parsed(options, message):
    with pytest.raises(ValueError, match=message):
        agent_dag(**options)


def test_a_mistake_that_shows_only_in_the_task_is_not_retried(airflow, provider):
    airflow.connect("nameless", "pydanticai")
    mistakes = [
        {"llm_conn_id": "absent"},
        {"llm_conn_id": "nameless"},
        {"model_id": "no-such-provider:model"},
        {"store_conn_id": "llm"},
        {"prompt": "{{ undefined_name }}"},
        {"prompt": " "},
        {"budget_usd": "{{ 'two' }}"},
        {"usage_limits": {"requests": 1}},
        {"agent_params": {"planing": False}},
        {"agent_params": {"spec_file": "absent.yaml"}},
        {"toolsets": [SQLToolset("llm")]},
        {"toolsets": [FunctionToolset([ping]), FunctionToolset([ping])]},
    ]
    given = {"prompt": "Go.", "llm_conn_id": "llm", "retries": 1}
    with new_dag() as dag:
        for number, options in enumerate(mistakes):
            AgentOperator(task_id=f"t{number}", **given | options)
        AgentOperator.partial(task_id="mapped", **given).expand(workspace=["plans"])
    run = airflow.run(dag)
    outcomes = [run.outcome(f"t{number}") for number in range(len(mistakes))]
    assert [*outcomes, run.outcome("mapped", 0)] == [("failed", 1)] * (len(mistakes) + 1)
    assert provider.exchanges == []


def test_a_missing_connection_is_retried_where_a_secrets_backend_may_be_down(airflow, monkeypatch):
    backend = "airflow.secrets.environment_variables.EnvironmentVariablesBackend"
    monkeypatch.setenv("AIRFLOW__WORKERS__SECRETS_BACKEND", backend)
    assert airflow.agent([], llm_conn_id="absent", retries=1).outcome() == ("failed", 2)


def shield():
    from pydantic_ai_shields import InputGuard

    return {"capabilities": [InputGuard(guard=lambda prompt: False)]}


@pytest.mark.parametrize(
    ("options", "most_requests"),
    [
        (lambda: {"capabilities": [InputGuard(lambda prompt: False)]}, 0),
        (shield, 0),
        (lambda: {"budget_usd": "{{ 0.0001 }}"}, 0),
        (lambda: {"usage_limits": {"request_limit": "{{ 2 }}"}}, 2),
        (dict, 12),
    ],
    ids=["guard", "shields", "budget", "usage limit", "loop"],
)
def test_what_cannot_pass_is_not_retried(airflow, provider, options, most_requests):
    script = [Call("ping")] * 30
    run = airflow.agent(script, toolsets=[FunctionToolset([ping])], retries=2, **options())
    assert run.outcome() == ("failed", 1)
    assert len(provider.served) <= most_requests
    assert run.xcom("usage")["requests"] == len(provider.served)


def test_a_blocked_output_reaches_no_xcom(airflow):
    guard = OutputGuard(lambda output: False)
    run = airflow.agent(["Rude."] * 9, capabilities=[guard], durable=True, retries=2)
    assert (run.outcome(), run.xcom()) == (("failed", 1), None)


def test_usage_limits_span_tries_that_are_not_replayed(airflow, provider):
    def flaky() -> str:
        raise RuntimeError("down")

    options = {"usage_limits": {"request_limit": 2}, "retries": 5}
    run = airflow.agent([Call("flaky")], agent_params={"tools": [flaky]}, **options)
    assert (run.outcome(), provider.served) == (("failed", 3), [0, 0])


@pytest.mark.parametrize("how", ["signal", "timeout"])
def test_a_stopped_task_cancels_its_run_and_closes_its_toolsets(airflow, how):
    seen = []

    class Closing(FunctionToolset):
        async def __aexit__(self, *_):
            seen.append("closed")

    async def wait() -> str:
        number = signal.SIGTERM if how == "signal" else signal.SIGALRM
        signal.pthread_kill(threading.main_thread().ident, number)
        try:
            await anyio.sleep_forever()
        finally:
            seen.append("cancelled")

    run = airflow.agent(
        [Call("wait")], toolsets=[Closing([wait])], execution_timeout=timedelta(hours=1)
    )
    assert (run.outcome(), sorted(seen)) == (("failed", 1), ["cancelled", "closed"])


def test_a_tool_that_ends_as_its_task_is_stopped_is_not_lost(airflow, provider):
    async def pay() -> str:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        await anyio.sleep(0.3)
        return "receipt 7"

    options = {"agent_params": {"tools": [pay]}, "durable": True, "retries": 1}
    run = airflow.agent([Call("pay"), "Done."], **options)
    assert run.xcom() == "Done."
    assert "receipt 7" in str(provider.exchanges[-1].body["messages"][-1])


def test_tasks_on_a_store_share_a_workspace_and_a_budget(airflow, provider, postgres_server):
    url = postgres_server.new_database()
    airflow.connect_postgres("store", url, extra={"sslmode": "disable", "cursor": "dictcursor"})
    provider.play([Call("write", file_path="plan.md", content="Ship it."), "Written."])
    shared = {"store_conn_id": "store", "workspace": "launch", "budget_account": "team"}
    first = airflow.run(agent_dag(budget_usd=5, **shared))
    spent = provider.bill
    second = airflow.agent([Call("read", file_path="plan.md"), "Read."], budget_usd=5, **shared)
    assert "Ship it." in str(provider.exchanges[1].body["messages"][-1])
    assert second.xcom("_link_RunLink").endswith(f"/runs/{second.xcom('run_id')}")
    third = airflow.agent(["Never."], budget_usd=spent + provider.bill, **shared)
    assert (first.outcome(), third.outcome(), provider.served) == (
        ("success", 1),
        ("failed", 1),
        [],
    )
    plan = anyio.run(Store(url).workspace("launch", actor="alice").read, "plan.md")
    assert plan.text == "Ship it."


def test_an_account_without_a_shared_store_is_refused(airflow, provider):
    run = airflow.agent(["Hi."], capabilities=[CostTracking(5, account="team")])
    assert (run.outcome(), provider.served) == (("failed", 1), [])
