"""Signals through the API, and the worker that a console runs."""

from backstay import Store, Waits, Worker, create_deep_agent
from backstay.store import run_info
from backstay.testing import Call, ScriptedModel
from tests.support.console import Console, now
from tests.support.helpers import results, wait_until


def test_a_signal_through_the_api_wakes_the_tenants_run_once(tmp_path):
    store, wait = Store(tmp_path / "runs.db"), Call("wait_for_signal", key="k", timeout_seconds=60)
    model = ScriptedModel([wait, wait, lambda messages: repr(results(messages))])
    worker = Worker(store, [create_deep_agent(model, name="a", capabilities=[Waits()])])
    now(worker.submit("a", "Go.", run_id="r"))

    def send(payload, **options):
        body = {"key": "k", "payload": payload}
        return console.client(**options).post("/api/signals", json=body, headers=once)

    with Console(store, worker=worker) as console:
        once = {"Idempotency-Key": "1"}
        wait_until(lambda: store.read_sync(run_info.get, "r").waits)
        assert send(0, read_only=True).status_code == 403
        assert send(0, tenant="acme").json() == {"runs": []}
        assert [send(1).json()["runs"], send(1).json()["runs"]] == [["r"], []]
        send(2)
        wait_until(lambda: store.read_sync(run_info.get, "r").status == "done")
    assert store.read_sync(run_info.get, "r").output == "[1, 2]"
