"""These DAGs run this provider's operator, on a worker and deferred.

Each side of a comparison has its own file, so that no task pays for the other side's imports.
"""

from airflow.sdk import DAG

from airflow_provider_konduktor import KonduktorLaunchOperator

SPEC = {"run": "{{ dag_run.conf.run | shell_code }}", "resources": {"image_id": "busybox:1.37"}}

for mode, deferrable in (("worker", False), ("deferred", True)):
    with DAG(f"ours_{mode}"):
        KonduktorLaunchOperator(
            task_id="train", spec=SPEC, namespace="{{ dag_run.conf.namespace }}", deferrable=deferrable
        )
