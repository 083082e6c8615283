"""Each hour: check the cluster, label new GPU nodes, and take faulty ones out of use.

It needs the roles jobs, probes and cluster-nodes, and a namespace whose Pod Security level is privileged.
"""

from airflow.sdk import DAG, Param

from airflow_provider_konduktor import GpuLabelOperator, KonduktorCheckOperator, NodeHealthOperator

with DAG(
    "maintenance",
    schedule="@hourly",
    max_active_runs=1,
    params={"kernel_log_file": Param(None, type=["null", "string"], description="Read this, and not dmesg.")},
):
    # The tasks are independent, so a failed check (of the bucket, say) does not leave a faulty node in use.
    KonduktorCheckOperator(task_id="check", require=["may-run-probes", "may-change-nodes"])
    GpuLabelOperator(task_id="label")
    # To also remove taints from nodes that recover, add a GPU stress test and its test_image.
    NodeHealthOperator(task_id="health", kernel_log_file="{{ params.kernel_log_file or '' }}", taint=True)
