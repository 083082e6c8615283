"""Train on data in a bucket, survive evictions through checkpoints, and hand the model to the next task.

It needs the connection konduktor_bucket, with a bucket and a storage_conn_id. `make up` makes one.
"""

import csv
import random
import tempfile
from pathlib import Path

from airflow.sdk import DAG, task

from airflow_provider_konduktor import KonduktorLaunchOperator

PARAMS = {"data": "s3://sandbox/points", "storage_conn_id": "sandbox_s3", "epochs": 20, "pause": 2}

with DAG("train_from_a_bucket", params=PARAMS, default_args={"konduktor_conn_id": "konduktor_bucket"}):

    @task
    def prepare(params: dict) -> str:
        """Upload random points in a square, each labelled 1 if it lies above a line."""
        from airflow_provider_konduktor import KonduktorStorageHook

        draw = random.Random(0).uniform
        with tempfile.TemporaryDirectory() as folder:
            for name, count in (("train.csv", 2000), ("test.csv", 500)):
                points = [(draw(-1, 1), draw(-1, 1)) for _ in range(count)]
                with Path(folder, name).open("w") as file:
                    csv.writer(file).writerows((x, y, int(y > 2 * x + 0.3)) for x, y in points)
            return KonduktorStorageHook(params["storage_conn_id"]).upload(folder, params["data"])

    data = prepare()
    train = KonduktorLaunchOperator(
        task_id="train", spec="tasks/train_points.yaml", envs={"DATA": data}, retries=2
    )
    KonduktorLaunchOperator(
        task_id="evaluate",
        spec="tasks/evaluate_points.yaml",
        envs={"DATA": data, "MODEL": train.output["output_uri"]},
        deferrable=False,
        retries=1,
    )
