"""Each refund waits for a person under Required Actions, and holds no worker meanwhile."""

from datetime import timedelta

from airflow.sdk import DAG
from pydantic_ai import FunctionToolset

from backstay.airflow import AgentOperator

payments = FunctionToolset()


@payments.tool_plain(requires_approval=True)
def refund(order: int, cents: int) -> str:
    """Pay a customer back."""
    return f"Refunded {cents} cents for order {order}."


with DAG("approval"):
    AgentOperator(
        task_id="settle",
        llm_conn_id="llm",
        prompt="Orders 7 and 8 arrived broken. They cost 5 and 9 euros. Refund them one by one.",
        toolsets=[payments],
        durable=True,
        tool_approval_timeout=timedelta(days=2),
        on_tool_approval_timeout="deny",
    )
