"""Defines DAGs that report their jobs' cost, and one that finished JobSets start once it is unpaused."""

from airflow.sdk import DAG, Asset, AssetWatcher, get_current_context, task

from airflow_provider_konduktor import JobSetFinishedTrigger, KonduktorLaunchOperator, finished_jobs

ended = Asset("ended", watchers=[AssetWatcher("any", JobSetFinishedTrigger(konduktor_conn_id="watched"))])

with DAG("watching", schedule=ended, max_active_runs=1, is_paused_upon_creation=True):

    @task(pool="watching")
    def names():
        return [job["name"] for job in finished_jobs(get_current_context())]

    names()

for name in ("completes", "fails", "is_ended", "is_ended_on_a_worker"):
    with DAG(f"metered_{name}"):
        KonduktorLaunchOperator(
            task_id="train",
            spec="tasks/from_conf.yaml",
            namespace="{{ dag_run.conf.namespace }}",
            overrides={"resources": {"cpus": "10m+", "memory": "1Mi+"}},
            deferrable=name in ("completes", "is_ended"),
            outlets=[Asset(f"model-that-{name}")],
        )
