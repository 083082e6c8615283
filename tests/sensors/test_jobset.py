"""Tests JobSetSensor under a real scheduler and triggerer, on a JobSet that the provider did not create."""

import pytest

from tests.support.jobs import HOLD, Pods, driver_and_workers

pytestmark = pytest.mark.parametrize("mode", ["poke", "reschedule", "deferred"])

WAITING = {"poke": "running", "reschedule": "up_for_reschedule", "deferred": "deferred"}
WORKER = "echo worker $JOB_COMPLETION_INDEX; sleep 999"


@pytest.mark.slow
def test_it_waits_for_a_jobset_to_appear_and_follows_its_driver_and_workers(airflow, kube, mode):
    task = airflow.start(f"sense_{mode}", kube).task("sense")
    task.wait_for_line(f"There is no JobSet {kube.namespace}/theirs yet")
    uid = kube.create(driver_and_workers("theirs", f"echo driver; {HOLD}; echo done", WORKER))["metadata"][
        "uid"
    ]
    live = ["[rank 0] driver", "[rank 1] worker 0", "[rank 2] worker 1"]
    for line in live:
        task.wait_for_line(line)
    task.wait_for(WAITING[mode])
    Pods(kube, "driver").release(0)
    assert task.wait() == "success"
    assert sorted(line for line in task.log() if line.startswith("[rank ")) == sorted(
        [*live, "[rank 0] done"]
    )
    xcoms = task.xcoms()
    assert [xcoms[key] for key in ("uid", "state", "num_nodes", "result")] == [uid, "Completed", 3, None]
    assert kube.names("jobsets") == ["theirs"]


def test_a_failed_worker_fails_the_sensor_or_skips_a_soft_one(airflow, kube, mode):
    worker = '[ "$JOB_COMPLETION_INDEX" = 1 ] || sleep 999; echo the cause; exit 7'
    kube.create(driver_and_workers("theirs", "sleep 999", worker))
    task, soft = (airflow.start(f"{dag}_{mode}", kube).task("sense") for dag in ("sense", "sense_softly"))
    assert (task.wait(), soft.wait()) == ("failed", "skipped")
    assert task.error().startswith("JobFailed: theirs failed: rank 2 (pod theirs-workers-0-1-")
    assert "ended with exit code 7" in task.error()
    assert task.xcoms()["failure"]["last_lines"] == ["the cause"]


@pytest.mark.slow
def test_its_timeout_fails_the_sensor_and_leaves_the_jobset(airflow, kube, mode):
    kube.create(driver_and_workers("theirs", "sleep 999", "sleep 999"))
    task = airflow.start(f"sense_briefly_{mode}", kube).task("sense")
    assert task.wait() == "failed"
    assert task.error().startswith("AirflowSensorTimeout")
    assert "deletionTimestamp" not in kube.get("jobsets")[0]["metadata"]


@pytest.mark.slow
def test_it_does_not_wait_for_a_jobset_that_has_ended(airflow, kube, mode):
    kube.create(driver_and_workers("theirs", "echo driver", "true"))
    kube("wait", "jobset/theirs", "--for=condition=Completed", "--timeout=120s")
    task = airflow.start(f"sense_{mode}", kube).task("sense")
    assert task.wait() == "success"
    assert "[rank 0] driver" in task.log(source="")
    assert not [line for line in task.log() if line.startswith(("Pausing task", "Rescheduling task"))]
