"""Train with Lightning on two nodes, and resume after any fault. It needs a connection with a bucket."""

from airflow.sdk import DAG

from airflow_provider_konduktor import KonduktorLaunchOperator

with DAG("resume_lightning", default_args={"konduktor_conn_id": "konduktor_bucket"}):
    KonduktorLaunchOperator(task_id="train", spec="tasks/lightning.yaml", retries=2)
