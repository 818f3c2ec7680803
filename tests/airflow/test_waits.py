"""Deferred tasks: answers from outside Airflow, sleeps and signals."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from airflow.sdk.api.datamodels._generated import HITLDetailResponse
from pydantic_ai import Tool
from pydantic_ai.exceptions import CallDeferred

from backstay import Decision, Store, Waits, Worker, create_deep_agent
from backstay.airflow import deferral
from backstay.core import limits
from backstay.store import requests, signals
from backstay.testing import Call, ScriptedModel
from tests.airflow import local
from tests.airflow.local import TIMEOUT

REFUND = [Call("refund", order=7001), "Done."]
HOUR = timedelta(hours=1)


@pytest.fixture
def store(airflow, postgres_server, monkeypatch):
    monkeypatch.setattr(limits, "TRIGGER_POLL_SECONDS", 0.05)
    url = postgres_server.new_database()
    airflow.connect_postgres("store", url)
    store = Store(url)
    yield store
    store.close()


@pytest.fixture
def refunds():
    made = []

    def refund(order: int) -> str:
        made.append(order)
        return "refunded"

    params = {"tools": [Tool(refund, requires_approval=True)], "name": "clerk"}
    return made, {"agent_params": params, "store_conn_id": "store"}


def approve(store):
    [request] = store.read_sync(requests.pending)
    store.write_sync(requests.decide, request.id, Decision("approved", "bob"))


def last_result(provider):
    return str(provider.exchanges[-1].body["messages"][-1])


def test_an_answer_in_the_store_wakes_the_task_and_no_worker_takes_its_run(
    airflow, provider, store, refunds
):
    made, task = refunds
    model = ScriptedModel(["A worker's."])

    async def work_beside_it():
        async with Worker(store, [create_deep_agent(model, name="clerk")]) as worker:
            [run] = await store.runs()
            with pytest.raises(ValueError, match="No worker can drive"):
                await store.resume(run.id)
            await worker.wait(await worker.submit("clerk", "Due after the task's run."))
            assert (await store.run(run.id)).attempts == 1

    def answer():
        approve(store)
        asyncio.run(work_beside_it())

    script = [REFUND[0], Call("sleep", seconds=0.3), Call("refund", order=8002), "Done."]
    answers = [answer, lambda: None, "Reject"]
    run = airflow.agent(script, **task, capabilities=[Waits()], answers=answers)
    assert (run.outcome(), made, provider.served) == (("success", 1), [7001], [0, 1, 2, 3])
    assert "7001" in run.asked[0].body
    assert "8002" in run.asked[-1].body
    assert (len(model.played), run.state()) == (1, {})


@pytest.mark.parametrize("is_answered", [False, True])
def test_with_no_triggerer_the_timeout_counts_unless_the_store_has_an_answer(
    airflow, store, refunds, is_answered, monkeypatch
):
    made, task = refunds
    if is_answered:
        time_out = local._time_out
        monkeypatch.setattr(local, "_time_out", lambda *it: (approve(store), time_out(*it)))
    limit = timedelta(seconds=1)
    run = airflow.agent(REFUND, **task, answers=[TIMEOUT], tool_approval_timeout=limit, retries=1)
    assert run.outcome() == ("success" if is_answered else "failed", 1)
    assert made == [7001] * is_answered


def test_the_trigger_finds_an_answer_that_came_before_the_task_was_deferred(
    airflow, store, refunds, monkeypatch
):
    def answered_early():
        page = HITLDetailResponse(
            response_received=True,
            responded_by_user={"id": "1", "name": "alice"},
            responded_at=datetime.now(UTC),
            chosen_options=["Approve"],
        )
        # Airflow's runner for tests does not serve this call, as its triggerer does.
        monkeypatch.setattr(deferral, "get_hitl_detail_content_detail", lambda ti_id: page)

    made, task = refunds
    run = airflow.agent(REFUND, **task, answers=[answered_early], tool_approval_timeout=HOUR)
    [request] = store.read_sync(requests.of_run, run.xcom("run_id"))
    assert (made, request.decision.by) == ([7001], "alice")


def test_a_stop_in_the_console_fails_the_task_and_a_clear_resumes_it(
    airflow, provider, store, refunds
):
    def stop():
        [request] = store.read_sync(requests.pending)
        store.write_sync(requests.stop_waiting, request.root_id, by="bob")

    run = airflow.agent(REFUND, **refunds[1], answers=[stop], retries=1)
    assert (run.outcome(), provider.served) == (("failed", 1), [0])
    run.clear()
    assert (run.outcome()[0], provider.served, refunds[0]) == ("success", [0, 1], [])


def test_a_signal_wakes_a_task_on_a_shared_store(airflow, provider, store, log):
    def send():
        store.write_sync(signals.send, "payment-7", {"paid": 12.5}, by="shop")

    script = [Call("wait_for_signal", key="payment-7", timeout_seconds=3600), "Done."]
    run = airflow.agent(script, capabilities=[Waits()], store_conn_id="store", answers=[send])
    assert (run.outcome(), provider.served, run.asked) == (("success", 1), [0, 1], [])
    assert "12.5" in last_result(provider)
    assert any("waits for the signal 'payment-7'" in line for line in log)


@pytest.mark.parametrize(("durable", "waking"), [(False, TIMEOUT), (True, lambda: None)])
def test_a_task_sleeps_in_the_task_state_store(airflow, provider, durable, waking):
    script = [Call("sleep", seconds=1), "Done."]
    run = airflow.agent(script, capabilities=[Waits()], durable=durable, answers=[waking])
    assert (run.outcome(), provider.served, run.state()) == (("success", 1), [0, 1], {})
    assert "It is now" in last_result(provider)


def test_a_wait_that_no_signal_could_end_fails_the_task(airflow):
    def export() -> str:
        raise CallDeferred

    errors = []
    run = airflow.agent(
        [Call("export")],
        agent_params={"tools": [export]},
        durable=True,
        retries=1,
        on_failure_callback=lambda context: errors.append(str(context["exception"])),
    )
    assert run.outcome() == ("failed", 1)
    assert "Give the task a store_conn_id" in errors[0]
