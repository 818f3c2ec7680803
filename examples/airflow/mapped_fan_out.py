"""An agent for each review. Each has its own run, journal and budget."""

from airflow.sdk import dag, task


@dag
def mapped_fan_out():
    @task
    def reviews() -> list[str]:
        return ["Arrived broken.", "Works well.", "The e-mail began with 'Dear {{ name }}'."]

    @task.backstay(llm_conn_id="llm", durable=True, budget_usd=0.5, retries=2)
    def classify(review: str):
        return f"Answer 'praise' or 'complaint': {review}"

    @task
    def count_complaints(labels) -> int:
        return sum(label == "complaint" for label in labels)

    count_complaints(classify.expand(review=reviews()))


mapped_fan_out()
