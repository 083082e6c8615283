"""Tests that a healthy manifest is not stopped because its Jobs replace pods or start in stages."""

import copy
import time

import pytest

from airflow_provider_konduktor import JobFailed
from airflow_provider_konduktor._core.jobs.status import deadlines
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.kube.objects import parse_time
from airflow_provider_konduktor._core.manifests.conventions import POD_INDEX
from airflow_provider_konduktor._core.monitor.events import Output
from airflow_provider_konduktor._core.monitor.first_seen import FirstSeen
from sandbox.waiting import wait_until
from tests.support.jobs import HOLD, Job, Pods, driver_and_workers, job_of, pod_config, pod_of

LATER = "2100-01-01T00:00:00Z"


@pytest.fixture(scope="module")
def recording(sandbox):
    with sandbox.fresh_namespace() as kube:
        jobset = kube.create(driver_and_workers("theirs", "sleep 999", "sleep 999"))
        return jobset, Pods(kube, "driver").pod(0), Pods(kube).pod(0), Pods(kube).pod(1)


@pytest.fixture
def recorded(recording):
    """Return a real JobSet that has no status, its driver's pod and its two workers' pods."""
    return copy.deepcopy(recording)


def state(jobset, *pods):
    return JobState(jobset, [(pod, False) for pod in pods])


def deadline(state):
    found = deadlines.next_deadline(
        state, deadlines.Timeouts(queue=100, startup=1000), time.time(), FirstSeen()
    )
    return found and (found.failure.kind, found.at)


def later(pod, phase="Pending"):
    pod = copy.deepcopy(pod) | {"status": {"phase": phase}}
    pod["metadata"] |= {"creationTimestamp": LATER, "uid": "later"}
    if phase == "Pending":
        del pod["spec"]["nodeName"]
    return pod


def in_stages(jobset):
    jobset["spec"]["replicatedJobs"][1]["dependsOn"] = [{"name": "driver", "status": "Complete"}]


def test_a_replacement_pod_gets_timeouts_of_its_own(recorded):
    jobset, driver, first, second = recorded
    assert deadline(state(jobset, driver, first, later(second))) == ("StartupError", parse_time(LATER) + 1000)
    assert deadline(state(jobset, later(second))) == ("QueueTimeout", parse_time(LATER) + 100)


def test_a_pod_that_failed_before_a_suspension_does_not_set_the_next_runs_start_time(recorded):
    jobset, driver, *_ = recorded
    driver["status"]["phase"] = "Failed"
    jobset["status"] = {"conditions": [{"type": "Suspended", "status": "False", "lastTransitionTime": LATER}]}
    assert deadline(state(jobset, driver, later(driver))) == ("QueueTimeout", parse_time(LATER) + 100)


def test_in_a_job_that_is_not_indexed_a_replacement_takes_the_lost_pods_rank(recorded):
    jobset, driver, *workers = recorded
    first, second = sorted(
        workers, key=lambda pod: (pod["metadata"]["creationTimestamp"], pod["metadata"]["name"])
    )
    for pod in workers:
        del pod["metadata"]["annotations"][POD_INDEX]
    replacement = later(second, "Running")
    second["metadata"]["deletionTimestamp"] = second["metadata"]["creationTimestamp"]
    found = state(jobset, driver, first, second, replacement)
    assert {rank.uid: rank.number for rank in found.ranks}["later"] == 2
    assert (found.phase, found.is_stopping, deadline(found)) == ("Running", False, None)
    driver["status"]["phase"] = "Failed"
    assert deadline(state(jobset, driver, first, second, replacement)) is None


def test_the_time_limit_is_for_all_stages_together(recorded):
    jobset, driver, *_ = recorded
    in_stages(jobset)
    jobset["metadata"]["labels"] = {"maxRunDurationSeconds": "5000"}
    found = state(jobset, driver)
    assert deadline(found) == ("JobTimeout", pytest.approx(found.scheduled_at + 5000, abs=1e-2, rel=0))


def test_a_failure_that_its_job_recovered_from_is_not_blamed(hook, kube, start):
    once = "[ -e /state/tried ] && exec sleep 999; touch /state/tried; exit 3"
    manifest = driver_and_workers("theirs", once, f"{HOLD}; echo the cause; exit 7")
    job_of(manifest)["backoffLimit"] = 6
    pod_of(manifest).update(restartPolicy="OnFailure", volumes=[{"name": "state", "emptyDir": {}}])
    pod_of(manifest)["containers"][0]["volumeMounts"] = [{"name": "state", "mountPath": "/state"}]
    job = Job(hook, kube, hook.launch(manifest))
    start(job.ref).wait_for_note("The container main of rank 0 ended with exit code 3, and is started again.")
    job.release(1)
    failure = job.failure(JobFailed)
    assert (failure.rank, failure.exit_code, failure.last_lines) == (2, 7, ["the cause"])


@pytest.mark.slow
def test_a_rank_that_only_waits_for_its_sidecar_says_so_and_has_not_stalled(launch, start):
    script = "trap 'sleep 6; echo still here' TERM; while :; do sleep 1; done"
    slow = pod_config(containers=[{"name": "slow", "image": "busybox:1.37", "command": ["sh", "-c", script]}])
    job = launch("true", job_config={"stall_seconds": 3, "grace_seconds": 90}, **slow)
    wait_until(lambda: job.pod(0)["status"]["containerStatuses"][0]["state"].get("terminated"), "run to end")
    follower = start(job.ref, ranks={0}, owns=True)
    follower.wait_for_note("has ended with exit code 0. Its pod waits for slow to end.")
    follower.wait_for(
        lambda: any("still here" in each.lines for each in follower.of(Output)), "the sidecar's line"
    )
