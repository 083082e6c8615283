"""This DAG's task never runs on a worker: the benchmarks defer it by writing to the database."""

from airflow.sdk import DAG, BaseOperator

with DAG("rows", is_paused_upon_creation=True):
    BaseOperator(task_id="train")
