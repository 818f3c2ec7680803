"""A ticket that fails the guard never reaches the model, and the task is not retried."""

from airflow.sdk import dag, task

from backstay.guards import InputGuard


def is_about_orders(prompt: str) -> bool:
    return "payroll" not in prompt.lower()


@dag(params={"ticket": "Where is order 7?"})
def input_guard():
    @task.backstay(llm_conn_id="llm", capabilities=[InputGuard(is_about_orders)], retries=2)
    def reply(params=None):
        return f"Draft a reply to this ticket: {params['ticket']}"

    reply()


input_guard()
