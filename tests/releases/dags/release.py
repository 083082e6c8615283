"""Defines the DAGs of the release soak. A run's conf gives the namespace, the version and the verdict."""

from datetime import timedelta

from airflow.sdk import DAG, task
from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_konduktor import (
    KonduktorPromoteOperator,
    KonduktorRollbackOperator,
    KonduktorServeOperator,
)

SPEC = """
name: web
resources: {image_id: "busybox:1.37"}
envs: {VERSION: "{{ dag_run.conf.version }}"}
serving:
  route: {gateway: gateway/public, hostnames: "{{ dag_run.conf.namespace }}.models.test"}
run: mkdir -p /tmp/www; echo "$VERSION" >/tmp/www/index.html; exec busybox httpd -f -p 8000 -h /tmp/www
"""
DEFAULTS = {
    "konduktor_conn_id": "proxied",
    "namespace": "{{ dag_run.conf.namespace }}",
    "retries": 3,
    "retry_delay": timedelta(0),
}

with DAG("retrain", default_args=DEFAULTS):

    @task
    def judge(dag_run):
        if not dag_run.conf["is_good"]:
            raise AirflowFailException("The canary is worse.")

    metadata = {"version": "{{ dag_run.conf.version }}"}
    canary = KonduktorServeOperator(
        task_id="canary", spec=SPEC, metadata=metadata, canary=20, watch_seconds=10
    )
    promote = KonduktorPromoteOperator(task_id="promote", name="web", watch_seconds=10)
    canary >> judge() >> promote >> KonduktorRollbackOperator(task_id="abort", name="web").as_teardown()

with DAG("go_back", default_args=DEFAULTS):
    KonduktorRollbackOperator(task_id="rollback", name="web")
