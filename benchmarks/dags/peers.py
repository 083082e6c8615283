"""These DAGs run the Kubernetes provider's operators with their defaults, as baselines."""

from airflow.providers.cncf.kubernetes.operators.job import KubernetesJobOperator
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.sdk import DAG

COMMON = {
    "task_id": "train",
    "name": "peer",
    "namespace": "{{ dag_run.conf.namespace }}",
    "image": "busybox:1.37",
    "cmds": ["sh", "-c", "{{ dag_run.conf.run }}"],
}

for mode, deferrable in (("worker", False), ("deferred", True)):
    with DAG(f"job_{mode}"):
        # By default the operator lists pods three times with no pause, and may fail before the pod exists.
        KubernetesJobOperator(
            wait_until_job_complete=True, discover_pods_retry_number=100, deferrable=deferrable, **COMMON
        )
    with DAG(f"pod_{mode}"):
        KubernetesPodOperator(deferrable=deferrable, **COMMON)
