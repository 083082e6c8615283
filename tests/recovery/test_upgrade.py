"""Tests the loss of a node under a job that the released version launched."""

import json
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from sandbox.waiting import wait_until
from tests.support.released import run_as_released
from tests.support.training import HANG, REPORT, live_pods, node_of, on_whole_nodes

pytestmark = pytest.mark.slow


@pytest.fixture
def launch_as_released(conn_id, kube, tmp_path):
    """Return a function that launches a spec with the released code, and returns the job's name."""

    def launch(spec):
        run_as_released(tmp_path, "provider.KonduktorHook(given[0]).launch(given[1])", [conn_id, spec])
        [name] = kube.names("jobsets")
        return name

    return launch


def wait_for_line(hook, name, part):
    wait_until(lambda: any(part in line for line in hook.logs(name)), repr(part))


def test_it_starts_again_on_other_nodes(cluster, kube, hook, s3, launch_as_released):
    run = f"""
        step=0
        rclone -q lsf {s3.url} | grep -qx go || {{ echo holding; {HANG}; }}
        [ $RANK != 0 ] || {REPORT}
    """
    name = launch_as_released(on_whole_nodes(run, num_nodes=2))
    node = node_of(kube, 1)
    wait_for_line(hook, name, "holding")
    cluster[node].cut_power()
    s3.put("go", b"")
    job = hook.wait(name, timeout=240)
    assert (job.restarts, job.result) == (1, {"attempt": 0, "step": 0})
    assert json.loads(s3.texts(job.output_uri)["result.json"]) == job.result


def test_with_checkpoints_it_waits_for_the_lost_pod_and_then_resumes(
    cluster, kube, hook, launch_as_released, monkeypatch
):
    run = f"""
        if step=$(cat $KONDUKTOR_CHECKPOINT_DIR/step); then [ $RANK != 0 ] || {REPORT}; exit 0; fi
        [ $RANK != 0 ] || echo 1 > $KONDUKTOR_CHECKPOINT_DIR/step
        {HANG}
    """
    name = launch_as_released(on_whole_nodes(run, num_nodes=2, job_config={"checkpoint_seconds": 1}))
    node = node_of(kube, 1)
    wait_for_line(hook, name, "saved a checkpoint")
    cluster[node].cut_power()
    monkeypatch.setattr(type(hook), "log", log := Mock())
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(hook.wait, name, timeout=240)
        wait_until(
            lambda: "which the version that launched it cannot fence" in str(log.mock_calls), "the wait", 120
        )
        assert {pod["spec"]["nodeName"] for pod in live_pods(kube)} <= {node}
        cluster[node].power_on()
        assert waiting.result().result == {"attempt": 0, "step": 1}
