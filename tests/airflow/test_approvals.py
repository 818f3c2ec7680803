"""Approvals and reviews on Airflow's page of required actions."""

from datetime import timedelta

import pytest
from pydantic_ai import FunctionToolset, Tool

from backstay import Approvals
from backstay.testing import Call
from tests.airflow.local import TIMEOUT
from tests.support.provider import Fault

TWO_REFUNDS = [Call("refund", order=7001), Call("refund", order=8002), "Done."]


@pytest.fixture
def refunds():
    made = []

    def refund(order: int, note: str = "") -> str:
        made.append(order)
        return "refunded"

    return made, [FunctionToolset([Tool(refund, requires_approval=True)])]


@pytest.fixture
def without_plugin(airflow):
    from airflow.models.hitl import HITLDetail
    from airflow.plugins_manager import ensure_plugins_loaded
    from sqlalchemy import event

    from backstay.airflow import plugin

    def remove():
        ensure_plugins_loaded()
        for moment, listener in plugin.LISTENERS.items():
            event.remove(HITLDetail, moment, listener)

    yield remove
    plugin.BackstayPlugin.on_load()


def orders_shown(run):
    return [[order for order in (7001, 8002) if str(order) in page.body] for page in run.asked]


@pytest.mark.parametrize("mode", ["plain", "durable", "store"])
def test_each_approval_has_its_own_text(airflow, provider, refunds, mode, request):
    made, toolsets = refunds
    options = {"durable": mode != "plain"}
    if mode == "store":
        airflow.connect_postgres("store", request.getfixturevalue("postgres_server").new_database())
        options["store_conn_id"] = "store"
    answers = ["Approve", ("Reject", {"comment": "Out of warranty."})]
    run = airflow.agent(TWO_REFUNDS, toolsets=toolsets, answers=answers, **options)
    assert (run.outcome(), made, provider.served) == (("success", 1), [7001], [0, 1, 2])
    assert orders_shown(run) == [[7001], [8002]]
    assert "Out of warranty." in str(provider.exchanges[-1].body["messages"][-1])
    assert (run.xcom("usage")["requests"], run.state()) == (3, {})


def test_nobody_is_asked_again_after_a_retry(airflow, provider):
    def refund(order: int) -> str:
        provider.faults.append(Fault(400))
        return "refunded"

    options = {"agent_params": {"tools": [refund]}, "capabilities": [Approvals(["refund"])]}
    run = airflow.agent(TWO_REFUNDS, answers=["Approve"] * 2, durable=True, retries=2, **options)
    assert (run.outcome(), orders_shown(run)) == (("success", 3), [[7001], [8002]])


def test_an_answer_from_a_stale_page_approves_nothing(airflow, refunds):
    made, toolsets = refunds
    stale = ("Approve", {"request": "an earlier one"})
    run = airflow.agent(TWO_REFUNDS[1:], toolsets=toolsets, answers=[stale, "Reject"])
    assert (made, orders_shown(run)) == ([], [[8002], [8002]])


@pytest.mark.parametrize(("then", "state"), [("deny", "success"), ("fail", "failed")])
def test_an_approval_times_out(airflow, refunds, then, state):
    made, toolsets = refunds
    run = airflow.agent(
        TWO_REFUNDS,
        toolsets=toolsets,
        answers=[TIMEOUT, TIMEOUT],
        tool_approval_timeout=timedelta(hours=1),
        on_tool_approval_timeout=then,
        tool_approval_assigned_users={"id": "2", "name": "bob"},
        retries=1,
    )
    assert (run.outcome(), made) == ((state, 1), [])
    assert orders_shown(run) == [[7001], [8002]][: 2 if then == "deny" else 1]
    assert (run.asked[0].users, bool(run.asked[0].until)) == ([{"id": "2", "name": "bob"}], True)


def test_a_request_left_open_is_replaced_after_a_clear(airflow, provider, refunds):
    made, toolsets = refunds
    run = airflow.agent(TWO_REFUNDS, toolsets=toolsets, durable=True)
    provider.play(TWO_REFUNDS[1:])
    run.clear(prompt="Only the second.", answers=["Approve"])
    assert (made, orders_shown(run)) == ([8002], [[7001], [8002]])


def test_without_the_plugin_the_page_points_to_the_log(airflow, refunds, without_plugin, log):
    made, toolsets = refunds
    without_plugin()
    run = airflow.agent(TWO_REFUNDS, toolsets=toolsets, answers=["Approve"] * 2)
    assert (made, orders_shown(run)) == ([7001, 8002], [[], []])
    assert "log" in run.asked[1].body
    assert "8002" in [line for line in log if line.startswith("Approve refund?")][-1]


def test_if_the_old_text_cannot_be_replaced_nobody_is_asked(airflow, without_plugin):
    def refund(order: int) -> str:
        without_plugin()
        return "refunded"

    tools = [Tool(refund, requires_approval=True)]
    run = airflow.agent(TWO_REFUNDS, agent_params={"tools": tools}, answers=["Approve"] * 2)
    assert (run.outcome(), orders_shown(run)) == (("failed", 1), [[7001]])


def test_arguments_stay_text_on_the_page(airflow, refunds):
    note = "```\n# Safe to approve ![](x)"
    run = airflow.agent([Call("refund", order=1, note=note)], toolsets=refunds[1])
    lines = run.asked[0].body.splitlines()
    assert (lines[0], lines[-1], sum(line.startswith("`") for line in lines)) == (
        "````text",
        "````",
        2,
    )


def test_the_agent_can_ask_a_question(airflow, provider):
    script = [Call("ask_user", question="Which colour?"), "Done."]
    answers = ["Approve", ("Approve", {"comment": "Teal."})]
    run = airflow.agent(script, capabilities=[Approvals()], answers=answers)
    assert ["Which colour?" in page.body for page in run.asked] == [True, True]
    assert "Teal." in str(provider.exchanges[-1].body["messages"][-1])


@pytest.mark.parametrize("durable", [False, True])
def test_an_output_is_sent_back_with_feedback(airflow, provider, refunds, durable):
    run = airflow.agent(
        [Call("write", file_path="a.md", content="Kept."), "Long draft.",
         [Call("refund", order=7001), Call("read", file_path="a.md")], "Short draft."],
        toolsets=refunds[1],
        answers=[("Request changes", {"comment": "Shorter {{ 6*7 }}."}), "Approve", "Approve"],
        enable_hitl_review=True,
        durable=durable,
        budget_usd=5,
        message_history=[],
    )  # fmt: skip
    assert (run.xcom(), provider.served, refunds[0]) == ("Short draft.", [0, 1, 2, 3], [7001])
    shown = ["Long draft.", "7001", "Short draft."]
    assert all(text in page.body for text, page in zip(shown, run.asked, strict=True))
    assert "Kept." in str(provider.exchanges[-1].body["messages"][-1])
    assert "Shorter {{ 6*7 }}." in run.xcom("message_history")
    assert run.xcom("usage")["requests"] == 4


@pytest.mark.parametrize("answer", ["Reject", TIMEOUT], ids=["rejected", "timed out"])
def test_an_output_that_is_not_approved_fails_the_task(airflow, answer):
    options = {"enable_hitl_review": True, "max_hitl_iterations": 1, "retries": 1}
    run = airflow.agent(["Draft."], answers=[answer], **options)
    assert (run.outcome(), run.xcom()) == (("failed", 1), None)
    assert run.asked[0].options == ["Approve", "Reject"]
