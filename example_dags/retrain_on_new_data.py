"""Retrain whenever an ingest job completes, whoever launched it.

Unpause retrain_on_new_data. Its watcher starts when Airflow next parses this file, within a minute or so.
Then run ingest, which simulates another team's job.
"""

from airflow.sdk import DAG, Asset, AssetWatcher, get_current_context, task

from airflow_provider_konduktor import JobSetFinishedTrigger, KonduktorLaunchOperator, finished_jobs

ingested = JobSetFinishedTrigger(label_selector="dataset=points", states=["Completed"])
points = Asset("points", watchers=[AssetWatcher(name="ingest", trigger=ingested)])
model = Asset("line-model")

with DAG("retrain_on_new_data", schedule=points, max_active_runs=1, params={"samples": 2000}):

    @task
    def new_data() -> list[dict]:
        return [{"SAMPLES": job["result"]["rows"]} for job in finished_jobs(get_current_context())]

    # Each model's result and output_uri go into an event of its asset, for downstream DAGs to read.
    KonduktorLaunchOperator.partial(task_id="train", spec="tasks/train_line.yaml", outlets=[model]).expand(
        envs=new_data()
    )

INGEST = """
resources:
  image_id: busybox:1.37
  labels: {dataset: points}
run: |
  echo '{"rows": 500}' > "$KONDUKTOR_OUTPUT_DIR/result.json"
"""

with DAG("ingest"):
    KonduktorLaunchOperator(task_id="ingest", spec=INGEST, wait_for_completion=False)
