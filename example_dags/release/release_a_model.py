"""Fine-tune a language model, try it on a tenth of the requests, and promote it once a person approves.

It needs the connection konduktor_bucket, a Gateway, and the files of HuggingFaceTB/SmolLM2-135M-Instruct in
the bucket at `base_model`. It runs on CPUs. The first run has no stable version to compare with, and deploys.
"""

from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import DAG

from airflow_provider_konduktor import (
    KonduktorLaunchOperator,
    KonduktorPromoteOperator,
    KonduktorRollbackOperator,
    KonduktorServeOperator,
)

with DAG(
    "release_a_model",
    params={
        "word": "apple",
        "base_model": "s3://sandbox/models/SmolLM2-135M-Instruct",
        "gateway": "gateway/public",
        "hostname": "chat.models.test",
    },
    # A new run would replace the canary that is waiting for approval.
    max_active_runs=1,
    default_args={"konduktor_conn_id": "konduktor_bucket", "retries": 1},
):
    train = KonduktorLaunchOperator(task_id="train", spec="tasks/train.yaml")
    canary = KonduktorServeOperator(
        task_id="canary",
        spec="tasks/serve.yaml",
        envs={"MODEL": train.output["output_uri"]},
        metadata={"loss": train.output["result.loss"], "model": train.output["output_uri"]},
        canary=10,
    )
    judge = KonduktorLaunchOperator(
        task_id="judge", spec="tasks/judge.yaml", envs={"ENDPOINT": canary.output["endpoint"]}
    )
    approve = ApprovalOperator(task_id="approve", subject="Promote the new model to all requests?")
    promote = KonduktorPromoteOperator(task_id="promote", name="chat")
    abort = KonduktorRollbackOperator(task_id="abort", name="chat")
    judge >> approve >> promote >> abort.as_teardown()
