"""What retries and clears do to a run. Real kills are in test_cluster.py."""

import random
from collections import Counter

import pytest
from pydantic_ai import FunctionToolset, Tool
from pydantic_ai.capabilities import CombinedCapability, PrefixTools, Toolset
from pydantic_ai.tools import ToolAnnotations

from backstay import CostTracking
from backstay.airflow import AgentOperator
from backstay.testing import Call
from tests.airflow.local import new_dag
from tests.support.provider import Fault


class Killed(BaseException):
    """Ends an attempt in the middle of a tool, with no outcome on record."""


@pytest.fixture(params=["state store", "postgres"])
def durable(request, airflow):
    if request.param == "state store":
        return {"durable": True}
    airflow.connect_postgres("store", request.getfixturevalue("postgres_server").new_database())
    return {"store_conn_id": "store"}


@pytest.fixture
def work(provider):
    """A task of two calls, in which the last request fails once."""
    calls = []

    def pay(invoice: int) -> str:
        calls.append(invoice)
        if calls == [1, 2]:
            provider.faults.append(Fault(400))
        return "paid"

    script = [Call("pay", invoice=1), Call("pay", invoice=2), "Done."]
    return calls, {"script": script, "toolsets": [FunctionToolset([pay])]}


def test_a_retry_replays_finished_steps_and_marks_them(airflow, provider, work, durable, log):
    calls, task = work
    run = airflow.agent(**task, **durable, retries=1)
    assert (run.outcome(), run.xcom()) == (("success", 2), "Done.")
    assert (calls, provider.served, run.state()) == ([1, 2], [0, 1, 2], {})
    words = [line.split()[3] for line in log if line.startswith("Tool pay")]
    assert words == ["started", "returned"] * 2 + ["replayed"] * 2
    assert run.xcom("usage")["requests"] == 3


def test_without_durable_a_retry_starts_again_and_no_journal_is_kept(airflow, provider, work):
    calls, task = work
    run = airflow.agent(**task)
    assert not [key for key in run.state() if "journal" in key]
    calls.clear()
    assert airflow.agent(**task, retries=1).outcome() == ("success", 2)
    assert calls == [1, 2, 1, 2]


def test_tools_of_every_source_are_replayed(airflow, provider, log):
    calls = Counter()

    def tool(name):
        def call() -> str:
            calls[name] += 1
            if calls == Counter("abcde"):
                provider.faults.append(Fault(400))
            return name

        return Tool(call, name=name, sequential=True)

    run = airflow.agent(
        [[Call(name) for name in ("a", "b", "x_c", "d", "e")], "Done."],
        agent_params={"tools": [tool("a")]},
        toolsets=[FunctionToolset([tool("b")])],
        capabilities=[
            PrefixTools(Toolset(FunctionToolset([tool("c")])), prefix="x"),
            CombinedCapability([Toolset(FunctionToolset([tool("d")]))]),
            Toolset(lambda ctx: FunctionToolset([tool("e")])),
        ],
        durable=True,
        retries=1,
    )
    assert (run.outcome(), calls) == (("success", 2), Counter("abcde"))
    assert sum(line.endswith("replayed") for line in log) == 5


@pytest.mark.parametrize(
    ("error", "idempotent", "times"), [(Killed, False, 1), (Killed, True, 2), (OSError, False, 2)]
)
def test_a_tool_that_did_not_finish(airflow, provider, error, idempotent, times):
    calls = []

    async def pay() -> str:
        calls.append(1)
        if len(calls) == 1:
            raise error
        return "paid"

    tool = Tool(pay, annotations=ToolAnnotations(idempotent=idempotent))
    run = airflow.agent(
        [Call("pay"), "Ok."], agent_params={"tools": [tool]}, durable=True, retries=1
    )
    assert (run.outcome(), len(calls), provider.served) == (("success", 2), times, [0, 1])
    assert ("outcome is unknown" in str(provider.exchanges[-1].body)) == (times == 1)


def test_a_retry_keeps_its_first_prompt_and_takes_new_instructions(airflow, provider, work):
    calls, task = work
    number = "{{ ti.try_number }}"
    airflow.agent(
        **task, prompt=f"Try {number}", system_prompt=f"Rule {number}", durable=True, retries=1
    )
    last = provider.exchanges[-1].body
    assert (calls, last["messages"][0]["content"][0]["text"]) == ([1, 2], "Try 1")
    assert "Rule 2" in str(last["system"])


@pytest.mark.parametrize("retries", [1, 0])
def test_a_failure_after_the_run_costs_nothing_more(airflow, provider, retries):
    failures = [OSError()]

    def post_execute(context, result):
        if failures:
            raise failures.pop()

    run = airflow.agent(["Done."], durable=True, retries=retries, post_execute=post_execute)
    if not retries:
        run.clear()
    assert (run.outcome(), run.xcom(), provider.served) == (("success", 2), "Done.", [0])


