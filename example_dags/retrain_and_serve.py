"""Retrain each week, serve the new model only if it beats the current one, and send it a request.

It needs the connection konduktor_bucket, with a bucket and a storage_conn_id. `make up` makes one.
"""

from airflow.sdk import DAG

from airflow_provider_konduktor import KonduktorLaunchOperator, KonduktorServeOperator

ASK = """
run: busybox wget -qO- "$ENDPOINT/predict?x=-0.5&y=0.5" | tee "$KONDUKTOR_OUTPUT_DIR/result.json"
resources: {image_id: "busybox:1.37"}
"""

with DAG(
    "retrain_and_serve",
    schedule="@weekly",
    params={"samples": 2000},
    default_args={"konduktor_conn_id": "konduktor_bucket", "retries": 1},
):
    train = KonduktorLaunchOperator(task_id="train", spec="tasks/train_line.yaml")
    serve = KonduktorServeOperator(
        task_id="serve",
        spec="tasks/serve_line.yaml",
        envs={"MODEL": train.output["output_uri"]},
        metadata={"accuracy": train.output["result.accuracy"], "run": "{{ run_id }}"},
        only_if_better={"accuracy": "higher"},
    )
    KonduktorLaunchOperator(
        task_id="ask", spec=ASK, envs={"ENDPOINT": serve.output["endpoint"]}, deferrable=False
    )
