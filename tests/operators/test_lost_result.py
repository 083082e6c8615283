"""Tests what becomes of the result when rank 0's finished pod was deleted while nothing watched."""

import json

import pytest
from airflow.sdk import DAG
from airflow.sdk import task as python_task

from airflow_provider_konduktor import JobSetSensor, KonduktorHook, KonduktorLaunchOperator
from airflow_provider_konduktor.exceptions import ResultError
from sandbox.waiting import wait_until
from tests.support.cli import Cli
from tests.support.jobs import task
from tests.support.servers import Store
from tests.support.training import Launch

RESULT = {"loss": 0.5, "token": "***"}
WRITE_RESULT = 'echo "{\\"loss\\": 0.5, \\"token\\": \\"$TOKEN\\"}" > $KONDUKTOR_OUTPUT_DIR/result.json'


@pytest.fixture
def conn_id(kube, s3, connection):
    bucket = {"bucket": s3.url, "storage_conn_id": connection(**s3.connection)}
    return connection(kube_config_path=str(kube.account.kubeconfig), namespace=kube.namespace, **bucket)


def finish_unwatched(kube, conn_id, run=WRITE_RESULT):
    """Return the task instance of a job that has completed, and has no pod left."""
    launch = Launch(conn_id, task(run, secrets={"TOKEN": "a-long-secret-value"}), wait_for_completion=False)
    launch.run()
    wait_until(lambda: kube.get("jobsets")[0].get("status", {}).get("terminalState"), "the job to end")
    kube.request("DELETE", "pods")
    wait_until(lambda: not kube.names("pods"), "the pod to go")
    return launch


@pytest.fixture
def finished(kube, conn_id):
    return finish_unwatched(kube, conn_id)


def wait_in_a_dag_that_takes_the_result(launch):
    launch.ti.try_number += 1
    with DAG("retrain"):
        train = KonduktorLaunchOperator(task_id="serve", **launch.arguments | {"wait_for_completion": True})
        python_task(lambda loss: None, task_id="report")(train.output["result.loss"])
    return train.execute({"ti": launch.ti, "task": train, "task_state_store": launch.store})


def test_the_result_comes_from_the_bucket_with_its_secrets_masked(kube, conn_id, finished):
    [name] = kube.names("jobsets")
    assert KonduktorHook(conn_id).wait(name).result == RESULT
    sensor = JobSetSensor(task_id="sense", name=name, konduktor_conn_id=conn_id)
    context = {"ti": finished.ti, "task": sensor, "task_state_store": Store()}
    assert sensor.poke(context).xcom_value["result"] == RESULT
    finished.arguments["wait_for_completion"] = True
    assert finished.run()["result"] == RESULT
    assert finished.lines("The result was read from the job's outputs instead.")


def test_a_large_result_that_the_log_no_longer_has_comes_from_the_bucket(conn_id, monkeypatch):
    monkeypatch.setattr("airflow_provider_konduktor._core.jobs.watch.result.FRAME_SEARCH_LINES", 5)
    hook = KonduktorHook(conn_id)
    job = hook.launch(task("printf '\"%05000d\"' 0 > $KONDUKTOR_OUTPUT_DIR/result.json"))
    assert hook.wait(job.name, log_ranks=()).result == "0" * 5000


def test_a_job_whose_outputs_hold_no_result_is_known_to_have_written_none(kube, conn_id):
    assert wait_in_a_dag_that_takes_the_result(finish_unwatched(kube, conn_id, "true"))["result"] is None


def test_with_no_bucket_every_try_fails_if_another_task_takes_the_result(kube, connection):
    conn_id = connection(kube_config_path=str(kube.account.kubeconfig), namespace=kube.namespace)
    launch = finish_unwatched(kube, conn_id)
    for _ in range(2):
        with pytest.raises(ResultError, match=r"these tasks need the result: report\. "):
            wait_in_a_dag_that_takes_the_result(launch)
    assert launch.xcoms["failure"]["kind"] == "ResultError"


@pytest.mark.slow
def test_the_commands_show_that_result_too(kube, s3, finished, tmp_path):
    [name] = kube.names("jobsets")
    cli = Cli(tmp_path)
    cli.connect(kube, bucket=s3.url, storage_conn_id="s3")
    cli.env["AIRFLOW_CONN_S3"] = json.dumps(s3.connection)
    assert f"Its result: {json.dumps(RESULT)}" in cli("status", name).out
    assert f"Its result: {json.dumps(RESULT)}" in cli("logs", name, "--follow").err
