"""Your database and the web, in a task whose retries pay for nothing twice."""

from airflow.sdk import DAG
from pydantic_ai.capabilities import WebSearch

from backstay.airflow import AgentOperator, SQLToolset

with DAG("sql_with_web_search"):
    AgentOperator(
        task_id="compare",
        llm_conn_id="llm",
        prompt="Which product sells best, and how does its price compare with the market's?",
        toolsets=[SQLToolset(db_conn_id="shop_eu", allowed_tables=["orders"])],
        capabilities=[WebSearch()],
        durable=True,
        budget_usd=2,
        retries=2,
    )
