"""The Dags of test_cluster.py. Tries are separate processes, so tools note calls in a file."""

import os
import time
from pathlib import Path
from urllib.parse import quote

from airflow.sdk import DAG, BaseHook
from pydantic_ai import Tool

from backstay.airflow import AgentOperator


def pay(invoice: int) -> str:
    with open(Path(os.environ["AIRFLOW_HOME"], "payments"), "a") as file:
        print(invoice, os.getpid(), file=file)
    if invoice == 3:
        time.sleep(600)
    return "paid"


def refund(order: int) -> str:
    address = f"https://crm/?key={quote(BaseHook.get_connection('crm').password, safe='')}"
    print("Calling", address)
    return f"Refunded through {address}"


with DAG("killed"):
    AgentOperator(
        task_id="agent",
        llm_conn_id="llm",
        prompt="Pay the invoices.",
        agent_params={"tools": [pay]},
        durable=True,
        budget_usd=5,
        retries=1,
        retry_delay=0,
    )

with DAG("approved"):
    AgentOperator(
        task_id="agent",
        llm_conn_id="llm",
        prompt="Refund the orders.",
        agent_params={"tools": [Tool(refund, requires_approval=True)]},
        store_conn_id="store",
    )