def test_a_retry_that_breaks_down_does_not_make_a_failed_task_look_done(airflow, provider):
    starts = []

    class Down(FunctionToolset):
        async def __aenter__(self):
            if starts == [1, 2]:
                raise OSError
            return self

    def post_execute(context, result):
        if starts == [1]:
            raise OSError

    hooks = {"pre_execute": lambda c: starts.append(len(starts) + 1), "post_execute": post_execute}
    run = airflow.agent(["Done."], toolsets=[Down()], durable=True, retries=1, **hooks)
    assert run.outcome() == ("failed", 2)
    run.clear()
    assert (run.outcome(), provider.served) == (("success", 3), [0])


def test_clearing_a_failed_task_resumes_and_a_successful_one_starts_afresh(airflow, work, durable):
    calls, task = work
    run = airflow.agent(**task, **durable)
    assert run.outcome() == ("failed", 1)
    run.clear()
    assert (run.outcome(), calls) == (("success", 2), [1, 2])
    run.clear()
    assert (run.outcome(), calls) == (("success", 3), [1, 2, 1, 2])


def test_clearing_with_a_changed_prompt_starts_afresh(airflow, work, durable):
    calls, task = work
    run = airflow.agent(**task, **durable)
    run.clear(prompt="Something else.")
    assert (run.outcome(), calls, run.state()) == (("success", 2), [1, 2, 1, 2], {})


def test_clearing_with_a_raised_budget_resumes(airflow, provider):
    script = [*(Call("write", file_path=f"{n}.md", content="x" * 4000) for n in range(8)), "Done."]
    run = airflow.agent(script, durable=True, budget_usd=0.1)
    assert run.outcome() == ("failed", 1)
    assert 0 < provider.bill <= 0.1
    paid = len(provider.served)
    run.clear(budget_usd=5)
    assert (run.xcom(), sorted(set(provider.served))) == ("Done.", list(range(9)))
    assert provider.served[paid:] == list(range(provider.served[paid], 9))
    assert provider.served[paid] >= provider.served[paid - 1] > 0  # nothing whole is paid twice


def test_a_tasks_own_cap_holds_beside_an_accounts(airflow, provider, tmp_path):
    team = CostTracking(50, account="team", store=tmp_path / "team.db")
    run = airflow.agent(["Hi."], capabilities=[CostTracking(0.001), team])
    assert (run.outcome(), provider.served) == (("failed", 1), [])
    run = airflow.agent(["Hi."], capabilities=[CostTracking(5), team])
    assert run.outcome() == ("success", 1)


@pytest.mark.parametrize(
    "budget", [{"budget_usd": 0.1}, {"capabilities": [CostTracking(0.1)]}], ids=["own", "given"]
)
def test_the_budget_spans_retries_without_durable(airflow, provider, budget):
    async def die() -> str:
        raise Killed

    script = [["x" * 3_600, Call("die")]]
    run = airflow.agent(script, agent_params={"tools": [die]}, retries=9, **budget)
    state, tries = run.outcome()
    assert (state, 2 < tries < 9) == ("failed", True)
    assert provider.bill <= 0.1


def test_mapped_instances_are_separate_runs(airflow, provider):
    calls = []

    def note() -> str:
        calls.append(1)
        if len(calls) == 1:
            provider.faults.append(Fault(400))
        return "noted"

    provider.play([Call("note"), "Done."])
    with new_dag() as dag:
        options = {"toolsets": [FunctionToolset([note])], "durable": True, "retries": 1}
        AgentOperator.partial(task_id="agent", llm_conn_id="llm", **options).expand(
            prompt=["a", "a"]
        )
    run = airflow.run(dag)
    assert sorted(run.outcome(map_index=i) for i in (0, 1)) == [("success", 1), ("success", 2)]
    assert len({run.xcom("run_id", map_index=i) for i in (0, 1)}) == len(calls) == 2


def test_a_long_journal_takes_few_keys_and_leaves_the_users_alone(airflow, provider):
    calls = []

    def fetch(page: int) -> str:
        calls.append(page)
        if len(calls) == 20:
            provider.faults.append(Fault(402))
        return random.Random(page).randbytes(3000).hex() + "\0é"

    def mine(context):
        context["task_state_store"].set("mine", 1)

    script = [*(Call("fetch", page=page) for page in range(20)), "Done."]
    run = airflow.agent(script, agent_params={"tools": [fetch]}, durable=True, pre_execute=mine)
    parts = [value for key, value in run.state().items() if "/journal/" in key]
    assert 2 <= len(parts) <= 4
    assert max(map(len, parts)) < 65_000
    run.clear()
    assert (run.xcom(), calls, run.state()) == ("Done.", list(range(20)), {"mine": 1})
    assert provider.exchanges[-1].body["messages"] == provider.exchanges[-2].body["messages"]


def test_no_tool_runs_once_the_state_store_fails(airflow, provider, work, monkeypatch):
    from airflow.sdk.execution_time.context import TaskStateStoreAccessor

    calls, task = work
    write = TaskStateStoreAccessor.set

    def failing(self, key, value, **options):
        if len(provider.served) > 1:
            raise ConnectionError("The API server is down.")
        write(self, key, value, **options)

    monkeypatch.setattr(TaskStateStoreAccessor, "set", failing)
    assert (airflow.agent(**task, durable=True).outcome(), calls) == (("failed", 1), [1])
