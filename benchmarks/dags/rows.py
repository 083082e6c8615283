"""Tasks that never get a worker. The benchmarks defer them in the database."""

from airflow.sdk import DAG, BaseOperator

with DAG("rows", is_paused_upon_creation=True):
    BaseOperator(task_id="train")
