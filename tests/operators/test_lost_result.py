"""Tests that the result is found although rank 0's finished pod was deleted while nothing watched."""

import json

import pytest

from airflow_provider_konduktor import JobSetSensor, KonduktorHook
from sandbox.waiting import wait_until
from tests.support.cli import Cli
from tests.support.jobs import task
from tests.support.servers import Store
from tests.support.training import Launch

RESULT = {"loss": 0.5, "token": "***"}


@pytest.fixture
def conn_id(kube, s3, connection):
    bucket = {"bucket": s3.url, "storage_conn_id": connection(**s3.connection)}
    return connection(kube_config_path=str(kube.account.kubeconfig), namespace=kube.namespace, **bucket)


@pytest.fixture
def finished(kube, conn_id):
    """Return the task instance of a job that has completed, and has no pod left."""
    run = 'echo "{\\"loss\\": 0.5, \\"token\\": \\"$TOKEN\\"}" > $KONDUKTOR_OUTPUT_DIR/result.json'
    launch = Launch(conn_id, task(run, secrets={"TOKEN": "a-long-secret-value"}), wait_for_completion=False)
    launch.run()
    wait_until(lambda: kube.get("jobsets")[0].get("status", {}).get("terminalState"), "the job to end")
    kube.request("DELETE", "pods")
    wait_until(lambda: not kube.names("pods"), "the pod to go")
    return launch


def test_the_result_comes_from_the_bucket_with_its_secrets_masked(kube, conn_id, finished):
    [name] = kube.names("jobsets")
    assert KonduktorHook(conn_id).wait(name).result == RESULT
    sensor = JobSetSensor(task_id="sense", name=name, konduktor_conn_id=conn_id)
    context = {"ti": finished.ti, "task": sensor, "task_state_store": Store()}
    assert sensor.poke(context).xcom_value["result"] == RESULT
    finished.arguments["wait_for_completion"] = True
    assert finished.run()["result"] == RESULT
    assert finished.lines("The result was read from the job's outputs instead.")


@pytest.mark.slow
def test_the_commands_show_that_result_too(kube, s3, finished, tmp_path):
    [name] = kube.names("jobsets")
    cli = Cli(tmp_path)
    cli.connect(kube, bucket=s3.url, storage_conn_id="s3")
    cli.env["AIRFLOW_CONN_S3"] = json.dumps(s3.connection)
    assert f"Its result: {json.dumps(RESULT)}" in cli("status", name).out
    assert f"Its result: {json.dumps(RESULT)}" in cli("logs", name, "--follow").err
