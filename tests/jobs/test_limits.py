"""Tests the limits that the monitor enforces and the cluster does not: stalls, total time and restarts."""

import json

import pytest

from airflow_provider_konduktor import JobDisrupted
from airflow_provider_konduktor._core.manifests.identity import RECORD_ANNOTATION, STALL_ANNOTATION
from airflow_provider_konduktor._core.monitor.reminder import Reminder
from airflow_provider_konduktor._core.timings import timings
from sandbox.waiting import wait_until
from tests.support.jobs import HOLD
from tests.support.proxy import is_log

TALK = "until [ -e /konduktor/output/go ]; do echo busy; sleep 0.3; done"


def record(kube):
    return json.loads(kube.get("jobsets")[0]["metadata"].get("annotations", {}).get(RECORD_ANNOTATION, "{}"))


def probes(proxy):
    return [path for _, path in proxy.requests if "limitBytes" in path]


@pytest.mark.slow
def test_a_job_stalls_only_once_every_rank_is_silent_and_then_shows_their_last_lines(launch, proxy, start):
    job = launch(
        f"[ $RANK = 0 ] || {TALK}; echo last of $RANK; sleep 999",
        num_nodes=2,
        job_config={"stall_seconds": 10},
    )
    follower = start(job.ref, ranks={0})
    follower.wait_for(lambda: len(probes(proxy)) > 2, "rank 1 to be found talking")
    job.release(1)
    outcome = follower.outcome()
    assert outcome.failure.kind == "JobStalled"
    assert "no rank printed anything for " in outcome.failure.summary
    assert {label: lines[-1] for label, lines in outcome.last_lines.items()} == {
        "rank 0": "last of 0",
        "rank 1": "last of 1",
    }


def test_a_job_whose_log_cannot_be_read_does_not_count_as_stalled(launch, proxy, start, monkeypatch):
    monkeypatch.setattr(timings, "silence_check_interval", 1)
    proxy.refuse = is_log
    job = launch(HOLD, job_config={"stall_seconds": 1})
    follower = start(job.ref)
    follower.wait_for(lambda: len(probes(proxy)) > 2, "three tries")
    job.release(0)
    assert follower.outcome().failure is None


@pytest.mark.slow
def test_a_progress_bar_with_no_line_feed_does_not_count_as_a_stall(launch, kube, proxy, start):
    run = "until [ -e /konduktor/output/go ]; do printf '\\r%9000s' 50%; sleep 0.2; done"
    job = launch(run, job_config={"stall_seconds": 5})
    follower = start(job.ref, ranks={0})
    follower.wait_for(lambda: len(probes(proxy)) > 1, "two checks for a stall")
    # The bar stops when the job ends, and a busy kubelet may take over 5 s to report that end.
    kube.patch("jobset", job.ref.name, {"metadata": {"annotations": {STALL_ANNOTATION: None}}})
    job.release(0)
    assert follower.outcome().failure is None


@pytest.mark.slow
def test_silence_is_reported_repeatedly_and_does_not_fail_the_job(launch, start, monkeypatch):
    monkeypatch.setattr(timings, "first_silence_reminder", 2)
    job = launch(f"echo hi; {HOLD}")
    follower = start(job.ref, ranks={0})
    follower.wait_for_note("No rank has printed anything for ", count=2)
    job.release(0)
    assert follower.outcome().failure is None


def test_reminders_double_up_to_an_hour_and_a_late_start_repeats_none():
    reminder, due = Reminder(600), []
    for now in range(1000, 13000, 100):
        if reminder.is_due(0, now):
            due.append(now)
            reminder.postpone(now)
    assert due == [1200, 2400, 4800, 8400, 12000]


@pytest.mark.slow
def test_the_time_limit_counts_all_attempts_though_the_monitor_changes(launch, kube, start):
    job = launch(
        'sleep 15; [ "$RESTART_ATTEMPT" = 0 ] && exit 1; sleep 999',
        labels={"maxRunDurationSeconds": 40},
        job_config={"max_restarts": 1},
    )
    first = start(job.ref, owns=True)
    wait_until(lambda: record(kube).get("run_seconds", 0) >= 15, "the first attempt to be recorded")
    job.pod(0, attempt=1)
    first.stop()
    outcome = start(job.ref, owns=True).outcome()
    assert (outcome.failure.kind, "longer than its limit of 40 s" in outcome.failure.summary) == (
        "JobTimeout",
        True,
    )
    # The cluster alone would have given the second attempt 40 s of its own, and then failed the JobSet.
    assert outcome.job.state == "Running"
    assert outcome.job.run_seconds >= 40


