"""Train a small model on two nodes, and hand its accuracy to the next task."""

from airflow.sdk import DAG, task

from airflow_provider_konduktor import KonduktorLaunchOperator

with DAG("train_digits", params={"epochs": 20}):
    train = KonduktorLaunchOperator(
        task_id="train",
        spec="tasks/train_digits.yaml",
        envs={"EPOCHS": "{{ params.epochs }}"},
        log_ranks="all",
    )

    @task
    def report(accuracy: float) -> None:
        print(f"The model reads {accuracy:.1%} of the held-out digits correctly.")

    report(train.output["result.accuracy"])
