"""Defines the DAGs for jobs with several entries of resources. A run's conf has the task file's keys."""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_provider_konduktor import JobSetSensor, KonduktorLaunchOperator, KonduktorServeOperator

WHERE = {"konduktor_conn_id": "proxied", "namespace": "{{ dag_run.conf.namespace }}"}
JOB = {"task_id": "train", "spec": "tasks/entries.yaml", "overrides": "{{ dag_run.conf.others }}", **WHERE}

for name, options in {
    "deferred": {},
    "worker": {"deferrable": False},
    "twice": {"retries": 1, "retry_delay": timedelta(0)},
}.items():
    with DAG(f"entries_{name}"):
        KonduktorLaunchOperator(**JOB | options)

with DAG("entries_detached"):
    job = KonduktorLaunchOperator(wait_for_completion=False, **JOB).output
    JobSetSensor(task_id="sense", name=job["name"], uid=job["uid"], deferrable=True, **WHERE)

with DAG("entries_sensor"):
    JobSetSensor(task_id="sense", name="{{ dag_run.conf.name }}", deferrable=True, log_ranks=[0], **WHERE)

with DAG("entries_server"):
    KonduktorServeOperator(watch_seconds=0, **JOB)