@pytest.mark.slow
def test_a_job_that_is_evicted_twice_for_its_use_of_the_disk_fails_and_says_so(launch, kube, start):
    limits = {"limits": [{"type": "Container", "default": {"ephemeral-storage": "1Mi"}}]}
    kube.create({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "disk"}, "spec": limits})
    # The kubelet gives such a pod only a moment to stop, so the restart may count towards max_restarts.
    job = launch(
        "head -c 5000000 /dev/zero > $KONDUKTOR_OUTPUT_DIR/big; sleep 999",
        job_config={"max_restarts": 9, "discard_outputs": True},
    )
    first = start(job.ref, owns=True)
    assert (
        "Attempt 1 failed: rank 0 on node sandbox was evicted for its use of the disk"
        in first.wait_for_note("Attempt 1")
    )
    wait_until(lambda: record(kube).get("disk_evictions"), "the eviction to be recorded")
    first.stop()
    outcome = start(job.ref, owns=True).outcome()
    assert outcome.failure.kind == "JobFailed"
    assert "evicted twice for its use of the disk" in outcome.failure.summary
    assert "ephemeral local storage usage exceeds" in outcome.failure.summary


def test_a_save_that_overruns_its_grace_period_is_killed_and_costs_no_restart(launch, kube):
    run = '[ "$RESTART_ATTEMPT" = 0 ] || exit 0; trap "" TERM; echo running; sleep 999'
    job = launch(run, job_config={"grace_seconds": 2})
    job.wait_for_line("running", 0)
    kube("delete", "pod", job.pod_name(0), "--wait=false")
    assert (job.wait().restarts, job.status().get("restartsCountTowardsMax", 0)) == (1, 0)


def test_a_disruption_that_counts_towards_max_restarts_fails_as_job_disrupted(launch, kube, start):
    job = launch('trap "" TERM; echo running; sleep 999')
    follower = start(job.ref, ranks={0})
    follower.wait_for_line("running")
    kube("delete", "pod", job.pod_name(0), "--grace-period=1", "--wait=false")
    failure = follower.outcome().failure
    assert (failure.kind, failure.rank, job.status()["restarts"]) == ("JobDisrupted", 0, 0)


@pytest.mark.slow
def test_pods_that_are_disrupted_before_they_start_do_not_restart_without_end(launch, kube, start):
    job = launch("true", accelerators="H100:9", job_config={"max_disruptions": 0})
    follower = start(job.ref)
    for attempt in range(2):
        selector = f"--selector=jobset.sigs.k8s.io/restart-attempt={attempt}"
        [pod] = wait_until(lambda selector=selector: kube.get("pods", selector), "a pod")
        kube.evict(pod["metadata"]["name"])
    failure = follower.outcome().failure
    assert (failure.kind, "more than job_config allows" in failure.summary) == ("JobDisrupted", True)


def test_a_gang_that_is_resumed_without_a_finished_rank_fails_at_once(launch, hook, kube):
    job = launch('[ "$RANK" = 1 ] || { trap "" TERM; sleep 999; }', num_nodes=2)
    pod = job.pod_name(0)
    wait_until(lambda: kube.get("jobs")[0]["status"].get("succeeded"), "rank 1 to finish")
    kube.patch("jobset", job.name, {"spec": {"suspend": True}})
    # A forced delete hides the pod's end from the Job controller, which might otherwise restart all ranks.
    kube("wait", f"pod/{pod}", "--for=jsonpath={.metadata.deletionTimestamp}", "--timeout=120s")
    kube("delete", "pod", pod, "--force")
    hook.resume(job.name)
    assert "suspended after rank 1 had finished" in job.failure(JobDisrupted).summary


def test_a_suspension_that_kubernetes_counts_as_a_restart_is_not_reported_as_a_failure(launch, kube, start):
    job = launch("echo running; sleep 999")
    follower = start(job.ref, ranks={0})
    follower.wait_for_line("running")
    with kube.pinned(job.pod_name(0)):
        kube.patch("jobset", job.name, {"spec": {"suspend": True}})
        follower.wait_for_note("Kubernetes counts this suspension as a restart.")
    assert follower.notes("failed") == []


@pytest.mark.slow
def test_an_eviction_in_a_work_queue_costs_no_restart_and_every_index_runs(launch, kube):
    job = launch(
        f'[ "$RESTART_ATTEMPT$RANK" != 01 ] || {{ echo running; {HOLD}; }}', job_config={"completions": 3}
    )
    job.wait_for_line("running", 1)
    kube.evict(job.pod_name(1))
    assert (job.wait().restarts, job.status().get("restartsCountTowardsMax", 0)) == (1, 0)
    assert kube.get("jobs")[0]["status"]["completedIndexes"] == "0-2"
