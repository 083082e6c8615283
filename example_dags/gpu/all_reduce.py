"""Measure NCCL's all-reduce across nodes of eight H100s.

The Kubernetes API server accepts this DAG's objects, but the DAG has not been run on such nodes.
"""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_provider_konduktor import KonduktorLaunchOperator

with DAG("gpu_all_reduce", params={"nodes": 2}):
    KonduktorLaunchOperator(
        task_id="all_reduce", spec="tasks/all_reduce.yaml", queue_timeout=timedelta(hours=1), retries=1
    )
