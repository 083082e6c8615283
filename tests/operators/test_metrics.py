"""Tests the metrics that a launch sends to StatsD, and the events that it sends to its outlets."""

import pytest

from sandbox.waiting import wait_until
from tests.support.jobs import HOLD, Pods

pytestmark = pytest.mark.slow

STATES = {
    "completes": "Completed",
    "fails": "Failed",
    "is_ended": "Stopped",
    "is_ended_on_a_worker": "Stopped",
}


def test_each_job_is_reported_once_however_it_ends_and_only_a_result_reaches_the_outlets(airflow, sandbox):
    def scenario(kube, name):
        ending = "exit 7" if name == "fails" else "echo '{\"score\": 1}' > $KONDUKTOR_OUTPUT_DIR/result.json"
        # The job sleeps so that its duration is not 0, since the cluster's timestamps are in whole seconds.
        task = airflow.start(
            f"metered_{name}", kube, run=f"sleep 2; echo up; {HOLD}; {ending}", gpus="H100:1"
        ).task()
        task.wait_for_line("[rank 0] up")
        task.mark("failed") if STATES[name] == "Stopped" else Pods(kube).release(0)
        task.run.wait()
        wait_until(lambda: len(airflow.metrics.of(f"metered_{name}")) >= 5, "the metrics")
        if name != "fails":
            kube.wait_until_empty()
        states, names, values = zip(*airflow.metrics.of(f"metered_{name}"), strict=True)
        assert set(states) == {STATES[name]}
        assert names == ("ended", "gpu_seconds", "queued_duration", "restarts", "run_duration")
        ended, gpu_seconds, queued, restarts, run_ms = values
        assert (ended, restarts, queued >= 0, run_ms) == (1, 0, True, gpu_seconds * 1000)
        assert gpu_seconds >= 1
        expected = [task.xcoms()["return_value"]] if name == "completes" else []
        assert task.outlet_events() == expected
        if expected:
            assert (expected[0]["result"], expected[0]["gpu_seconds"]) == ({"score": 1}, gpu_seconds)
            assert "/plugin/konduktor-job?kind=JobSet" in task.links()["Konduktor"], (
                "It outlasts the deferral"
            )

    airflow.metrics.clear()
    sandbox.run_in_namespaces(scenario, list(STATES))


def test_a_job_that_is_stopped_by_the_next_try_after_a_clear_is_reported(airflow, kube):
    airflow.metrics.clear()
    task = airflow.start("detached", kube, run="sleep 999").task()
    assert task.wait() == "success"
    task.clear()
    assert task.wait(attempt=2) == "success"
    assert airflow.metrics.endings("detached") == ["Stopped"]
