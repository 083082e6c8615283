"""Run your own JobSet manifest: a driver that adds up what its workers send."""

from airflow.sdk import DAG

from airflow_provider_konduktor import KonduktorLaunchOperator

with DAG("driver_and_workers", params={"workers": 2}):
    KonduktorLaunchOperator(
        task_id="estimate_pi",
        spec="tasks/driver_and_workers.yaml",
        envs={"WORKERS": "{{ params.workers }}"},
        log_ranks="all",
    )
