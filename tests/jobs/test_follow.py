"""Tests the job monitor against a real API server, behind a proxy that counts requests and injects faults."""

import pytest

from airflow_provider_konduktor import ClusterError
from airflow_provider_konduktor._core.jobs.status.deadlines import Timeouts
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.timings import timings
from sandbox.waiting import wait_until
from tests.support.following import complete, unmanaged
from tests.support.jobs import HOLD, Pods, driver_and_workers


def test_a_job_that_ends_during_an_outage_is_seen_afterwards(kube, proxy, start):
    follower = start(unmanaged(kube, "job"))
    wait_until(lambda: len(proxy.watches()) == 3, "the watches to start")
    proxy.refuse = lambda request: True
    proxy.cut()
    wait_until(follower.notes, "the outage to be noted")
    complete(kube, "job")
    proxy.refuse = lambda request: False
    assert follower.outcome().failure is None
    assert follower.notes()[0].startswith("Lost the connection to the cluster, and retrying.")


def test_deleting_a_running_jobset_is_a_failure_though_its_pods_exit_0(launch, kube, start):
    job = launch("trap 'exit 0' TERM; echo running; while :; do sleep 0.1; done")
    follower = start(job.ref, ranks={0})
    wait_until(follower.lines, "the job to run")
    kube("delete", "jobset", job.name, "--wait=false")
    assert follower.outcome().failure.summary == f"{job.name} was deleted before it was seen to finish."


def test_a_uid_never_matches_a_later_jobset_of_the_same_name(kube, start):
    old = unmanaged(kube, "job")
    kube("delete", "jobset", "job")
    unmanaged(kube, "job")
    complete(kube, "job")
    assert start(old).outcome().job.state == "Deleted"


def test_each_line_comes_once_across_cut_connections(launch, proxy, start):
    step = "until [ -e /konduktor/output/$n ]; do sleep 0.05; done"
    job = launch(
        f"for n in 0 1 2; do {step}; seq $((n * 1000)) $((n * 1000 + 999)); done; printf 'no line feed'"
    )
    follower = start(job.ref, ranks={0})
    for number in range(2):
        job.shell(0, f"touch /konduktor/output/{number}")
        wait_until(lambda count=number * 1000: len(follower.lines()) > count, "more lines")
        proxy.cut()
    job.shell(0, "touch /konduktor/output/2")
    assert follower.outcome().failure is None
    assert follower.lines() == [*map(str, range(3000)), "no line feed"]


def test_a_large_result_whose_log_cannot_be_read_now_is_left_for_another_try(
    launch, proxy, start, monkeypatch
):
    monkeypatch.setattr(timings, "api_retry_timeout", 0)
    job = launch("printf '\"%3000s\"' > $KONDUKTOR_OUTPUT_DIR/result.json")
    proxy.refuse = lambda request: request.path.endswith("/log")
    with pytest.raises(ClusterError, match="503"):
        start(job.ref).outcome()
    proxy.refuse = lambda request: False
    assert start(job.ref).outcome().job.result == " " * 3000


def test_a_restart_is_reported_with_its_cause_and_each_attempt_is_streamed(launch, start):
    run = f'echo attempt $RESTART_ATTEMPT; [ "$RESTART_ATTEMPT" = 1 ] || {{ {HOLD}; exit 5; }}'
    job = launch(run, job_config={"max_restarts": 1})
    follower = start(job.ref, ranks={0})
    wait_until(follower.lines, "the job to run")
    job.release(0)
    assert follower.outcome().job.restarts == 1
    assert follower.lines() == ["attempt 0", "attempt 1"]
    notes = "\n".join(follower.notes())
    assert "Attempt 1 failed: rank 0 on node sandbox ended with exit code 5" in notes
    assert "All ranks start again, as attempt 2." in notes


@pytest.mark.slow
def test_an_image_that_cannot_be_pulled_is_reported_once_and_fails_at_startup_timeout(launch, start):
    follower = start(launch("true", image_id="sandbox.invalid/missing:1").ref, timeouts=Timeouts(startup=20))
    failure = follower.outcome().failure
    assert (failure.kind, "sandbox.invalid/missing:1" in failure.summary) == ("StartupError", True)
    assert [note.startswith("Rank 0 cannot start: ") for note in follower.notes()] == [True]


def test_an_image_name_that_can_never_work_fails_without_waiting(launch, start):
    follower = start(launch("true", image_id="sandbox.invalid/UPPER").ref)
    assert "can never start. Rank 0 cannot start: InvalidImageName" in follower.outcome().failure.summary


def test_deadlines_that_passed_while_no_monitor_ran_do_not_fail_a_finished_job(launch, start):
    job = launch("sleep 2")
    job.wait()
    assert start(job.ref, timeouts=Timeouts(queue=0.001, startup=0.001)).outcome().failure is None


def test_an_init_container_that_fails_is_streamed_and_named(kube, start):
    manifest = driver_and_workers("theirs", "true", "sleep 999")
    pod = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    pod["initContainers"] = [
        {"name": "fetch", "image": "busybox:1.37", "command": ["sh", "-c", "echo no data; exit 4"]}
    ]
    follower = start(JobRef.of(kube.create(manifest)), ranks={0})
    failure = follower.outcome().failure
    assert "ended with exit code 4 in container fetch" in failure.summary
    assert failure.last_lines == follower.lines("rank 0 fetch") == ["no data"]


def test_the_wait_ends_with_the_jobset_though_a_worker_keeps_printing(kube, start):
    manifest = driver_and_workers("theirs", HOLD, "while :; do echo more; sleep 0.01; done & wait")
    workers = manifest["spec"]["replicatedJobs"][1]["template"]["spec"]
    workers["template"]["spec"]["terminationGracePeriodSeconds"] = 3600
    follower = start(JobRef.of(kube.create(manifest)), ranks={1})
    wait_until(lambda: follower.lines("rank 1"), "the worker to talk")
    Pods(kube, "driver").release(0)
    assert follower.outcome().failure is None
