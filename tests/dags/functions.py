"""Defines a DAG whose tasks use @task.konduktor."""

from airflow.sdk import DAG, task

PYTHON = {"resources": {"image_id": "python:3.12-slim"}}
# These are passed as default_args, which a mapped task must also receive.
WHERE = {"namespace": "{{ dag_run.conf.namespace }}", "deferrable": False}

with DAG("functions", default_args=WHERE):

    @task
    def texts():
        return [{"text": "{{ 6 * 7 }}"}]

    @task.konduktor(spec=PYTHON)
    def echo(text, written):
        return [text, written]

    @task.konduktor(spec=PYTHON, overrides={"num_nodes": 2}, log_ranks="all", deferrable=True)
    def gather(echoes, run_id) -> dict:
        import importlib.util
        import os

        print("called on", os.environ["RANK"])
        return {
            "echoes": echoes,
            "rank": os.environ["RANK"],
            "run": run_id,
            "airflow": importlib.util.find_spec("airflow"),
        }

    gather(echo.partial(written="{{ 6 * 7 }}").expand_kwargs(texts()))

    @task.konduktor(spec=PYTHON)
    def unsendable():
        return {"model": object()}

    @task.konduktor(
        spec={"resources": {"image_id": "pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime"}}, torchrun=True
    )
    def divide(by):
        return 1 / by

    unsendable.override(retries=1)()
    divide(0)
