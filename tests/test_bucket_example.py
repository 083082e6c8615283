"""example_dags/train_from_a_bucket.py, with an eviction that finds its checkpoint half written."""

import json
import re
import subprocess

from sandbox import airflow_home
from sandbox.layout import PROJECT
from sandbox.waiting import wait_until
from tests.support.jobs import Pods

# As if the trainer had been held up in the middle of a save.
HALF_WRITE = """
    for each in /proc/[0-9]*; do grep -qs '^python$' $each/comm && kill -STOP ${each#/proc/}; done
    cd /konduktor/checkpoint
    exec < /dev/null > /dev/null 2>&1
    /konduktor/state/tools/setsid sh -c 'exec > state.json; printf "{\\"epoch\\": 99"; exec sleep 600' &
    until grep -q '99$' state.json; do sleep 0.1; done
"""


def test_it_resumes_from_its_last_whole_checkpoint_and_hands_on_its_model(kube, s3, tmp_path):
    cluster = {"kube_config_path": str(kube.kubeconfig), "namespace": kube.namespace}
    cluster["config"] = {"kubernetes": {"pod_config": {"spec": {"terminationGracePeriodSeconds": 19}}}}
    own = airflow_home.variables(tmp_path, PROJECT / "example_dags", {}) | airflow_home.with_a_bucket(
        s3.buckets, cluster
    )
    airflow_home.migrate(own)
    conf = json.dumps({"data": f"{s3.url}/points", "epochs": 30})
    command = [airflow_home.BIN / "airflow", "dags", "test", "train_from_a_bucket", "--conf", conf]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, env=airflow_home.environment(own), stdout=log, stderr=log) as run,
    ):
        try:
            pods = Pods(kube)
            wait_until(lambda: kube.names("pods") or run.poll() is not None, "the job", 300)
            pods.wait_for_line("konduktor: saved a checkpoint", 0)
            pods.shell(0, HALF_WRITE)
            reached = max(int(line[6:]) for line in pods.log(0) if line.startswith("Epoch "))
            kube.evict(pods.pod_name(0))
            code = run.wait(300)
        finally:
            run.kill()
    output = (tmp_path / "log").read_text()
    assert code == 0, output
    assert "is not saved at the stop, so the last whole checkpoint stands" in output
    assert "[rank 0] konduktor: resuming from the checkpoint of" in output
    first, second = map(int, re.findall(r"\[rank 0\] Starting after epoch (\d+)", output))
    assert (first, second % 5) == (0, 0)
    assert 5 <= second <= reached < 30
    assert float(re.search(r"The model places ([\d.]+)% of the held-out points", output)[1]) > 97
