"""One Dag for several databases: the run's parameters choose the connection."""

from airflow.sdk import DAG, Param
from pydantic_ai.capabilities import PrefixTools, Toolset

from backstay.airflow import AgentOperator, SQLToolset

shop = SQLToolset(db_conn_id="shop_{{ params.region }}", allowed_tables=["orders"])

with DAG("templated_toolset", params={"region": Param("eu", enum=["eu", "us"])}):
    AgentOperator(
        task_id="summarise",
        llm_conn_id="llm",
        prompt="Summarise the orders of region {{ params.region }}.",
        capabilities=[PrefixTools(Toolset(shop), prefix="shop")],
    )
