"""Defines the DAGs for tests that inject faults. They reach the cluster through the proxy."""

from datetime import timedelta

from airflow.sdk import DAG, ExceptionRetryPolicy, RetryAction, RetryRule

from airflow_provider_konduktor import (
    ClusterError,
    JobFailed,
    JobSetDeleteOperator,
    JobSetResumeOperator,
    JobSetSensor,
    JobSetSuspendOperator,
    KonduktorCleanupOperator,
    KonduktorLaunchOperator,
)

WHERE = {"konduktor_conn_id": "proxied", "namespace": "{{ dag_run.conf.namespace }}"}
JOB = {"task_id": "train", "spec": "tasks/breakable.yaml", "retry_delay": timedelta(0), **WHERE}


def never_retry(error):
    return ExceptionRetryPolicy([RetryRule(exception=error, action=RetryAction.FAIL)])


KINDS = {
    "once": {},
    # Tests pause this DAG, so that Airflow does not give its task to a worker.
    "pausable": {},
    "twice": {"retries": 1},
    "limited": {"retries": 1, "retry_delay": timedelta(days=1), "execution_timeout": timedelta(seconds=45)},
    "no_retry_on_cluster_error": {"retries": 1, "retry_policy": never_retry(ClusterError)},
    "queued": {"queue_timeout": 15},
    "prompt": {"startup_timeout": 30, "queue_timeout": 30},
    "soaked": {"spec": "tasks/soaked.yaml", "retries": 100, "retry_policy": never_retry(JobFailed)},
}

for mode, deferrable in (("deferred", True), ("worker", False)):
    for kind, options in KINDS.items():
        with DAG(f"{kind}_{mode}"):
            KonduktorLaunchOperator(deferrable=deferrable, **JOB | options)

    with DAG(f"watch_{mode}"):
        JobSetSensor(task_id="sense", name="theirs", deferrable=deferrable, **WHERE)

with DAG("within_a_day"):
    KonduktorLaunchOperator(execution_timeout=timedelta(days=1), **JOB)

with DAG("detached"):
    KonduktorLaunchOperator(wait_for_completion=False, **JOB)

with DAG("mapped_once"):
    KonduktorLaunchOperator.partial(**JOB).expand(envs=[{}, {}])

for name, dry_run in (("cleanup", False), ("cleanup_dry", True)):
    with DAG(name):
        KonduktorCleanupOperator(task_id="cleanup", dry_run=dry_run, **WHERE)

for verb, operator in {
    "suspend": JobSetSuspendOperator,
    "resume": JobSetResumeOperator,
    "delete": JobSetDeleteOperator,
}.items():
    with DAG(verb):
        operator(task_id=verb, name="{{ dag_run.conf.name }}", **WHERE)
