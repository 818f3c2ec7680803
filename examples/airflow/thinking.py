"""A model that thinks first, and a typed answer for the next task."""

from airflow.sdk import dag, task
from pydantic import BaseModel
from pydantic_ai.capabilities import Thinking

from backstay.airflow import AgentOperator


class Diagnosis(BaseModel):
    cause: str
    is_urgent: bool


@dag
def thinking():
    diagnose = AgentOperator(
        task_id="diagnose",
        llm_conn_id="llm",
        prompt="The nightly load took six hours instead of one, after a new index. Why?",
        capabilities=[Thinking(effort="high")],
        output_type=Diagnosis,
        budget_usd=1,
    )

    @task
    def report(diagnosis: Diagnosis) -> str:
        return f"{'Urgent' if diagnosis.is_urgent else 'Noted'}: {diagnosis.cause}"

    report(diagnose.output)


thinking()
