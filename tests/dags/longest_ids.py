"""Defines a DAG and a task with the longest ids that a worker can run.

Each id names a folder of logs, and a folder's name can have at most 255 bytes.
"""

from airflow.sdk import DAG

from airflow_provider_konduktor import KonduktorLaunchOperator

with DAG("9" + "D." * 120):
    KonduktorLaunchOperator(
        task_id="_" + "Té." * 60 + "-" * 4,
        spec={"run": "env | grep ^AIRFLOW_CTX_", "num_nodes": 2, "resources": {"image_id": "busybox:1.37"}},
        namespace="{{ dag_run.conf.namespace }}",
        on_finish_action="keep",
    )
