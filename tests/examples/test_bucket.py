"""Tests example_dags/train_from_a_bucket.py, with an eviction while a checkpoint is half written."""

import json
import re
import subprocess

import pytest

from sandbox import airflow_home
from sandbox.layout import PROJECT
from sandbox.waiting import wait_until
from tests.support.jobs import Pods, pod_config

pytestmark = pytest.mark.slow

# This replaces the trainer's time.sleep, so that nothing depends on the machine's speed. The first attempt
# waits after its first checkpoint, and then hangs while it writes another.
PAUSE = """
import os, time

def pause(_, calls=[], sleep=time.sleep):
    calls.append(1)
    if (os.environ["RESTART_ATTEMPT"], len(calls)) == ("0", 8):
        while not os.path.exists("/konduktor/output/go"):
            sleep(0.25)
        with open("/konduktor/checkpoint/state.json", "w") as file:
            print('{"epoch": 10', file=file, flush=True)
            print("half written", flush=True)
            sleep(600)

time.sleep = pause
"""
POD = {
    "volumes": [{"name": "pause", "configMap": {"name": "pause"}}],
    "containers": [
        {
            "env": [{"name": "PYTHONPATH", "value": "/pause"}],
            "volumeMounts": [{"name": "pause", "mountPath": "/pause"}],
        }
    ],
    "terminationGracePeriodSeconds": 30,
}


def test_it_resumes_from_its_last_complete_checkpoint_and_passes_its_model_downstream(kube, s3, tmp_path):
    kube("create", "configmap", "pause", f"--from-literal=sitecustomize.py={PAUSE}")
    cluster = {"kube_config_path": str(kube.account.kubeconfig), "namespace": kube.namespace} | pod_config(
        **POD
    )
    own = airflow_home.variables(tmp_path, PROJECT / "example_dags", {}) | airflow_home.with_a_bucket(
        s3.buckets, cluster
    )
    airflow_home.migrate(own)
    conf = json.dumps({"data": f"{s3.url}/points"})
    command = [airflow_home.BIN / "airflow", "dags", "test", "train_from_a_bucket", "--conf", conf]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, env=airflow_home.environment(own), stdout=log, stderr=log) as run,
    ):
        try:
            pods = Pods(kube)
            wait_until(lambda: kube.names("pods") or run.poll() is not None, "the job", 300)
            wait_until(lambda: "saved a checkpoint: state.json" in "".join(pods.log(0)), "a save")
            pods.release(0)
            pods.wait_for_line("half written", 0)
            kube.evict(pods.pod_name(0))
            code = run.wait(300)
        finally:
            run.kill()
    output = (tmp_path / "log").read_text()
    assert code == 0, output
    assert "[rank 0] konduktor: resuming from the checkpoint of" in output
    assert re.findall(r"\[rank 0\] Starting after epoch (\d+)", output) == ["0", "5"]
    assert float(re.search(r"The model places ([\d.]+)% of the held-out points", output)[1]) > 97
