"""Start a job, do other work while it runs, and then wait for it."""

from airflow.sdk import DAG, task

from airflow_provider_konduktor import JobSetDeleteOperator, JobSetSensor, KonduktorLaunchOperator

with DAG("launch_then_sense", params={"samples": 2000}):
    launch = KonduktorLaunchOperator(
        task_id="launch", spec="tasks/train_line.yaml", wait_for_completion=False
    )
    job = {key: launch.output[key] for key in ("name", "namespace", "uid")}

    @task
    def announce(name: str) -> None:
        print(f"{name} has been submitted.")

    wait = JobSetSensor(task_id="wait", log_ranks=[0], deferrable=True, **job)
    # A sensor never stops a job, so a separate task deletes it. As a teardown, that task runs whether the
    # sensor succeeds or fails, and a failed sensor still fails the DAG run.
    delete = JobSetDeleteOperator(task_id="delete", **job).as_teardown(setups=launch)
    announce(job["name"]) >> wait >> delete
