"""Runs example_dags/release under a real scheduler, with vLLM and a real language model."""

import json
import subprocess

import pytest

from sandbox import airflow_home, images, models
from sandbox.buckets import Buckets
from sandbox.layout import PROJECT
from tests.support.airflow_server import running_airflow
from tests.support.buckets import S3Prefix
from tests.support.load import backends, steady_load

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3000)]
IMAGES = (images.VLLM, "busybox:1.37-musl", "python:3.12-slim", "rclone/rclone:1.73.3")
QUESTION = {"model": "chat", "prompt": "The word of the week is", "max_tokens": 1, "temperature": 0}


def ask(client):
    return (
        client.post("/v1/completions", json=QUESTION).raise_for_status().json()["choices"][0]["text"].strip()
    )


def wait_for_approval(run):
    """Wait until the run asks for approval, and return a function that gives it."""
    task = run.task("approve")
    task.wait_for("awaiting_input", "deferred", seconds=1200, every=2)
    return lambda: task.answer("Approve")


def test_a_retrained_model_is_judged_approved_promoted_and_rolled_back_with_no_failed_request(
    cluster, kube, tmp_path
):
    cluster.add("s3")
    s3 = S3Prefix(Buckets.of(cluster.layout))
    for file in models.chat().glob("[!.]*"):
        s3.put(f"base/{file.name}", file.read_bytes())
    where = {"kube_config_path": str(kube.account.kubeconfig), "namespace": kube.namespace}
    settings = airflow_home.with_a_bucket(s3.buckets, where)
    dags = PROJECT / "example_dags/release"
    with running_airflow(tmp_path, kube.account.kubeconfig, dags=dags, settings=settings) as airflow:

        def start(word):
            run = airflow.start("release_a_model", kube, word=word, base_model=f"{s3.url}/base")
            for task_id in ("train", "canary", "judge"):
                assert (task := run.task(task_id)).wait(seconds=1200, every=2) == "success", task.log()
            assert f"[rank 0] The model answers: {word}" in " ".join(run.task("judge").log())
            return run

        def command(*words):
            program = [
                airflow_home.BIN / "airflow",
                "konduktor",
                "serve",
                *words,
                "--conn-id=konduktor_bucket",
            ]
            return json.loads(subprocess.check_output([*program, "-ojson"], env=airflow.environment))

        first = start("apple")
        assert first.task("canary").xcoms()["canary"] is None
        wait_for_approval(first)()
        assert first.wait() == "success"
        with steady_load(cluster, "chat.models.test", ask, pause=1, clients=1) as load:
            second = start("lemon")
            confirm = wait_for_approval(second)
            assert backends(kube) == {"chat": 90, "chat-canary": 10}
            assert load.next(20) == {"apple": 18, "lemon": 2}
            confirm()
            assert second.task("promote").wait(seconds=1200, every=2) == "success"
            assert second.wait() == "success"
            assert second.task("promote").xcoms()["endpoint"] == "https://chat.models.test"
            load.wait_for_only("lemon", count=10)
            runs = [each["run_id"] for each in command("history", "chat")]
            assert runs == [second.run_id, first.run_id]
            command("rollback", "chat")
            load.wait_for_only("apple", count=10)
    assert kube.names("deployments") == ["chat"]
