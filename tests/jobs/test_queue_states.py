"""Tests short-lived states of a queued job, by editing the objects of a job that Kueue admitted."""

import copy

import pytest

from airflow_provider_konduktor._core.jobs.status.deadlines import Timeouts, next_deadline
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.watch.reporter import JobReporter
from airflow_provider_konduktor._core.kube.objects import condition, parse_time
from airflow_provider_konduktor._core.monitor.events import Note, Progress
from airflow_provider_konduktor._core.monitor.first_seen import FirstSeen
from airflow_provider_konduktor._core.timings import timings
from tests.support.jobs import HOLD
from tests.support.recordings import SOURCES, recorded


@pytest.fixture(params=SOURCES)
def admitted(request):
    """Return a JobSet that Kueue has admitted, its Workload and its pod."""
    return recorded(request, "admitted_by_kueue", record, "launch", "kube", "queue")


def record(launch, kube, queue):
    job = launch(HOLD, **queue.keys())
    pod = job.pod(0)
    return kube.get("jobsets")[0], queue.workload(job.ref), pod


def test_a_job_that_kueue_leaves_suspended_still_has_a_queue_timeout(admitted):
    """The objects are edited into the two states in which Kueue has been seen to get stuck."""
    jobset, workload, _ = admitted
    workload["metadata"]["creationTimestamp"] = jobset["metadata"]["creationTimestamp"]
    created = parse_time(jobset["metadata"]["creationTimestamp"])
    jobset["spec"]["suspend"], jobset["status"] = True, {}

    def deadline(workload):
        state = JobState(jobset, (), workloads=[workload])
        assert state.phase == "Suspended"
        return next_deadline(state, Timeouts(queue=100), created, FirstSeen())

    assert deadline(workload).at == created + 100
    assert "Kueue has admitted it, but has not resumed the JobSet." in deadline(workload).failure.summary
    evicted = copy.deepcopy(workload)
    reason = {"reason": "PodsReadyTimeout", "message": "Exceeded the PodsReady timeout"}
    evicted["status"]["conditions"].append(condition(workload, "Admitted") | {"type": "Evicted", **reason})
    assert deadline(evicted).at == created + 100
    assert "Kueue evicted it (PodsReadyTimeout)" in deadline(evicted).failure.summary


def test_an_admitted_job_is_never_reported_as_waiting_in_the_queue(admitted):
    """The objects are edited to show the moment between the admission and the resume."""
    jobset, workload, _ = admitted
    jobset["spec"]["suspend"], jobset["status"] = True, {}
    state = JobState(jobset, (), workloads=[workload])
    reporter = JobReporter(Progress(None, None, ()))
    began = parse_time(workload["metadata"]["creationTimestamp"])
    for wait in (0, timings.first_wait_reminder):
        reporter.report_state(state, began + wait, {}, {})
    cause = "Kueue has admitted it, but has not resumed the JobSet."
    assert [event.text for event in reporter.take() if isinstance(event, Note)] == [
        f"Kueue has admitted it from the queue {workload['spec']['queueName']}.",
        f"Still waiting after 2m00s. {cause}",
    ]
    summary = next_deadline(state, Timeouts(queue=100), began, FirstSeen()).failure.summary
    assert summary.endswith(f"(100 s). {cause}")


def test_a_preemption_that_is_seen_before_its_workload_changes_restarts_the_queue_timeout(admitted):
    jobset, workload, pod = admitted
    next_day = "2100-01-01T00:00:00Z"
    jobset["spec"]["suspend"] = True
    jobset["status"]["conditions"] = [{"type": "Suspended", "status": "True", "lastTransitionTime": next_day}]
    state = JobState(jobset, [(pod, True)], workloads=[workload])
    assert (
        next_deadline(state, Timeouts(queue=100), parse_time(next_day), FirstSeen()).at
        == parse_time(next_day) + 100
    )
