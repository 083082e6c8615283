"""Fine-tune a pretrained model with the Hugging Face Trainer, and start each later run from the last model.

It needs a connection with a bucket. The Variable sentiment_checkpoint holds the last run's checkpoint_uri.
"""

from airflow.sdk import DAG, Variable, task

from airflow_provider_konduktor import KonduktorLaunchOperator

with DAG(
    "fine_tune_weekly",
    schedule="@weekly",
    max_active_runs=1,
    default_args={"konduktor_conn_id": "konduktor_bucket"},
):
    train = KonduktorLaunchOperator(task_id="train", spec="tasks/hugging_face.yaml", retries=2)

    @task
    def remember(checkpoint_uri: str) -> None:
        Variable.set("sentiment_checkpoint", checkpoint_uri)

    remember(train.output["checkpoint_uri"])
