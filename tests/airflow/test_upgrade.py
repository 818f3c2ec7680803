"""Tasks that the previous release left unfinished go on under this one.

tests/fixtures/airflow-format-2.json.gz has what its `AgentOperator` had stored for `SCRIPT`: in
the middle of the second `pay`, and at the pause for `refund`.
"""

import gzip
import json

import pytest
from pydantic_ai import Tool

from backstay.airflow import AgentOperator
from backstay.testing import Call
from tests.airflow.local import new_dag
from tests.support.helpers import ROOT
from tests.support.provider import Exchange

SCRIPT = [
    Call("write", file_path="note.txt", content="Kept."),
    Call("pay", invoice=1),
    Call("pay", invoice=2),
    Call("refund", order=7001),
    Call("read", file_path="note.txt"),
    "Done.",
]
LEFT = json.loads(gzip.decompress((ROOT / "tests/fixtures/airflow-format-2.json.gz").read_bytes()))


def go_on(airflow, left, **options):
    calls = []

    def pay(invoice: int) -> str:
        calls.append(invoice)
        return "paid"

    def refund(order: int) -> str:
        calls.append(order)
        return "refunded"

    class Upgraded(AgentOperator):
        def execute(self, context):
            for key, value in left["state"].items():
                context["task_state_store"].set(key, value)
            if "asked" not in left:
                return super().execute(context)
            form = {"request": left["state"]["backstay/request"]["params"]["request"]["value"]}
            event = {"chosen_options": ["Approve"], "params_input": form}
            return self.execute_complete(context, event, **left["asked"])

    tools = {"tools": [pay, Tool(refund, requires_approval=True)]}
    with new_dag() as dag:
        Upgraded(task_id="agent", prompt="Go.", llm_conn_id="llm", agent_params=tools, **options)
    airflow.provider.play(SCRIPT)
    earlier = range(4 if "asked" in left else 3)  # the requests that the old release had made
    airflow.provider.exchanges += [Exchange({}, 0, turn=turn) for turn in earlier]
    run = airflow.run(dag, answers=["Approve"] * ("asked" not in left))
    assert (run.outcome(), calls, run.state()) == (("success", 1), [7001], {})
    assert run.xcom("run_id") == left["state"]["backstay/run"]["run_id"]
    sent = json.dumps(airflow.provider.exchanges[-1].body["messages"])
    assert sent.count("Kept.") == 2  # the file in memory is back
    assert ("outcome is unknown" in sent) == ("asked" not in left)
    assert airflow.provider.served == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("name", ["killed", "paused", "paused without durable"])
def test_a_task_goes_on_after_an_upgrade(airflow, name):
    go_on(airflow, LEFT[name], durable="without" not in name, budget_usd=5)
