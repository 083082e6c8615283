"""Defines DAGs that deploy servers through the proxy.

A run's conf gives the namespace, the version and the command.
"""

from datetime import timedelta

from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import DAG, Asset, task

from airflow_provider_konduktor import (
    DeploymentSensor,
    KonduktorPromoteOperator,
    KonduktorRollbackOperator,
    KonduktorServeDeleteOperator,
    KonduktorServeOperator,
)

WHERE = {"konduktor_conn_id": "proxied", "namespace": "{{ dag_run.conf.namespace }}"}
SERVER = {
    "task_id": "serve",
    "spec": "tasks/server.yaml",
    "metadata": {"version": "{{ dag_run.conf.version }}"},
    # The tests deploy a first version themselves, under another DAG's id.
    "take_over": True,
    "watch_seconds": 0,
    **WHERE,
}

for mode, deferrable in (("deferred", True), ("worker", False)):
    with DAG(f"serve_{mode}"):
        KonduktorServeOperator(
            deferrable=deferrable, retries=1, retry_delay=timedelta(0), outlets=[Asset("served")], **SERVER
        )

with DAG("serve_briefly"):
    KonduktorServeOperator(execution_timeout=timedelta(seconds=30), **SERVER)

with DAG("serve_for_a_while"):

    @task
    def use():
        raise RuntimeError("The teardown must run all the same.")

    serve = KonduktorServeOperator(wait_for_completion=False, **SERVER)
    sense = DeploymentSensor(
        task_id="sense", name=serve.output["name"], deferrable=True, outlets=[Asset("served")], **WHERE
    )
    delete = KonduktorServeDeleteOperator(task_id="delete", name="web", **WHERE)
    serve >> sense >> use() >> delete.as_teardown(setups=serve)

with DAG("release"):
    canary = KonduktorServeOperator(canary=50, **SERVER)
    approve = ApprovalOperator(task_id="approve", subject="Promote it?")
    promote = KonduktorPromoteOperator(task_id="promote", name="web", watch_seconds=600, **WHERE)
    abort = KonduktorRollbackOperator(task_id="abort", name="web", **WHERE)
    canary >> approve >> promote >> abort.as_teardown()

with DAG("go_back"):
    KonduktorRollbackOperator(task_id="rollback", name="web", **WHERE)
